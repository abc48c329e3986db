"""Calls pyACL and checks every status. Keep to Python 3.7."""

from __future__ import annotations

import atexit
import importlib
import os
import threading
from functools import lru_cache
from operator import attrgetter
from typing import Any

from tightrope.runtime.backends.worker.driver import DriverError

DTYPES = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    12: "bool",
    27: "bfloat16",
}
_REPEATED_INIT = 100002
_MEANINGS = {
    100000: "a parameter is wrong",
    100001: "ACL is not initialised",
    100003: "the file is not valid",
    100011: "there is no such model",
    100013: "the model cannot be parsed; compile it with ATC for this chip and this CANN",
    100017: "the inputs do not match the model",
    100018: "the outputs do not match the model",
    100019: "the model is not dynamic",
    100037: "ACL is already finalised",
    107000: "a parameter is wrong",
    107001: "there is no such device",
    107002: "the thread has no context",
    145002: "the model's path is not valid",
    145003: "there is no such model",
    145013: "the batch size is not one of the model's gears",
    200002: "the device is not valid",
    207004: "there is no device",
    507011: "running the model failed",
    507015: "an AI Core raised an exception",
    **dict.fromkeys((200000, 207001, 245000), "the device is out of memory; state a smaller budget for it"),
    **dict.fromkeys(range(500000, 500005), "an internal error of ACL"),
}


class AclError(DriverError):
    """A call to ACL gave a status other than success."""

    def __init__(self, name: str, code: int, detail: str | None) -> None:
        meaning = _MEANINGS.get(code, "see CANN's table of error codes")
        message = f"acl.{name} failed with {code} ({meaning})"
        super().__init__(f"{message}: {detail.strip()}" if detail else message)
        self.code = code


class Acl:
    """ACL is initialised once for the process, and finalised as that exits: some releases cannot start twice."""

    def __init__(self) -> None:
        try:
            self.raw: Any = importlib.import_module("acl")
        except ImportError as error:
            raise DriverError(f"cannot import acl ({error}); install CANN and source its set_env.sh") from None
        self._lock = threading.Lock()
        self._users = 0
        self._is_exiting = False
        config = os.environ.get("TIGHTROPE_ACL_CONFIG")  # A JSON file, which turns on ACL's dumps or profiling.
        try:
            self.call("init", *([config] if config else []))
        except AclError as error:
            if error.code != _REPEATED_INIT:  # The host program did it, and will finalise.
                raise
        else:
            atexit.register(self._exit)

    def call(self, name: str, *arguments: Any) -> Any:
        """Make a call whose results end with a status, and give the results before that."""
        result = attrgetter(name)(self.raw)(*arguments)
        *values, code = result if isinstance(result, tuple) else (result,)
        if code:
            raise AclError(name, code, self.raw.get_recent_err_msg())
        return values[0] if len(values) == 1 else values

    def make(self, name: str, *arguments: Any) -> int:
        """Make a call that gives a bare handle, which is null on failure."""
        handle: int = attrgetter(name)(self.raw)(*arguments)
        if not handle:
            raise DriverError(f"acl.{name} failed: it gave a null handle")
        return handle

    def count_users(self, change: int) -> None:
        """Add to the number of open drivers. ACL is finalised once the process is exiting and none is left."""
        with self._lock:
            self._users += change
            if self._is_exiting and not self._users:
                self.call("finalize")

    def _exit(self) -> None:
        self._is_exiting = True
        self.count_users(0)


@lru_cache(maxsize=None)  # noqa: UP033
def the_acl() -> Acl:
    """Give the process's one `Acl`."""
    return Acl()
