"""`run --update`."""

import os
import random
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from support.command import tightrope as watched
from support.servers import eventually

UPDATE = ("run", "level.yaml", "photos", "--output", "out.jsonl", "--update", "--json")


def photo(name, level):
    Image.new("L", (8 + level, 8), 20 * level).save(f"photos/{name}")


def video(name, frames):
    writer = cv2.VideoWriter(f"photos/{name}", cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for number in range(frames):
        writer.write(np.full((32, 32, 3), 20 * number, np.uint8))
    writer.release()


def is_as_a_fresh_run(tightrope, pipeline="level.yaml", folder="photos"):
    return Path("out.jsonl").read_text() == tightrope.here("run", pipeline, folder, "--json").out


def ran(done):
    return list(dict.fromkeys(Path(line["input"]).name for line in done.lines))


@pytest.fixture
def photos(tightrope):
    Path("photos").mkdir()
    for level, name in enumerate("bcde"):
        photo(f"{name}.png", level)
    Path("photos/f.png").touch()


@pytest.mark.parametrize("first_run", ["--update", "--resume"])
def test_only_what_is_new_changed_or_failed_runs(tightrope, photos, first_run):
    assert tightrope.here(*UPDATE[:5], first_run).status == 1
    photo("a.png", 7)
    photo("c.png", 8)
    Path("photos/d.png").unlink()
    photo("f.png", 9)
    done = tightrope.here(*UPDATE)
    assert (done.status, ran(done)) == (0, ["a.png", "c.png", "f.png"])
    assert is_as_a_fresh_run(tightrope)
    written = Path("out.jsonl").stat()
    assert ran(tightrope.here(*UPDATE)) == []
    assert Path("out.jsonl").stat().st_mtime_ns == written.st_mtime_ns


def test_a_video_is_kept_or_run_as_a_whole_and_stills_that_share_state_all_run(tightrope, photos):
    command = ["run", "count.yaml", *UPDATE[2:]]
    video("v.avi", 3)
    video("w.avi", 3)
    tightrope.here(*command)
    video("v.avi", 2)
    Path("photos/b.png").unlink()
    assert ran(tightrope.here(*command)) == ["c.png", "d.png", "e.png", "f.png", "v.avi"]
    assert is_as_a_fresh_run(tightrope, "count.yaml")


def test_results_are_not_lost_to_a_mistake(tightrope, photos):
    tightrope.here(*UPDATE)
    before = Path("out.jsonl").read_bytes()
    assert "the pipeline, or a model" in tightrope.here("run", "count.yaml", *UPDATE[2:]).err
    assert "not both" in tightrope.here(*UPDATE, "--resume").err
    Path("photos").rename("unmounted")
    done = tightrope.here(*UPDATE)
    assert (done.status, "cannot be read now" in done.err) == (2, True)
    assert Path("out.jsonl").read_bytes() == before


_CHANGES = st.lists(
    st.tuples(
        st.sampled_from(["write", "spoil", "remove", "tear", "update"]), st.sampled_from("abc"), st.integers(0, 99)
    ),
    max_size=8,
)


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_CHANGES)
def test_any_history_ends_as_a_fresh_run_does(tightrope, changes):
    shutil.rmtree("texts", ignore_errors=True)
    Path("texts").mkdir()
    Path("texts/z.txt").write_text("last")
    Path("out.jsonl").unlink(missing_ok=True)
    command = ["run", "loud.yaml", "texts", "--output", "out.jsonl", "--update"]
    tightrope.here(*command)
    for turn, (change, name, number) in enumerate(changes):
        path = Path(f"texts/{name}.txt")
        if change in ("write", "spoil"):
            path.write_text("bad" if change == "spoil" else f"{number:03}")
            os.utime(path, (turn, turn))
        elif change == "remove":
            path.unlink(missing_ok=True)
        elif change == "tear":
            torn = Path("out.jsonl" if name == "a" else "out.jsonl.stamps")
            os.truncate(torn, torn.stat().st_size * number // 100)
        else:
            tightrope.here(*command)
    tightrope.here(*command)
    assert is_as_a_fresh_run(tightrope, "loud.yaml", "texts")


@pytest.mark.slow
def test_a_kill_loses_neither_the_file_nor_the_work_done(tightrope):
    Path("texts").mkdir()
    command = ["run", "paced.yaml", "texts", "--output", "out.jsonl", "--update", "--json", "--threads", "1"]
    for version, grows in (("old", Path("out.jsonl")), ("newer", Path("out.jsonl.pending"))):
        for number in range(600):
            Path(f"texts/{number}.txt").write_text(f"{version} {number}")
        before = Path("out.jsonl").read_bytes() if version == "newer" else None
        with tempfile.TemporaryFile() as ignored:
            run = tightrope.start(*command, stdout=ignored)
            eventually(lambda grows=grows: grows.exists() and grows.stat().st_size > 3000)
            run.kill()
            run.wait()
        assert before in (None, Path("out.jsonl").read_bytes())
        assert 0 < len(tightrope.here(*command).lines) < 570
        assert is_as_a_fresh_run(tightrope, "paced.yaml", "texts")
    assert sorted(path.suffix for path in Path().glob("*out.jsonl*")) == [".jsonl", ".resume", ".stamps"]


@pytest.mark.slow
def test_a_huge_text_file_fails_unread_and_a_long_list_is_updated_inside_the_budget(tightrope):
    with Path("huge.txt").open("wb") as huge:
        huge.truncate(1 << 30)
    words = [f"{random.Random(number).random()}" for number in range(10_000)]
    Path("steps.py").write_text("def paced(text):\n    return text\n")
    command = [
        "run",
        "paced.yaml",
        "huge.txt",
        "--inputs-from",
        "list",
        "-o",
        "out.jsonl",
        "--update",
        "--memory=96MiB",
    ]
    for listed, message in ((words, "10001 ran"), (words[::-1], "1 ran and 10000 were kept")):
        Path("list").write_text("\n".join(listed))
        done = watched(*command)
        assert (done.status, message in done.stderr, "the limit for a text file" in done.stderr) == (1, True, True)
        assert done.peak <= 96 << 20
