"""Whatever a node prints or blocks on, and wherever the standard streams lead, the results stay whole."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.servers import Server, eventually, need

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a shell, glibc and /dev/full")

NODES = """\
import atexit, ctypes, os, pathlib, re, subprocess, sys

print("noise from an import")
atexit.register(print, "noise at exit")

def noisy(text):
    print("noise from Python")
    ctypes.CDLL(None).puts(b"noise from C")  # It stays in C's buffer until the process ends.
    subprocess.run(["echo", "noise from a child"])
    print("noise with no end", end="", file=sys.stderr, flush=True)
    if text == "3":
        raise ValueError("a bad word")
    return text

def stuck(text):
    pathlib.Path("started").touch()
    return bool(re.match("(a+)+$", "a" * 64 + "!"))
"""
WORDS = [str(number) for number in range(10)]


@pytest.fixture
def shell(tightrope):
    Path("nodes.py").write_text(NODES)
    for name in ("noisy", "stuck"):
        node = f"{{op: python, call: 'nodes.py:{name}', in: word}}"
        Path(f"{name}.yaml").write_text(f"inputs: {{word: text}}\nnodes:\n  out: {node}\n")

    def run(redirection, *arguments):
        command = ["sh", "-c", f'exec "$@" {redirection}', "sh", tightrope.program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def inputs_in(text):
    return [json.loads(line)["input"] for line in text.splitlines()]


@pytest.mark.parametrize("form", [["--json"], ["--output", "/dev/stdout"]])
def test_what_a_node_prints_goes_to_standard_error(shell, form):
    done = shell("", "run", "noisy.yaml", *WORDS, *form)
    assert inputs_in(done.stdout) == WORDS
    for source in ("from an import", "from Python", "from C", "from a child", "at exit"):
        assert f"noise {source}" in done.stderr


def test_a_plan_is_only_json(shell):
    assert json.loads(shell("", "plan", "noisy.yaml", "--json").stdout)["name"] == "noisy"


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- >&- 2>&-"])
def test_a_job_goes_on_without_standard_error(shell, redirection):
    assert shell(redirection, "run", "noisy.yaml", *WORDS, "--output", "r.jsonl", "--stats").returncode == 1
    results = Path("r.jsonl").read_text()
    assert (inputs_in(results), results.count('"error"')) == (WORDS, 1)


def test_a_job_goes_on_when_the_reader_of_its_messages_leaves(tightrope, shell):
    process = tightrope.start("run", "noisy.yaml", *WORDS[4:], "--json")
    process.stderr.close()
    assert (inputs_in(process.stdout.read()), process.wait()) == (WORDS[4:], 0)


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_results_with_nowhere_to_go_are_an_error(shell, redirection):
    done = shell(redirection, "run", "paced.yaml", "a", "--json")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr


def end_by_two_signals(process, number):
    watched = psutil.Process(process.pid)
    busy = watched.cpu_times().user + 0.1
    eventually(lambda: watched.cpu_times().user > busy)
    process.send_signal(number)
    # Two signals that are pending together count as one.
    eventually(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text())
    process.send_signal(number)
    assert process.wait(30) in (-number, 128 + number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_ends_a_job_that_is_stuck_in_a_regular_expression(tightrope, shell, number):
    process = tightrope.start("run", "stuck.yaml", "a", "b")
    eventually(Path("started").exists)
    end_by_two_signals(process, number)


def test_a_second_signal_ends_a_server_that_is_stuck_in_a_regular_expression(shell):
    need("starlette")
    with Server(Path.cwd(), "stuck.yaml") as server:
        server.begin("/run/stuck", b"a")
        eventually(Path("started").exists)
        end_by_two_signals(server.process, signal.SIGTERM)
