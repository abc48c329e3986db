"""`--output`: a file of results that is never lost unasked, and that a later run can go on with."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tightrope.batch.job import Earlier, Result
from tightrope.batch.sinks.json_lines import JsonLines, line_start
from tightrope.batch.sources import Label
from tightrope.schemas.errors import TightropeError

_RECORD_VERSION = 1
_CHUNK = 1 << 16
_START_AGAIN = "start again with --overwrite, or name another file"


class ResultsFile:
    """The lines hold only results, so what produced them is recorded beside the file, in FILE.resume."""

    _file: BinaryIO

    def __init__(self, path: Path, *, overwrite: bool, resume: bool) -> None:
        """Refuses now what it can, before any model is prepared, and creates nothing."""
        self._path, self._record = path, Path(f"{path}.resume")
        self._overwrite, self._resume = overwrite, resume
        self._is_device = path.exists() and not path.is_file()  # /dev/null, or a pipe.
        self._reading = False
        self._lines = 0
        if self._is_device and resume:
            raise TightropeError(f"cannot resume {path}: it is not a regular file")
        if path.is_file() and not (overwrite or resume):
            raise TightropeError(f"{path} already exists; add --resume to go on with it, or --overwrite to replace it")
        if not path.parent.is_dir():
            raise TightropeError(f"cannot write {path}: there is no folder {path.parent}")

    @contextmanager
    def opened(self, fingerprint: str, settings: Mapping[str, Any]) -> Iterator[None]:
        record = {"version": _RECORD_VERSION, "pipeline": fingerprint, "settings": settings}
        mode = "ab" if self._is_device else "a+b" if self._overwrite or self._resume else "xb"
        with self._path.open(mode) as file:
            self._file = file  # type: ignore[assignment]  # The mode is not a literal.
            if not self._is_device:
                self._lock()
                self._reading = self._resume and os.fstat(file.fileno()).st_size > 0
                file.seek(0)
                if self._reading:
                    self._require_same(record)
                else:
                    # In this order, a kill never leaves lines beside a record that is not theirs.
                    file.truncate()
                    self._record.write_text(json.dumps(record) + "\n", encoding="utf-8")
            yield

    @property
    def may_have_more(self) -> bool:
        """False once `earlier` has come to the end of the lines."""
        return self._reading

    def earlier(self, label: Label) -> Earlier | None:
        """What the file's next line says of this item; None once its lines have run out."""
        if not self._reading:
            return None
        starts = {failed: line_start(label, failed=failed) for failed in (False, True)}
        head = self._next_line(len(starts[False]))
        if head is None:
            return None
        for failed, start in starts.items():
            if head.startswith(start):
                return Earlier(failed)
        raise TightropeError(
            f"cannot resume {self._path}: line {self._lines} is not the result for {str(label)!r}; "
            f"give the same inputs in the same order, or {_START_AGAIN}"
        )

    def require_no_more(self) -> None:
        if self._reading and self._next_line(0) is not None:
            raise TightropeError(
                f"cannot resume {self._path}: it has results beyond the {self._lines - 1:,} inputs given; "
                f"give the same inputs, or {_START_AGAIN}"
            )

    def write(self, label: Label, result: Result) -> None:
        try:
            JsonLines(self._file).write(label, result)
        except BrokenPipeError:
            raise
        except OSError as error:
            with suppress(OSError):  # Closing tries the same write again.
                self._file.close()
            raise TightropeError(f"cannot write {self._path}: {error.strerror}; --resume goes on from there") from error

    def _next_line(self, length: int) -> bytes | None:
        """At least the first `length` bytes of it. A last line that has no end was torn, and is cut off."""
        start = self._file.tell()
        head = piece = self._file.readline(max(length, _CHUNK))
        while piece and not piece.endswith(b"\n"):
            piece = self._file.readline(_CHUNK)
        if not piece:
            self._file.seek(start)
            self._file.truncate()
            self._reading = False
            return None
        self._lines += 1
        return head

    def _require_same(self, record: Mapping[str, Any]) -> None:
        try:
            earlier = json.loads(self._record.read_bytes())
        except (FileNotFoundError, ValueError):
            earlier = None
        if not isinstance(earlier, dict):
            reason = f"{self._record}, which says what wrote it, is missing or damaged"
        elif earlier.get("version") != record["version"]:
            reason = "another version of Tightrope wrote it"
        elif earlier.get("pipeline") != record["pipeline"]:
            reason = "the pipeline, or a model or file that it uses, has changed"
        elif earlier.get("settings") != record["settings"]:
            reason = f"it was written with other options, {json.dumps(earlier.get('settings'))}"
        else:
            return
        raise TightropeError(f"cannot resume {self._path}: {reason}; {_START_AGAIN}")

    def _lock(self) -> None:
        """On the file itself, so that it holds under any name, and ends with the process however that ends."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TightropeError(f"another run is writing {self._path}") from None
            except OSError:
                pass  # Some network file systems have no locks.
