"""Calls in a short-lived process, so that heavy imports and the heap they leave never join the one that runs items.

A child's memory counts against the budget, so on Linux it is held to the room that the budget leaves, in two ways.
The kernel refuses it any writable memory past that room (RLIMIT_DATA), which stops a large allocation before it is
touched. Pages of read-only files are resident too and escape that limit, so the parent also reads the child's
resident size every few milliseconds, and kills it if that passes the room.

Other systems have no such limit. There the child only sizes its work by the room, and the parent warns if it passes it.
"""

from __future__ import annotations

import ctypes
import errno
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tightrope.runtime.system.files import has_bytes_to_read
from tightrope.runtime.system.memory import LINUX, WINDOWS, libc, resident_bytes, status_bytes, usable_bytes
from tightrope.schemas.errors import EngineError, TightropeError
from tightrope.schemas.units import KiB, MiB, format_size

T = TypeVar("T")

LEAST_ROOM_BYTES = 84 * MiB  # An interpreter with an engine can do no useful work in less.
_AMPLE_ROOM_BYTES = 512 * MiB
# The part of the room that is kept for the pages of libraries: at first, and for a child that proved to touch more.
_CODE_BYTES = (25 * MiB, 40 * MiB)
_LEAST_SPARE_BYTES = 48 * MiB  # Where nothing enforces the room, it is better passed than a model left unmeasured.
_STACK_BYTES = MiB
_WATCH_SECONDS = 0.002
# Large blocks go back to the system at once, so that the memory that a child has reserved is memory that it uses.
_HEAP_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(128 * KiB), "MALLOC_ARENA_MAX": "1"}
# Native libraries report a refused allocation only in their text.
_SIGNS_OF_NO_MEMORY = (
    "bad_alloc",
    "bad allocation",
    "Cannot allocate memory",
    "Arena alloc failed",
    "failed to map segment",
)

_room_for_children: ContextVar[Callable[[], int] | None] = ContextVar("room_for_children", default=None)
_own_room: int | None = None  # It is set only in a child that has a limit.


class ChildOutOfMemory(EngineError):
    """A child could not do its work in `room_bytes`. `needed_bytes` is the room in which it is expected to."""

    def __init__(self, doing: str, room_bytes: int, needed_bytes: int) -> None:
        super().__init__(doing, room_bytes, needed_bytes)
        self.doing = doing
        self.room_bytes = room_bytes
        self.needed_bytes = needed_bytes
        self.missing_bytes = needed_bytes - room_bytes

    def __str__(self) -> str:
        return (
            f"{self.doing} needs about {format_size(self.needed_bytes)}, "
            f"and the budget leaves {format_size(self.room_bytes)} for that"
        )


class _PassedItsRoom(Exception):
    pass


@contextmanager
def children_limited_to(room: Callable[[], int]) -> Iterator[None]:
    """Hold each child that this thread starts inside the block to the resident bytes that `room` gives at the time."""
    token = _room_for_children.set(room)
    try:
        yield
    finally:
        _room_for_children.reset(token)


def room_for_child() -> int | None:
    """Give the resident bytes that a child started now could take, or None if it would have no limit."""
    room = _room_for_children.get()
    return None if room is None else room()


