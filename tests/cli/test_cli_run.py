import json
import os
import signal
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tightrope import Pipeline

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, links and file locks")


def photo(name, level=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (20 * level,) * 3).save(name, "PNG")


def cut_off_jpeg():
    whole = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))[1].tobytes()
    return whole[: len(whole) * 6 // 10]


def clip(name, count):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for level in range(count):
        writer.write(np.full((32, 32, 3), 20 * level, np.uint8))
    writer.release()


def written(name="r.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def outs(lines):
    return [line["outputs"]["out"] if "outputs" in line else None for line in lines]


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_a_model_runs_with_an_override(tightrope):
    done = tightrope.here("run", "negate.yaml", "x.npy", "--json", "--set", "nodes.best.k=1")
    assert done.lines == [{"input": "x.npy", "outputs": {"best": [{"index": 1, "label": "bee", "score": -1}]}}]
    assert [row.split() for row in tightrope.here("run", "negate.yaml", "x.npy").out.splitlines()] == [
        ["input", "output", "value"],
        ["x.npy", "best", "bee", "index=1", "score=-1"],
        ["cat", "index=2", "score=-2"],
    ]


@posix
def test_a_folder_as_people_keep_one(tightrope):
    odd = os.fsdecode(b"in/caf\xe9.png") if sys.platform == "linux" else "in/cafe.png"
    for level, name in enumerate(["in/a/z.PNG", "in/b.png", odd, "in/.git/x.png", "in/._b.png"]):
        photo(name, level)
    for name in ("in/LICENSE", "in/labels.txt", "in/Thumbs.db", "in/empty.jpg"):
        Path(name).touch()
    Path("in/c.jpg").write_bytes(cut_off_jpeg())
    Path("in/a/loop").symlink_to("..")
    done = tightrope("run", "level.yaml", "in", "gone.jpg", "steps.py", "in/b.png", "--json")
    assert done.status == 1
    expected = ["in/a/z.PNG", "in/b.png", "in/c.jpg", odd, "in/empty.jpg", "gone.jpg", "steps.py", "in/b.png"]
    assert [line["input"] for line in done.lines] == expected
    assert outs(done.lines) == [0, 1, None, 2, None, None, None, 1]
    for note in ("skipped 'in/LICENSE' and 1 more", "gone.jpg", "in/c.jpg is cut off", "4 of 8 items failed"):
        assert note in done.err


def test_text_is_itself_or_a_file(tightrope):
    Path("note.txt").write_text("café\n", encoding="utf-8-sig", newline="\r\n")
    done = tightrope("run", "loud.yaml", "hi there", "note.txt", "bad", "a" * 5000, "--json")
    assert (done.status, outs(done.lines)) == (1, ["HI THERE", "CAFÉ", None, "A" * 5000])
    assert "noise from a node" in done.err


def test_names_and_values_stay_text(tightrope):
    done = tightrope.here("run", "loud.yaml", "[red]\x1b[2j\n", "bad")
    assert "[RED]\\x1b[2J\\n" in done.out
    assert "\x1b" not in done.out + done.err
    assert "a bad word" in done.out


def test_several_inputs(tightrope):
    assert tightrope.here("run", "join.yaml", "--input", "a=x=", "--input", "b=y", "--json").lines == [
        {"input": {"a": "x=", "b": "y"}, "outputs": {"out": "x=y"}}
    ]
    assert outs(tightrope.here("run", "join.yaml", "1", "2", "--input", "a=x", "--json").lines) == ["x1", "x2"]


def test_each_frame_is_an_item(tightrope):
    clip("a.avi", 7)
    Path("torn.mp4").write_bytes(b"nothing")
    lines = tightrope.here("run", "level.yaml", "torn.mp4", "a.avi", "--every", "3", "--json").lines
    assert lines[0].keys() == {"input", "error"}
    assert [(line["input"], line["frame"]) for line in lines[1:]] == [("a.avi", 0), ("a.avi", 3), ("a.avi", 6)]
    assert [line["time"] for line in lines[1:]] == pytest.approx([0, 0.3, 0.6])
    assert outs(lines[1:]) == [0, 3, 6]


def test_each_video_has_its_own_state_also_when_resumed(tightrope):
    clip("a.avi", 3)
    photo("p.png")
    arguments = ("run", "count.yaml", "p.png", "a.avi", "a.avi", "p.png", "--output", "r.jsonl", "--resume")
    assert tightrope.here(*arguments).status == 0
    assert outs(written()) == [[1], [1], [2], [3], [1], [2], [3], [2]]
    whole = Path("r.jsonl").read_bytes()
    Path("r.jsonl").write_bytes(whole[: len(whole) // 3])
    assert tightrope.here(*arguments).status == 0
    assert Path("r.jsonl").read_bytes() == whole


@pytest.mark.slow
def test_a_list_saved_on_windows(tightrope):
    photo("my photos/é.png", 1)
    photo("b.png", 2)
    text = '"my photos/é.png"\r\n\r\nb.png \r\nmy photos'
    Path("list.txt").write_bytes(text.encode("utf-8-sig"))
    assert outs(tightrope.here("run", "level.yaml", "--inputs-from", "list.txt", "--json").lines) == [1, 2, 1]
    for stdin in (text.encode("utf-16"), b""):
        refused = tightrope("run", "level.yaml", "--inputs-from", "-", stdin=stdin)
        assert refused.status == 2
        assert ("UTF-16" if stdin else "is empty") in refused.err


@pytest.mark.slow
@posix
@pytest.mark.parametrize(("number", "status", "busy"), [(signal.SIGINT, 130, True), (signal.SIGTERM, 143, False)])
def test_results_stream_until_a_signal(tightrope, number, status, busy):
    process = tightrope.start("run", "loud.yaml", "--inputs-from", "-", "--json")
    os.write(process.stdin.fileno(), b"one\n")
    assert json.loads(process.stdout.readline()) == {"input": "one", "outputs": {"out": "ONE"}}
    if busy:
        os.write(process.stdin.fileno(), b"slow\n")
        wait_for(process, Path("started").exists)
    process.send_signal(number)
    assert process.wait(30) == status
    assert b"Traceback" not in process.stderr.read()


@posix
def test_a_closed_pipe_is_quiet(tightrope):
    process = tightrope.start("run", "paced.yaml", *map(str, range(5000)), "--json")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (141, b"")


@posix
@pytest.mark.parametrize("no_color", ["1", ""])
def test_a_terminal_gets_a_bar_and_its_cursor_back(tightrope, monkeypatch, no_color):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    screen, terminal = os.openpty()
    assert tightrope.start("run", "loud.yaml", "one", "bad", stdout=terminal, stderr=terminal).wait(60) == 1
    shown = b""
    while b"failed" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"2/2" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
    assert (b"\x1b[0m" not in shown) == bool(no_color)


def test_a_file_is_overwritten_only_when_asked(tightrope):
    Path("r.jsonl").write_text("precious")
    for more in ([], ["--resume"]):
        assert tightrope.here("run", "loud.yaml", "a", "--output", "r.jsonl", *more).status == 2
    assert tightrope("run", "loud.yaml", "a", "-o", "r.jsonl", "--overwrite", "--memory", "9MiB").status == 2
    assert Path("r.jsonl").read_text() == "precious"
    done = tightrope.here("run", "loud.yaml", "a", "--output", "r.jsonl", "--overwrite")
    assert (done.status, done.out, outs(written())) == (0, "", ["A"])


def test_resume_goes_on_only_with_the_same_job(tightrope):
    def resume(*arguments):
        return tightrope.here("run", "loud.yaml", *arguments, "--output", "r.jsonl", "--resume")

    assert resume("a", "bad", "c").status == 1
    torn = Path("r.jsonl").read_bytes()[:-5]
    Path("r.jsonl").write_bytes(torn)
    for arguments, reason in [
        (["a", "x", "c"], "line 2"),
        (["a"], "beyond"),
        (["a", "bad", "c", "--set", "nodes.out.call=steps.py:paced"], "has changed"),
    ]:
        refused = resume(*arguments)
        assert (refused.status, Path("r.jsonl").read_bytes()) == (2, torn)
        assert reason in refused.err
    done = resume("a", "bad", "c", "d", "--memory", "64GiB", "--threads", "1")
    assert (done.status, outs(written())) == (1, ["A", None, "C", "D"])
    assert done.err.count("noise from a node") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_survive_results_resuming_and_drawing(tightrope):
    folder, drawn = os.fsdecode(b"\xe9t\xe9"), os.fsdecode(b"dessin\xe9")
    names = [os.fsdecode(name) for name in (b"caf\xe8", b"caf\xe9", b"\xff" * 240)]
    for level, name in enumerate(names):
        photo(f"{folder}/{name}.png", level)
    Path("list.txt").write_bytes(os.fsencode(f"{folder}/{names[0]}.png\n"))
    options = ("--output", f"{folder}.jsonl", "--resume", "--draw", drawn, "--trace", f"{folder}.json")
    assert tightrope("run", "level.yaml", "--inputs-from", "list.txt", *options).status == 0
    assert tightrope("run", "level.yaml", folder, *options).status == 0
    lines = written(f"{folder}.jsonl")
    assert ([line["input"] for line in lines], outs(lines)) == ([f"{folder}/{name}.png" for name in names], [0, 1, 2])
    assert {path.name for path in Path(drawn).iterdir()} == {f"{name[:200]}.jpg" for name in names}
    assert "caf\\udce9.png" in tightrope.here("run", "level.yaml", folder).out


def test_a_video_that_failed_stays_failed_when_it_can_be_read_later(tightrope):
    photo("p.png", 3)
    arguments = ("run", "level.yaml", "late.avi", "--output", "r.jsonl", "--resume")
    assert tightrope.here(*arguments).status == 1
    clip("late.avi", 3)
    assert tightrope.here(*arguments, "p.png").status == 1
    assert outs(written()) == [None, 3]


UNPRINTABLE = """\
from tightrope import Op

class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")

class Odd(Op):
    def run(self, word):
        return [word, Unprintable()] if word == "b" else word
"""


def test_a_result_that_cannot_be_written_fails_alone(tightrope):
    Path("odd.py").write_text(UNPRINTABLE)
    Path("odd.yaml").write_text("inputs: {word: text}\nnodes:\n  out: {op: 'odd.py:Odd'}\n")
    done = tightrope.here("run", "odd.yaml", "a", "b", "c", "--json")
    assert (done.status, outs(done.lines)) == (1, ["a", None, "c"])
    assert "the output 'out' cannot be written: RuntimeError: no text" in done.lines[1]["error"]


@posix
def test_two_runs_cannot_write_one_file(tightrope):
    first = tightrope.start("run", "loud.yaml", "--inputs-from", "-", "--output", "r.jsonl")
    os.write(first.stdin.fileno(), b"one\n")
    wait_for(first, lambda: Path("r.jsonl").exists() and Path("r.jsonl").stat().st_size)
    second = tightrope.here("run", "loud.yaml", "two", "--output", "r.jsonl", "--overwrite")
    assert (second.status, outs(written())) == (2, ["ONE"])
    assert "another run is writing" in second.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(tightrope):
    done = tightrope.here("run", "paced.yaml", "a", "--output", "/dev/full")
    assert done.status == 2
    assert "cannot write /dev/full: No space left" in done.err


def test_only_a_sole_item_is_given_as_a_list(tightrope, monkeypatch):
    given, real = [], Pipeline.map
    monkeypatch.setattr(Pipeline, "map", lambda self, items, **more: given.append(items) or real(self, items, **more))
    clip("a.avi", 1)
    for arguments in (["loud.yaml", "a"], ["loud.yaml", "a", "b"], ["level.yaml", "a.avi"]):
        assert tightrope.here("run", *arguments).status == 0
    assert [isinstance(items, list) for items in given] == [True, False, False]
