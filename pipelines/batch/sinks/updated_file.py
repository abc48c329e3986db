"""`--update`: a file of results that follows its inputs.

An input's lines are kept if FILE.stamps has their *stamp*: a digest of the lines together with the input's size and
time. A stamp is written after its lines, and never for a failure. So whenever the process is killed, the worst that can
be left is lines with no stamp, which run again.

New lines are appended to FILE while that keeps it in order. Otherwise they wait in FILE.pending, and at the end a new
FILE is put together beside the old one and renamed. The tables are in a temporary database, so a library of any size
takes the same memory.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tightrope.batch.items import ItemOutcome
from tightrope.batch.listing import Listing
from tightrope.batch.sinks.job_record import JobRecord, lock
from tightrope.batch.sinks.json_lines import JsonLines
from tightrope.batch.sinks.line_groups import chunks_of, groups_in, size_of_file
from tightrope.nodes.listing import ListedName
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.units import MiB

_STAMP_BYTES = 16
_RESULTS, _PENDING = range(2)
_TABLES = """
    PRAGMA cache_size = -1024;
    PRAGMA journal_mode = OFF;
    CREATE TABLE stamps (stamp BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE found (name, file, start, end, is_plain_result, PRIMARY KEY (name, file, start)) WITHOUT ROWID;
    CREATE TABLE wanted (place INTEGER PRIMARY KEY, file, start, end, stamp);
    CREATE TABLE to_run (turn INTEGER PRIMARY KEY, place, version);
"""

log = logging.getLogger("tightrope")


class UpdatedFile:
    """Inside `opened`, give `entries_to_run` all the inputs, and pass the outcomes of those through `writing`."""

    set_aside = 4 * MiB  # For the database's cache and code.

    _record: JobRecord
    _tables: sqlite3.Connection
    _resources: ExitStack

    def __init__(self, path: Path) -> None:
        """Refuse now what can be refused, before any model is prepared. Nothing is created yet."""
        if path.exists() and not path.is_file():
            raise TightropeError(f"cannot update {path}: it is not a regular file")
        if not path.parent.is_dir():
            raise TightropeError(f"cannot write {path}: there is no folder {path.parent}")
        self._path = path
        self._files: dict[int, BinaryIO] = {}
        self._is_in_order = True  # FILE holds the first of the wanted lines, and nothing else.
        self._named_versions = ""
        self._unstamped_since: int | None = None
        self.count_to_run = 0

    @contextmanager
    def opened(self, fingerprint: str, settings: Mapping[str, Any]) -> Iterator[None]:
        """Open and lock the file. If it has lines, the fingerprint and the settings must be those in its record."""
        self._record = record = JobRecord(self._path, fingerprint, settings)
        with ExitStack() as self._resources:
            self._tables = self._resources.enter_context(closing(sqlite3.connect("")))
            results = self._open(_RESULTS, self._path)
            lock(results, self._path)
            if size_of_file(results):
                record.require_same("update")
            else:
                record.start()
            try:
                self._read_what_is_there(settings["--input"].values())
                yield
            except sqlite3.OperationalError as error:
                raise TightropeError(f"cannot update {self._path}: in the temporary folder, {error}") from error

    def entries_to_run(self, entries: Iterable[ListedName], *, keeps_single_lines: bool) -> Listing:
        """Give the entries that are new, have changed or failed.

        `keeps_single_lines` is False where a result depends on the inputs before it. A video's never do.
        """
        listing = Listing(self._compared(entries, keeps_single_lines))
        if self._unstamped_since is not None:
            self._replace_stamps()
        return listing

    def writing(self, finished: Iterable[ItemOutcome]) -> Generator[ItemOutcome]:
        """Write each outcome and pass it on. After the last, the file is up to date."""
        number = _RESULTS if self._is_in_order else _PENDING
        file = self._files.get(number) or self._open(_PENDING, self._record.pending_path)
        turn, start, failed = None, 0, False
        with self._record.stamps_path.open("ab", buffering=0) as stamps:
            for outcome in finished:
                if not isinstance(outcome.result, Mapping | TightropeError):
                    yield outcome
                    continue
                if outcome.id.entry != turn:
                    if turn is not None:
                        stamps.write(self._finish_entry(turn, number, start, failed))
                    turn, start, failed = outcome.id.entry, size_of_file(file), False
                JsonLines(file).write(outcome.label, outcome.result)
                failed |= outcome.failed
                if outcome.label.frame is None:  # No more lines follow for this input.
                    stamps.write(self._finish_entry(turn, number, start, failed))
                    turn = None
                yield outcome
                del outcome  # Not held while the next one is made.
            if turn is not None:
                stamps.write(self._finish_entry(turn, number, start, failed))
        self._finish()

    def _open(self, number: int, path: Path) -> BinaryIO:
        self._files[number] = self._resources.enter_context(path.open("a+b"))
        return self._files[number]

    def _read_what_is_there(self, named_inputs: Iterable[str]) -> None:
        record, tables = self._record, self._tables
        tables.executescript(_TABLES)
        if record.pending_path.exists():
            self._open(_PENDING, record.pending_path)
        for number, file in self._files.items():
            tables.executemany(f"INSERT INTO found VALUES (?, {number}, ?, ?, ?)", groups_in(file))
        named = [_status_of(name) for name in named_inputs]
        self._named_versions = "".join(map(_version_of, named))
        if record.stamps_path.exists():
            with record.stamps_path.open("r+b") as stamps:
                stamps.truncate(size_of_file(stamps) // _STAMP_BYTES * _STAMP_BYTES)
                stamps.seek(0)
                rows = zip(iter(lambda: stamps.read(_STAMP_BYTES), b""))
                tables.executemany("INSERT OR IGNORE INTO stamps VALUES (?)", rows)
            return
        # A run without --update wrote the file. It began when it wrote its record.
        began = record.path.stat().st_mtime_ns
        self._unstamped_since = began if all(_is_older(status, began) for status in named) else None

    def _compared(self, entries: Iterable[ListedName], keeps_single_lines: bool) -> Iterator[ListedName]:
        """Fill in the table of wanted lines, and give the entries that have none yet."""
        in_order_until = 0
        for place, entry in enumerate(entries):
            status = _status_of(entry.name)
            if status is None or entry.error:
                self._refuse_lost_folder(entry)
            kept = None if entry.error else self._lines_to_keep(entry.name, status, keeps_single_lines)
            if kept is None:
                self._tables.execute(
                    "INSERT INTO to_run VALUES (?, ?, ?)", (self.count_to_run, place, _version_of(status))
                )
                self.count_to_run += 1
                yield entry
                continue
            number, start, end, _ = kept
            self._is_in_order &= not self.count_to_run and (number, start) == (_RESULTS, in_order_until)
            in_order_until = end
            self._tables.execute("INSERT INTO wanted VALUES (?, ?, ?, ?, ?)", (place, *kept))
        self._is_in_order &= in_order_until == size_of_file(self._files[_RESULTS])

    def _lines_to_keep(
        self, name: str, status: os.stat_result | None, keeps_single_lines: bool
    ) -> tuple[int, int, int, bytes] | None:
        """Give the file, start, end and stamp of lines that are still right for this input, if there are any."""
        query = "SELECT file, start, end, is_plain_result FROM found WHERE name = ?"
        for number, start, end, is_plain_result in self._tables.execute(query, [json.dumps(name)]):
            if is_plain_result and not keeps_single_lines:
                continue
            stamp = self._stamp(_version_of(status), number, start, end)
            if self._unstamped_since is None:
                is_right = self._tables.execute("SELECT 1 FROM stamps WHERE stamp = ?", [stamp]).fetchone()
            else:
                is_right = is_plain_result and _is_older(status, self._unstamped_since)
            if is_right:
                return number, start, end, stamp
        return None

    def _refuse_lost_folder(self, entry: ListedName) -> None:
        """A folder that is not there may only be a disk that is not mounted, so its results must not be dropped."""
        inside = json.dumps(os.path.join(entry.name, "")).removesuffix('"')  # noqa: PTH118 (it keeps the name as typed)
        query = "SELECT 1 FROM found WHERE name > ?1 AND name < ?1 || char(127)"
        if self._tables.execute(query, [inside]).fetchone():
            raise TightropeError(
                f"cannot update {self._path}: it has results from {entry.name}, which cannot be read now; "
                "to drop them, leave that folder out"
            )

    def _stamp(self, version: str, number: int, start: int, end: int) -> bytes:
        digest = hashlib.sha256(f"{version}{self._named_versions}".encode())
        for chunk in chunks_of(self._files[number], start, end):
            digest.update(chunk)
        return digest.digest()[:_STAMP_BYTES]

    def _finish_entry(self, turn: int, number: int, start: int, failed: bool) -> bytes:
        """Note where the lines of an entry that ran are, and give their stamp, which is empty if any failed."""
        place, version = self._tables.execute("SELECT place, version FROM to_run WHERE turn = ?", [turn]).fetchone()
        end = size_of_file(self._files[number])
        stamp = b"" if failed else self._stamp(version, number, start, end)
        self._tables.execute("INSERT INTO wanted VALUES (?, ?, ?, ?, ?)", (place, number, start, end, stamp))
        return stamp

    def _finish(self) -> None:
        if not self._is_in_order:
            with _replacing(self._path) as new:
                for number, start, end in self._tables.execute("SELECT file, start, end FROM wanted ORDER BY place"):
                    new.writelines(chunks_of(self._files[number], start, end))
            self._replace_stamps()
        self._record.pending_path.unlink(missing_ok=True)
        (wanted,) = self._tables.execute("SELECT count(*) FROM wanted").fetchone()
        log.info("%s is up to date: %d ran and %d were kept", self._path, self.count_to_run, wanted - self.count_to_run)

    def _replace_stamps(self) -> None:
        with _replacing(self._record.stamps_path) as new:
            new.writelines(stamp for (stamp,) in self._tables.execute("SELECT stamp FROM wanted"))


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a new file that takes the place of this one, all at once, when it is whole and on the disk."""
    target = path.resolve()
    beside = target.with_name(f".{target.name}.new")
    try:
        with beside.open("wb") as file:
            if target.exists():
                shutil.copymode(target, beside)
            yield file
            file.flush()
            os.fsync(file.fileno())
        beside.replace(target)
    finally:
        beside.unlink(missing_ok=True)


def _status_of(name: str) -> os.stat_result | None:
    try:
        return os.stat(name)  # noqa: PTH116 (the name may be any text)
    except (OSError, ValueError):
        return None


def _version_of(status: os.stat_result | None) -> str:
    return f"{status.st_size} {status.st_mtime_ns};" if status else ";"


def _is_older(status: os.stat_result | None, nanoseconds: int) -> bool:
    """Say whether a file was in its place, as it is, before that time. Copying can keep its `mtime`, but no `ctime`."""
    return status is None or max(status.st_mtime_ns, status.st_ctime_ns) < nanoseconds
