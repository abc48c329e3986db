"""The cache on disk: ROOT/vVERSION/KIND/KEY/, where each KEY folder is an entry.

An entry appears whole, by rename, and never changes, since other processes may have mapped its files. A process holds
every entry that it has found or built, and `clear` leaves held entries alone: a session may be opened, or opened again,
long after its files were found.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime.system.cpu import cpu_identity
from tightrope.runtime.system.file_locks import ByteLocks
from tightrope.runtime.system.files import changed_ns
from tightrope.schemas.errors import EngineError

FORMAT_VERSION = 2
"""Raise it whenever any kind of entry, for any engine, would be built differently. All entries are then rebuilt."""

MODEL_FILE, WEIGHTS_FILE = "model.onnx", "model.bin"  # In an entry that holds a segment.
_SEAL = "seal.json"  # An entry's label, the CPU that built it, and the size, time and digest of each of its files.
_DRAFT = ".draft"
_HOLDS_FILE = "in-use.lock"
_MOST_NAMED = 4  # Of the features that two CPUs do not share.


class CacheError(EngineError):
    """The cache cannot be written. Its one argument is the OSError that said so."""

    def __str__(self) -> str:
        if difference := _difference_of_cpus():
            return (
                f"the cache in {cache_root()} was filled on another kind of CPU ({difference}), and it cannot be "
                f"written: {self.args[0]}; fill it on this kind, with `tightrope prepare`, or point TIGHTROPE_CACHE "
                "at a folder that can be written"
            )
        return (
            f"cannot write to the cache in {cache_root()}: {self.args[0]}; make room there, or point TIGHTROPE_CACHE "
            "at a folder that can be written. A read-only cache must be filled first, by `tightrope prepare`"
        )


class NoCacheFolder(CacheError):
    """The cache would be in the user's home folder, and the user has none."""

    def __str__(self) -> str:
        return (
            "there is no folder for the cache, since this user has no home folder; "
            "set TIGHTROPE_CACHE to the full path of a folder that can be written"
        )


@dataclass(frozen=True, slots=True)
class Entry:
    """One entry, as `tightrope cache list` shows it."""

    kind: str
    label: str
    nbytes: int
    path: Path


@dataclass(frozen=True, slots=True)
class Cleared:
    """The bytes that `clear` removed, and those that it left because a running process holds them."""

    freed_bytes: int
    held_bytes: int


def cache_root() -> Path:
    """Give the folder that TIGHTROPE_CACHE names, or else Tightrope's folder in the user's cache."""
    try:
        if chosen := os.environ.get("TIGHTROPE_CACHE"):
            return Path(chosen).expanduser().absolute()
        from platformdirs import user_cache_path

        return user_cache_path("tightrope").expanduser()
    except RuntimeError as error:
        raise NoCacheFolder(error) from None


def key_of(*parts: object) -> str:
    """Give a key that changes with any of the parts. Pipelines' fingerprints are such keys, so it must not change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def digest_of(path: Path) -> str:
    """Give the SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path) -> tuple[str, int, int, int, int]:
    """Give a value that changes whenever the file does, even if its time of modification is put back."""
    stat = path.stat()
    return str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, changed_ns(path)


def folder_of(kind: str, key: str) -> Path:
    """Give the place of an entry, whether or not it exists. This does not hold it; `find` and `building` do."""
    return cache_root() / f"v{FORMAT_VERSION}" / kind / key


def find(kind: str, key: str) -> Path | None:
    """Give an entry's folder and hold it, or give None if it is missing or damaged."""
    try:
        folder = folder_of(kind, key)
    except NoCacheFolder:
        return None
    if not os.path.isdir(folder):  # noqa: PTH112 (pathlib raises where permission is denied)
        return None
    _HOLDS.hold(folder)
    return folder if _is_whole(folder) else None


@contextmanager
def building(kind: str, key: str, label: str, *, replace: bool = False) -> Iterator[Path | None]:
    """Give an empty folder that becomes the entry when the block ends, or None if the entry is there already.

    `replace` builds it even then. That is only for entries which are read at once and never mapped.
    """
    if not replace and find(kind, key):
        yield None
        return
    from filelock import FileLock

    folder = folder_of(kind, key)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not replace and find(kind, key):
                yield None
                return
            with _draft_of(folder) as draft:
                yield draft
                _seal(draft, label)
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
    except OSError as error:
        raise CacheError(error) from error


@contextmanager
def scratch_folder(kind: str) -> Iterator[Path]:
    """Give a folder that is removed when the block ends. The system's folder for temporary files may be memory."""
    with _draft_of(folder_of(kind, os.urandom(16).hex())) as draft:
        yield draft


@contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    draft = folder.with_suffix(_DRAFT)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _HOLDS.hold(folder)
        shutil.rmtree(draft, ignore_errors=True)  # A process that was killed may have left one.
        draft.mkdir()
    except OSError as error:
        raise CacheError(error) from error
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _seal(folder: Path, label: str) -> None:
    files = {}
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or path.is_symlink():
            continue
        if os.access(path, os.W_OK):
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # After a power cut, a file can have its size and time but not its contents.
        stat = path.stat()
        files[path.relative_to(folder).as_posix()] = (stat.st_size, stat.st_mtime_ns, digest_of(path))
    (folder / _SEAL).write_text(json.dumps({"label": label, "cpu": cpu_identity(), "files": files}))