def call_in_child(doing: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process. It and its arguments must pickle. `doing` completes the sentence "... failed".

    A child that does not fit its room raises ChildOutOfMemory. Where the room is less than any child needs, the budget
    cannot hold while it runs, and it is given what it takes.
    """
    room = room_for_child()
    if room is None or room >= LEAST_ROOM_BYTES:
        return _call(doing, function, arguments, room)
    room = 2 * LEAST_ROOM_BYTES
    while True:
        try:
            return _call(doing, function, arguments, room)
        except ChildOutOfMemory as error:
            room = max(2 * room, error.needed_bytes)
            if room > usable_bytes():
                raise


def _call(doing: str, function: Callable[..., T], arguments: tuple[Any, ...], room: int | None) -> T:
    usual, ample = _CODE_BYTES
    with suppress(_PassedItsRoom):
        return _call_once(doing, function, arguments, room, usual)
    try:
        return _call_once(doing, function, arguments, room, ample)
    except _PassedItsRoom:
        assert room is not None
        raise ChildOutOfMemory(doing, room, room + room // 2) from None


def _call_once(
    doing: str, function: Callable[..., T], arguments: tuple[Any, ...], room: int | None, code_bytes: int
) -> T:
    search_path = os.pathsep.join(filter(None, sys.path))
    environment = os.environ | _HEAP_SETTINGS | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
    python = sys.executable
    if WINDOWS and sys.prefix != sys.base_prefix:
        # A virtual environment's python.exe only starts the real one, which is the process to watch and to kill.
        python, environment["__PYVENV_LAUNCHER__"] = getattr(sys, "_base_executable", python), python
    command = [python, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump((room, code_bytes), child.stdin)
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            if room is not None or WINDOWS:  # There, Ctrl-C would not interrupt the read below.
                _watch_until_reply(child, room)
            result: T | Exception = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = child.wait()
            # Many libraries abort when an allocation is refused. With ample room, a crash has another cause.
            if room is not None and status < 0 and room < _AMPLE_ROOM_BYTES:
                raise ChildOutOfMemory(doing, room, room + room // 2) from None
            cause = f"signal {-status}, perhaps for want of memory" if status < 0 else f"exit status {status}"
            raise EngineError(f"{doing} failed: its process ended with {cause}") from None
        finally:
            child.kill()
    if isinstance(result, MemoryError) and room is not None:
        raise ChildOutOfMemory(doing, room, room + room // 2)
    if isinstance(result, TightropeError):
        raise result
    if isinstance(result, Exception):
        raise EngineError(f"{doing} failed: {result}")
    return result


def _watch_until_reply(child: subprocess.Popen[bytes], room: int | None) -> None:
    """Return when the child has replied or ended. Raise _PassedItsRoom if it outgrows `room` before that."""
    assert child.stdout
    while not has_bytes_to_read(child.stdout.fileno(), _WATCH_SECONDS):
        if room is not None and resident_bytes(child.pid) > room:
            if LINUX:
                raise _PassedItsRoom
            _warn_of_overrun()


@cache
def _warn_of_overrun() -> None:
    logging.getLogger("tightrope").warning(
        "preparing has passed the budget, which only Linux can hold it to; `tightrope prepare` can do it beforehand"
    )


# The rest of this module is for code that runs in a child.


def own_room() -> int | None:
    """Give the resident bytes that this process is held to, or None if it is not a child with a limit."""
    return _own_room


def spare_bytes() -> int:
    """Give how much more this process may allocate."""
    if _own_room is None:
        return usable_bytes()
    if not LINUX:
        return max(_LEAST_SPARE_BYTES, _own_room - resident_bytes())
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if limit == resource.RLIM_INFINITY:
        return max(0, _own_room - resident_bytes())
    return max(0, limit - status_bytes("VmData"))


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether `error` comes from an allocation that the system refused."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def allow_reservations() -> None:
    """Lift the kernel's limit, for a library that reserves far more than it touches. The parent still watches."""
    if _own_room is not None and LINUX:
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def _limit_self(room: int, code_bytes: int) -> None:
    global _own_room
    _own_room = room
    if not LINUX:
        return
    import resource

    import numpy as np

    # Importing numpy, and its first product, each reserve a large buffer that they hardly touch. Those must not count.
    np.ones((2, 4096), np.float32) @ np.ones(4096, np.float32)
    _use_small_stacks()
    untouched = status_bytes("VmData") - status_bytes("RssAnon")
    limit = untouched + room - code_bytes
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (limit if most == resource.RLIM_INFINITY else min(limit, most), most))


def _use_small_stacks() -> None:
    """The whole of a thread's stack counts against the limit, and by default that is 8 MiB."""
    attributes = ctypes.create_string_buffer(256)  # Larger than a pthread_attr_t on any processor.
    libc().pthread_attr_init(attributes)
    libc().pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    libc().pthread_setattr_default_np(attributes)


def _die_with_parent(requests: int) -> None:
    os.read(requests, 1)  # Returns only when the parent's end of the pipe closes.
    os._exit(1)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines print.
    # On Windows, loading a library such as numpy's hangs while another thread is reading the standard input.
    requests = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    room, code_bytes = pickle.load(requests)
    if room is not None:
        _limit_self(room, code_bytes)
    try:
        function, arguments = pickle.load(requests)
        threading.Thread(target=_die_with_parent, args=(requests.fileno(),), daemon=True).start()
        result = function(*arguments)
    except Exception as error:
        if is_out_of_memory(error):
            result = MemoryError("there is not enough memory")
        elif isinstance(error, TightropeError):
            result = error
        else:
            result = RuntimeError(f"{type(error).__name__}: {error}")  # The original may need an engine to unpickle.
    with suppress(OSError):
        sys.stderr.flush()
    pickle.dump(result, replies)
    replies.flush()
    os._exit(0)  # On Windows, closing the requests would wait for the thread that reads them.
