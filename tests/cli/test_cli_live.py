"""Live sources, on real streams that are served on loopback."""

import json
import random
import signal
import socket
from collections import Counter
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest

from support.cameras import Camera, needs_ffmpeg, recording
from support.command import named_budget
from support.command import tightrope as watched
from support.memory import high_water_mark
from tightrope.nodes.imaging.addresses import without_secrets

pytestmark = needs_ffmpeg
DARK, LIGHT = 0, 13  # What level.yaml says of black and white.


def lines_from(process):
    return map(json.loads, process.stdout)


def until_level(lines, level):
    seen = []
    for line in lines:
        seen.append(line)
        if line["outputs"]["out"] == level:
            return seen
    raise AssertionError("the run ended")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_a_camera_that_goes_away_and_comes_back_larger_is_carried_on(tightrope, scheme):
    with Camera("black", login=b"me:hunter2") as camera:
        address = f"{scheme}://me:hunter2@127.0.0.1:{camera.port}/stream?token=hunter2"
        run = tightrope.start("run", "level.yaml", address, "--json", "-o", "out.jsonl", "-v", "--memory", "192MiB")
        lines = lines_from(run)
        seen = until_level(lines, DARK)
    with Camera("white", "640x480", port=camera.port, login=b"me:hunter2"):
        seen += until_level(lines, LIGHT)
        assert high_water_mark(run.pid) <= 192 << 20
        run.send_signal(signal.SIGINT)
        out, err = run.communicate()
    assert run.returncode == 130
    assert {line["input"] for line in seen} == {f"{scheme}://me:***@127.0.0.1:{camera.port}/stream?token=***"}
    for key in ("frame", "time", "clock"):
        assert [line[key] for line in seen] == sorted(line[key] for line in seen)
    assert b"is back" in err
    assert b"hunter2" not in out + err + b"".join(path.read_bytes() for path in Path().glob("out.jsonl*"))


@pytest.mark.slow
def test_a_camera_that_outgrows_the_budget_within_a_connection_is_closed_until_it_fits(tightrope):
    with Camera("black") as camera:
        address = f"http://127.0.0.1:{camera.port}/stream"
        run = tightrope.start("run", "level.yaml", address, "--json", "--memory", "128MiB")
        lines = lines_from(run)
        until_level(lines, DARK)
        camera.picture = ("gray", "3840x2160")
        assert any(b"needs a budget of" in message for message in run.stderr)
        camera.picture = ("white", "160x120")
        until_level(lines, LIGHT)
        assert psutil.Process(run.pid).memory_info().rss <= 128 << 20


@pytest.mark.slow
def test_a_camera_that_stalls_is_opened_again(tightrope):
    with Camera("black") as camera:
        run = tightrope.start("run", "level.yaml", f"rtsp://127.0.0.1:{camera.port}/stream", "--json")
        lines = lines_from(run)
        until_level(lines, DARK)
        camera.picture = ("white", "160x120")
        camera.stall.release()
        assert until_level(lines, LIGHT)


@pytest.mark.slow
def test_cameras_take_turns_and_each_has_its_own_state(tightrope):
    Path("steps.py").write_text("import time\ndef count(seen):\n    time.sleep(0.1)\n    return seen + 1\n")
    with Camera() as camera:
        addresses = [f"rtsp://127.0.0.1:{camera.port}/stream{number}" for number in range(3)]
        run = tightrope.start("run", "count.yaml", *addresses, "--json", "--threads", "1")
        lines = list(islice(lines_from(run), 30))
    assert min(Counter(line["input"] for line in lines)[address] for address in addresses) >= 6
    for address in addresses:
        own = [line for line in lines if line["input"] == address]
        assert [line["outputs"]["out"] for line in own] == [[count + 1] for count in range(len(own))]
        assert own[-1]["frame"] > len(own)


