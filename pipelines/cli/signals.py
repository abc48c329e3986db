"""Ending on Ctrl-C and SIGTERM, even while a node keeps the interpreter to itself."""

from __future__ import annotations

import ctypes
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

_BACKSTOP_SECONDS = 3


def on_stop_signals(handler: Callable[[int], None]) -> None:
    """Call `handler` with the number of each SIGINT or SIGTERM, unless one is repeated before Python could handle it.

    Python runs handlers only when the main thread has the interpreter's lock, and a regular expression on another
    thread never releases that. So each signal resets itself to the system's default, which ends the process, and is
    caught again only once its handler has run.
    """

    def handle(number: int, _: FrameType | None) -> None:
        catch_once(number)
        handler(number)

    def catch_once(number: int) -> None:
        signal.signal(number, handle)
        _reset_on_delivery(number)

    catch_once(signal.SIGINT)
    catch_once(signal.SIGTERM)


def exit_within(seconds: float, status: int) -> None:
    """End the process with `status` if it has not ended by itself in that time, since a native call may not return."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
    if sys.platform != "win32":  # The timer needs the interpreter's lock, and an alarm does not.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds) + _BACKSTOP_SECONDS)


def _reset_on_delivery(number: int) -> None:
    """Install Python's own low-level handler again with SA_RESETHAND, which the `signal` module cannot ask for."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "sysv_signal"):  # Only glibc has it.
        return
    current_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    libc.sysv_signal(number, ctypes.c_void_p(current_handler(number)))