def _difference_of_cpus() -> str:
    """Say how this CPU differs from one that prepared the cache's segments, unless any were prepared on its kind."""
    ours, theirs = set(cpu_identity()), set()
    with suppress(OSError, ValueError, NoCacheFolder):
        for seal in folder_of("segments", "").glob(f"*/{_SEAL}"):
            theirs = set(json.loads(seal.read_bytes()).get("cpu", ours))
            if theirs == ours:
                return ""
    if not theirs:
        return ""
    sides = {"that one": sorted(theirs - ours), "this one": sorted(ours - theirs)}
    return "; ".join(f"only {side} has {', '.join(names[:_MOST_NAMED])}" for side, names in sides.items() if names)


def _is_whole(folder: Path) -> bool:
    """Compare an entry's files with its seal. A file's contents are read only if its time has changed."""
    try:
        for name, (size, modified, digest) in json.loads((folder / _SEAL).read_bytes())["files"].items():
            stat = (folder / name).stat()
            if stat.st_size != size:
                return False
            if stat.st_mtime_ns != modified and digest_of(folder / name) != digest:
                return False
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
    return True


def entries() -> list[Entry]:
    """List the entries of every version, with those that are damaged or unfinished. It holds none of them."""
    found = []
    for folder in sorted(cache_root().glob("v[0-9]*/*/*")):
        # An entry and its draft are named by a key. Anything else was put here by someone else.
        is_ours = len(folder.stem) >= 32 and set(folder.stem) <= set("0123456789abcdef")
        if not folder.is_dir() or not (is_ours or (folder / _SEAL).is_file()):
            continue
        with suppress(FileNotFoundError):  # Another process has just finished it or removed it.
            nbytes = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
            found.append(Entry(folder.parent.name, _label_of(folder), nbytes, folder))
    return found


def _label_of(folder: Path) -> str:
    if folder.parents[1].name != f"v{FORMAT_VERSION}":
        return "(of another version of Tightrope)"
    if not _is_whole(folder):
        return "(damaged or unfinished)"
    return str(json.loads((folder / _SEAL).read_bytes()).get("label", ""))


def clear() -> Cleared:
    """Remove every entry that no running process holds."""
    freed_bytes = held_bytes = 0
    try:
        for entry in entries():
            if _HOLDS.remove_unless_held(entry.path):
                freed_bytes += entry.nbytes
            else:
                held_bytes += entry.nbytes
    except OSError as error:
        raise CacheError(error) from error
    return Cleared(freed_bytes, held_bytes)


def held_entries() -> list[tuple[str, str]]:
    """Give the kind and key of each entry that this process holds."""
    return [(folder.parent.name, folder.name) for folder in _HOLDS.folders() if _is_whole(folder)]


def add_user() -> None:
    """Note that a runtime has opened. It must call `remove_user` once, when it closes."""
    _HOLDS.add_user()


def remove_user() -> None:
    """Note that a runtime has closed. With the last of them, this process stops holding entries."""
    _HOLDS.remove_user()


class _Holds:
    """The entries that this process holds. A hold is a shared lock on the entry's own byte of one file in the cache."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._locks: dict[Path, ByteLocks] = {}  # By the cache's root.
        self._held: set[Path] = set()  # A process's locks never conflict with each other, so its own are noted here.
        self._users = 0

    def hold(self, folder: Path) -> None:
        # A cache whose file system has no locks still works. It only cannot tell `clear` what is in use.
        with self._mutex, suppress(OSError):
            self._held.add(folder)
            self._locks_for(folder).share(_byte_of(folder))

    def folders(self) -> list[Path]:
        with self._mutex:
            return list(self._held)

    def remove_unless_held(self, folder: Path) -> bool:
        byte = _byte_of(folder)
        with self._mutex:
            locks = self._locks_for(folder)
            if folder.with_suffix("") in self._held or not locks.try_exclusive(byte):
                return False
            try:
                with suppress(FileNotFoundError):
                    shutil.rmtree(folder)
            finally:
                locks.release(byte)
        return True

    def add_user(self) -> None:
        with self._mutex:
            self._users += 1

    def remove_user(self) -> None:
        with self._mutex:
            self._users -= 1
            if not self._users:
                self._held.clear()
                while self._locks:
                    self._locks.popitem()[1].close()

    def _locks_for(self, folder: Path) -> ByteLocks:
        root = folder.parents[2]
        if root in self._locks and not self._locks[root].is_current():
            self._locks.pop(root).close()
        if root not in self._locks:
            self._locks[root] = ByteLocks(root / _HOLDS_FILE)
        return self._locks[root]


def _byte_of(folder: Path) -> int:
    """Give the byte that stands for an entry and its draft. Should two entries share one, `clear` only keeps both."""
    return zlib.crc32(os.fsencode(f"{folder.parents[1].name}/{folder.parent.name}/{folder.stem}"))


_HOLDS = _Holds()
