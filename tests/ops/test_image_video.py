import os
import re

import cv2
import numpy as np
import pytest

from support.command import lines_of, tightrope, written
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


def write_noise(path, codec):
    """Thirty frames of about one size each, so that damage at a place in the file is damage at that time."""
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 25, (64, 48))
    for pixels in np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8):
        writer.write(pixels)
    writer.release()
    return path


def frames_and_error(path):
    found = []
    with pytest.raises(InputError, match=f"{path.name} is damaged") as error:
        found.extend(frames(path))
    return found, str(error.value)


CONTAINERS = {
    **dict.fromkeys(("a.ts", "a.m2ts", "a.vob", "a.mxf"), "mpg2"),
    **dict.fromkeys(("a.asf", "a.nut", "a.mkv", "a.avi", "a.mov"), "mp4v"),
    "a.flv": "FLV1",
    "a.ivf": "VP80",
    "a.y4m": "I420",
}


@pytest.mark.parametrize(("name", "codec"), CONTAINERS.items())
def test_a_container_is_known_by_its_content(tmp_path, name, codec):
    path = write_noise(tmp_path / name, codec).rename(tmp_path / "recording.001")
    assert is_video(path)
    assert [frame.number for frame in frames(path)] == list(range(30))


def test_bare_motion_jpeg_is_known_by_its_suffix(tmp_path):
    (tmp_path / "a.mjpeg").write_bytes(3 * cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes())
    assert len(list(frames(tmp_path / "a.mjpeg"))) == 3


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.ts", b"G" * 2000), ("song.m4a", b"\0\0\0\x18ftypisom"), ("IMG_1", b"\0\0\0\x18ftypheic"), ("a", b"")],
    ids=["text", "sound", "photo", "empty"],
)
def test_other_files_are_not_taken_for_videos(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert not is_video(tmp_path / name)


def test_a_folder_of_videos_with_any_names_gives_results_for_all(tmp_path):
    folder = tmp_path / os.fsdecode(b"\xe9t\xe9")
    folder.mkdir()
    write_video(tmp_path / "a.mp4").rename(folder / os.fsdecode(b"caf\xe9.mp4"))
    write_noise(tmp_path / "b.ts", "mpg2").rename(folder / "b.ts")
    nodes = {"rgb": {"op": "decode", "max_side": 1}}
    spec = written({"inputs": {"photo": "image"}, "nodes": nodes}, tmp_path / "p.yaml")
    done = tightrope("run", spec, folder, "--json", "--every", "10")
    assert done.status == 0, done.stderr
    assert [line["frame"] for line in lines_of(done)] == [0, 10, 20, 0, 10]


def test_one_bad_frame_loses_only_itself(tmp_path):
    data = bytearray((path := write_noise(tmp_path / "a.avi", "MJPG")).read_bytes())
    starts = [found.start() for found in re.finditer(b"\xff\xd8\xff", data)]
    size = int.from_bytes(data[starts[12] - 4 : starts[12]], "little")
    data[starts[12] : starts[12] + size] = bytes(size)
    path.write_bytes(data)
    found, error = frames_and_error(path)
    assert [frame.number for frame in found] == [*range(12), *range(13, 30)]
    assert "frame 12 cannot be decoded" in error


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "a.mkv", "a.avi", "a.mov", "a.flv"])
def test_frames_after_a_lost_stretch_are_read_and_the_loss_is_reported(tmp_path, name):
    data = bytearray((path := write_noise(tmp_path / name, CONTAINERS[name])).read_bytes())
    start, count = len(data) * 4 // 10, len(data) // 10
    data[start : start + count] = bytes(count)
    path.write_bytes(data)
    found, _ = frames_and_error(path)
    assert 15 <= len(found) < 30
    assert found[-1].time == pytest.approx(29 / 25, abs=0.2)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "a.mkv", "a.avi", "a.mov", "a.flv"])
def test_space_that_a_recorder_reserved_is_no_damage(tmp_path, name):
    path = write_noise(tmp_path / name, CONTAINERS[name])
    path.write_bytes(path.read_bytes() + bytes(5000))
    assert len(list(frames(path))) == 30
