"""`--output`: a file of results that is never lost unasked, and that a later run can go on with."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tightrope.batch.items import AlreadyWritten, ItemId, Label, Result
from tightrope.batch.sinks.job_record import START_AGAIN, JobRecord, lock
from tightrope.batch.sinks.json_lines import JsonLines, line_start
from tightrope.schemas.errors import TightropeError

_CHUNK = 1 << 16


class ResultsFile:
    """A sink that can be resumed. The lines hold only results, so FILE.resume records what produced them."""

    _file: BinaryIO

    def __init__(self, path: Path, *, overwrite: bool, resume: bool) -> None:
        """Refuse now what can be refused, before any model is prepared. Nothing is created yet."""
        self._path = path
        self._overwrite, self._resume = overwrite, resume
        self._is_device = path.exists() and not path.is_file()  # /dev/null, or a pipe.
        self._reading = False
        self._lines = 0
        self._finished_entry: int | None = None
        if self._is_device and resume:
            raise TightropeError(f"cannot resume {path}: it is not a regular file")
        if path.is_file() and not (overwrite or resume):
            raise TightropeError(f"{path} already exists; add --resume to go on with it, or --overwrite to replace it")
        if not path.parent.is_dir():
            raise TightropeError(f"cannot write {path}: there is no folder {path.parent}")

    @contextmanager
    def opened(self, fingerprint: str, settings: Mapping[str, Any]) -> Iterator[None]:
        """Open and lock the file. If it is resumed, the fingerprint and the settings must be those in its record."""
        record = JobRecord(self._path, fingerprint, settings)
        with self._open() as file:
            self._file = file
            if not self._is_device:
                lock(file, self._path)
                self._reading = self._resume and os.fstat(file.fileno()).st_size > 0
                file.seek(0)
                if self._reading:
                    record.require_same("resume")
                else:
                    # In this order, a kill never leaves lines beside a record that is not theirs.
                    file.truncate()
                    record.start()
            yield

    @property
    def may_have_more(self) -> bool:
        """False once `find` has come to the end of the lines."""
        return self._reading

    def find(self, item_id: ItemId, label: Label) -> AlreadyWritten | None:
        """Say what the file holds for this item, or give None once its lines have run out. Ask in input order."""
        if item_id.entry == self._finished_entry:
            return AlreadyWritten(failed=False)
        if not self._reading:
            return None
        head = self._next_line(len(line_start(label, failed=False)))
        if head is None:
            return None
        for failed in (False, True):
            if head.startswith(line_start(label, failed=failed)):
                return AlreadyWritten(failed)
            # A line for a whole file closes it, though more of a damaged video can be read now than could then.
            if label.frame is not None and head.startswith(line_start(Label(label.input), failed=failed)):
                self._finished_entry = item_id.entry
                return AlreadyWritten(failed)
        raise TightropeError(
            f"cannot resume {self._path}: line {self._lines} is not the result for {str(label)!r}; "
            f"give the same inputs in the same order, or {START_AGAIN}"
        )

    def go_to_end(self) -> None:
        """Pass over all whole lines, for a live source, whose frames never come again."""
        while self._reading:
            self._next_line(0)

    def require_no_more(self) -> None:
        """Raise if the file has lines for inputs that this run was not given."""
        if self._reading and self._next_line(0) is not None:
            raise TightropeError(
                f"cannot resume {self._path}: it has results beyond the {self._lines - 1:,} inputs given; "
                f"give the same inputs, or {START_AGAIN}"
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

    def _open(self) -> BinaryIO:
        if self._is_device:
            return self._path.open("ab")
        if self._overwrite or self._resume:
            return self._path.open("a+b")  # It is not emptied until it is locked.
        return self._path.open("xb")

    def _next_line(self, length: int) -> bytes | None:
        """Give at least the first `length` bytes of the next line. A last line with no end was torn, and is cut off."""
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