def test_an_address_that_cannot_be_opened_is_refused_with_the_cause(tightrope):
    with Camera() as camera, Camera(login=b"me:other") as locked, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        causes = {
            f"rtsp://me:hunter2@127.0.0.1:{unused.getsockname()[1]}/stream": "Connection refused",
            f"http://me:hunter2@127.0.0.1:{camera.port}/nothing": "404 Not Found",
            f"rtsp://me:hunter2@127.0.0.1:{locked.port}/stream": "401 Unauthorized",
            "/dev/video999": "No such file",
        }
        for address, cause in causes.items():
            done = tightrope.here("run", "level.yaml", address)
            assert (done.status, cause in done.err, "hunter2" in done.err) == (2, True, False), done.err


def test_an_address_is_text_to_a_text_input_and_never_printed_by_another(tightrope):
    assert tightrope.here("run", "paced.yaml", "rtsp://a/b", "-", "--json").lines[0]["outputs"] == {"out": "rtsp://a/b"}
    done = tightrope.here("run", "negate.yaml", "rtsp://me:hunter2@127.0.0.1/b", "--json")
    assert done.status == 1
    assert "hunter2" not in done.out + done.err
    assert "cannot share a run" in tightrope.here("run", "level.yaml", "-", "x.npy").err


@pytest.mark.parametrize(
    "address", ["rtsp://me:se@cr/et@cam/1", "http://cam/v?user=a&pwd=secret", "rtsp://cam/user=a_password=secret_c=1"]
)
def test_secrets_are_hidden_wherever_cameras_put_them(address):
    assert "cr" not in without_secrets(address)
    assert "cam" in without_secrets(address)


@pytest.mark.slow
def test_a_pipe_that_is_damaged_and_changes_size_runs_to_its_last_frame(tightrope):
    damaged = bytearray(recording("gray", "160x120", 50))
    damaged[2000:6000] = random.Random(0).randbytes(4000)
    done = tightrope("run", "level.yaml", "-", "--json", "--stats", stdin=damaged + recording("white", "320x240", 10))
    assert done.status == 0, done.err
    assert done.lines[-1]["outputs"] == {"out": LIGHT}
    assert f"{len(done.lines)} frames ran, and {done.lines[-1]['frame'] + 1 - len(done.lines)} were dropped" in done.err
    assert tightrope("run", "level.yaml", "-", stdin=b"cat.jpg\n").status == 2


@pytest.mark.slow
def test_a_file_is_played_as_a_camera_and_the_frames_that_ran_are_saved_inside_the_budget(tightrope):
    Path("clip.ts").write_bytes(recording("white", "1280x720", 50))
    with Path("steps.py").open("a") as steps:
        steps.write("def level(image):\n    time.sleep(0.1)\n    return [{'box': [100, 100, 600, 600]}]\n")
    command = ["run", "level.yaml", "clip.ts", "--live", "--json", "--save-video", "drawn.mp4", "--memory"]
    budget = named_budget(watched(*command, "64MiB").stderr)
    done = watched(*command, str(budget))
    assert (done.status, done.peak <= budget) == (0, True), done.stderr
    numbers = [json.loads(line)["frame"] for line in done.stdout.splitlines()]
    assert (numbers[-1], len(numbers) < 25) == (49, True)
    saved = cv2.VideoCapture("drawn.mp4")
    assert saved.get(cv2.CAP_PROP_FRAME_COUNT) == len(numbers)
    _, frame = saved.read()
    assert frame.shape == (720, 1280, 3)
    assert np.min(frame[100, 300]) < 200 < np.min(frame[300, 300])
    assert "already exists" in tightrope.here(*command[:-1]).err
    assert not list(Path().glob(".drawn*"))


@pytest.mark.slow
def test_resume_appends_a_live_sources_lines(tightrope):
    command, stream = ["run", "level.yaml", "-", "-o", "out.jsonl", "--resume"], recording("black", "160x120", 1)
    assert tightrope(*command, stdin=stream * 5).status == 0
    first = Path("out.jsonl").read_text()
    Path("out.jsonl").write_text(first + '{"torn')
    assert tightrope(*command, stdin=stream * 5).status == 0
    added = Path("out.jsonl").read_text().removeprefix(first)
    assert json.loads(added.splitlines()[0])["input"] == "-"
