"""A worker's script. Its interpreter may be as old as Python 3.7, and need not have Tightrope installed."""

from __future__ import annotations

import ctypes
import fcntl
import importlib.util
import os
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_TRIMS_AFTER = ("start", "load", "unload")


def _die_with_parent(lifeline: int) -> None:
    """The kernel sends SIGIO, which is fatal, when the pipe's other end closes: even inside a native call."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _import_from_parent() -> None:
    """Make the parent's copy of the drivers importable, and nothing else of its environment."""
    here = Path(__file__).parent
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != here.resolve()]
    for name, folders in (("tightrope", []), ("tightrope.runtime", [str(here.parents[1])])):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = folders


def _driver_class(file: str, name: str) -> Any:
    spec = importlib.util.spec_from_file_location("_driver", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def _serve(file: str, name: str, shared: str, lifeline: str) -> None:
    _die_with_parent(int(lifeline))
    _import_from_parent()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines print.
    from tightrope.runtime.backends.worker.channel import Channel
    from tightrope.runtime.backends.worker.sessions import DriverSessions

    channel = Channel(sys.stdin.buffer, replies, int(shared))
    sessions = DriverSessions(_driver_class(file, name))
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while True:
        try:
            dead, method, arguments = channel.receive()
        except EOFError:
            return
        reply = sessions.serve(dead, method, arguments)
        del arguments
        if trim and method in _TRIMS_AFTER:
            trim(0)
        try:
            channel.send(reply, is_reply=True)
        except TypeError as error:
            channel.send((str(error), None), is_reply=True)
        del reply


if __name__ == "__main__":
    _serve(*sys.argv[1:])
