"""The way to a driver's sessions: a plain call, or a message to a worker. It carries one call at a time."""

from __future__ import annotations

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tightrope.runtime.backends.worker.channel import Channel
from tightrope.runtime.backends.worker.sessions import DriverSessions
from tightrope.runtime.system.memory import LINUX
from tightrope.schemas.errors import EngineError

_EXIT_SECONDS = 5
_LOG_BYTES, _LOG_LINES = 16384, 3
# A worker is all ours, so its heap can be told to return large blocks at once. Left alone, glibc learns to keep them.
_WORKER_HEAP = {"MALLOC_MMAP_THRESHOLD_": "131072", "MALLOC_TRIM_THRESHOLD_": "1048576"}


class Link(ABC):
    """A link calls the methods of a `DriverSessions`, wherever that is."""

    def __init__(self) -> None:
        self.dead: deque[int] = deque()  # Tensors to free. Any thread may add to it, holding any lock.

    @property
    def is_alive(self) -> bool:
        return True

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the method of that name, or raise EngineError with what went wrong."""
        failure, result = self._exchange([self.dead.popleft() for _ in range(len(self.dead))], method, arguments)
        if failure is not None:
            raise EngineError(failure)
        return result

    @abstractmethod
    def _exchange(self, dead: Sequence[int], method: str, arguments: Sequence[Any]) -> tuple[str | None, Any]: ...

    def close(self) -> None:
        self.call("close")


class LocalLink(Link):
    """A link to a driver in this process."""

    def __init__(self, driver: str) -> None:
        super().__init__()
        self._sessions = DriverSessions(pkgutil.resolve_name(driver))

    def _exchange(self, dead: Sequence[int], method: str, arguments: Sequence[Any]) -> tuple[str | None, Any]:
        return self._sessions.serve(dead, method, arguments)


def environment_for(python: str | None) -> dict[str, str]:
    """Give a worker's environment. With no interpreter named it stands in for this process, and gets our modules."""
    own = _WORKER_HEAP if python else {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return os.environ | {"OPENBLAS_NUM_THREADS": "1"} | own


class WorkerLink(Link):
    """A link to a driver in a worker process, which it starts."""

    def __init__(self, driver: str, python: str | None) -> None:
        super().__init__()
        if not LINUX:
            raise EngineError("this engine needs a worker process, and those run only on Linux")
        module, _, name = driver.partition(":")
        source = find_spec(module)
        if source is None or source.origin is None:
            raise EngineError(f"there is no driver {driver!r}")
        self._python = python or sys.executable
        with ExitStack() as held:
            self._log = held.enter_context(tempfile.TemporaryFile("a+b"))
            shared = os.memfd_create("tightrope")
            lifeline, ours = os.pipe()
            for descriptor in (shared, lifeline, ours):
                held.callback(os.close, descriptor)
            script = Path(__file__).with_name("main.py")
            self._process = subprocess.Popen(
                [self._python, str(script), source.origin, name, str(shared), str(lifeline)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=(shared, lifeline),
                env=environment_for(python),
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
            self._held = held.pop_all()
        assert self._process.stdin and self._process.stdout
        self._pipes = self._process.stdin, self._process.stdout
        self.channel = Channel(self._process.stdout, self._process.stdin, shared)
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _exchange(self, dead: Sequence[int], method: str, arguments: Sequence[Any]) -> tuple[str | None, Any]:
        try:
            self.channel.send((dead, method, arguments), is_reply=False)
            failure, result = self.channel.receive()
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self.kill()
            status = self._process.returncode
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            return f"the worker under {self._python} ended with {cause}{self._end_of_log()}", None
        except BaseException:
            self.kill()  # Its reply would be taken for the next call's.
            raise
        if failure is not None:
            failure += self._end_of_log()
        self._log.truncate(0)
        return failure, result

    def _end_of_log(self) -> str:
        """Give the end of the worker's log, since some engines give a cause only there."""
        size = os.fstat(self._log.fileno()).st_size
        lines = os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace").split("\n")
        telling = [line for line in lines if "[ERROR]" in line][:_LOG_LINES]
        if not telling:
            telling = [line for line in lines if line][-_LOG_LINES:]
        return "".join(f"\n  {line.strip()}" for line in telling)

    def close(self) -> None:
        with self._held:
            try:
                if self.is_alive:
                    super().close()
            finally:
                for pipe in self._pipes:
                    with suppress(BrokenPipeError):
                        pipe.close()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS)
                self.kill()
