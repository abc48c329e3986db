import cv2
import numpy as np
import pytest

from support.data import DATA, needs_data
from tightrope.nodes.imaging.video import frames, is_video
from tightrope.schemas.errors import InputError


def write_video(path):
    plain = path.with_name(f"plain{path.suffix}")
    writer = cv2.VideoWriter(str(plain), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 48))
    for number in range(20):
        writer.write(np.full((48, 64, 3), (0, 0, 50 + 10 * number), np.uint8))
    writer.release()
    return plain.rename(path)


def test_videos_are_known_by_suffix():
    assert is_video("a/b.MP4") and not is_video("a.mp4/b.jpg")


@pytest.mark.parametrize("name", ["clip.mp4", "clip.avi", "clip.mkv", "pipe:100%d é.mp4"])
def test_frames_have_their_number_time_and_colours(tmp_path, monkeypatch, name):
    write_video(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    found = list(frames(name, every=6))
    assert [frame.number for frame in found] == [0, 6, 12, 18]
    assert [frame.time for frame in found] == pytest.approx([0, 0.6, 1.2, 1.8])
    for frame in found:
        assert np.allclose(frame.pixels, (50 + 10 * frame.number, 0, 0), atol=8)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.avi", "clip.mkv"])
def test_a_cut_off_video_fails_quietly(tmp_path, capfd, name):
    data = (path := write_video(tmp_path / name)).read_bytes()
    path.write_bytes(data[: len(data) * 9 // 10])
    capfd.readouterr()
    with pytest.raises(InputError, match=f"{name} is cut off"):
        list(frames(path))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "does not exist"), (b"", "is empty"), (b"ffconcat version 1.0\nfile other.mp4\n", "is not a video")],
)
def test_what_is_no_video_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(InputError, match=f"a.mp4 {cause}"):
        list(frames(tmp_path / "a.mp4"))


@needs_data
def test_a_real_clip_gives_all_its_frames():
    assert [frame.number for frame in frames(DATA / "video" / "car-detection.mp4", every=188)] == [0, 188, 376]


@needs_data
def test_damage_inside_a_clip_is_not_taken_for_its_end(tmp_path):
    data = bytearray((DATA / "video" / "car-detection.mp4").read_bytes())
    data[len(data) // 4 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 4)
    (tmp_path / "a.mp4").write_bytes(data)
    with pytest.raises(InputError, match="is damaged"):
        list(frames(tmp_path / "a.mp4", every=1000))
