"""Calls in a short-lived process, so that heavy imports and the heap they leave never join the one that runs items."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tightrope.schemas.errors import EngineError, TightropeError

T = TypeVar("T")


def call_in_child(doing: str, function: Callable[..., T], *arguments: Any) -> T:
    """`function` and its arguments must pickle. `doing` completes the sentence "... failed"."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            result: T | Exception = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = child.wait()
            cause = f"signal {-status}, perhaps for want of memory" if status < 0 else f"exit status {status}"
            raise EngineError(f"{doing} failed: its process ended with {cause}") from None
        finally:
            child.kill()
    if isinstance(result, Exception):
        raise result if isinstance(result, TightropeError) else EngineError(f"{doing} failed: {result}")
    return result


def _die_with_parent() -> None:
    os.read(0, 1)  # Returns only when the parent's end of the pipe closes.
    os._exit(1)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines print.
    function, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        result = function(*arguments)
    except TightropeError as error:
        result = error
    except Exception as error:
        result = RuntimeError(f"{type(error).__name__}: {error}")  # The original may need an engine to unpickle.
    sys.stderr.flush()
    pickle.dump(result, replies)
    replies.flush()


if __name__ == "__main__":
    _serve()
