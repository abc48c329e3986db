"""The cache on disk. An entry is a folder that appears whole, by rename, and never changes: others may map it."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tightrope.schemas.errors import EngineError

MODEL_FILE, WEIGHTS_FILE = "model.onnx", "model.bin"  # In an entry that holds a segment.
_LAYOUT = "v1"
_SEAL = "seal.json"


@dataclass(frozen=True, slots=True)
class Entry:
    kind: str
    label: str
    nbytes: int
    path: Path


def cache_root() -> Path:
    if chosen := os.environ.get("TIGHTROPE_CACHE"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("tightrope")


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does, even if its time of modification is put back."""
    stat = path.stat()
    return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def folder_of(kind: str, key: str) -> Path:
    return cache_root() / _LAYOUT / kind / key


def find(kind: str, key: str) -> Path | None:
    """The entry, unless it is missing or damaged. Contents are read only if a file's time has changed."""
    folder = folder_of(kind, key)
    try:
        for name, (size, modified, digest) in json.loads((folder / _SEAL).read_bytes())["files"].items():
            stat = (folder / name).stat()
            if stat.st_size != size or (stat.st_mtime_ns != modified and digest_of(folder / name) != digest):
                return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return folder


@contextmanager
def building(kind: str, key: str, label: str, *, replace: bool = False) -> Iterator[Path | None]:
    """An empty folder that becomes the entry when the block ends, or None if the entry is there already."""
    if not replace and find(kind, key):
        yield None
        return
    from filelock import FileLock

    folder = folder_of(kind, key)
    draft = folder.with_suffix(".draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not replace and find(kind, key):
                yield None
                return
            shutil.rmtree(draft, ignore_errors=True)  # Left by a process that was killed.
            draft.mkdir()
            try:
                yield draft
                _seal(draft, label)
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise CacheError(error) from error


class CacheError(EngineError):
    def __str__(self) -> str:
        return (
            f"cannot write to the cache in {cache_root()}: {self.args[0]}; make room there, or point TIGHTROPE_CACHE "
            "at a folder that can be written. A read-only cache must be filled first, by `tightrope prepare`"
        )


def _seal(folder: Path, label: str) -> None:
    files = {}
    for path in sorted(each for each in folder.rglob("*") if each.is_file() and not each.is_symlink()):
        if os.access(path, os.W_OK):
            with path.open("rb+") as file:
                os.fsync(file.fileno())  # After a power cut, a file can have its size and time but not its contents.
        stat = path.stat()
        files[path.relative_to(folder).as_posix()] = (stat.st_size, stat.st_mtime_ns, digest_of(path))
    (folder / _SEAL).write_text(json.dumps({"label": label, "files": files}))


def entries() -> list[Entry]:
    found = []
    for folder in sorted(each for each in (cache_root() / _LAYOUT).glob("*/*") if each.is_dir()):
        whole = find(folder.parent.name, folder.name)
        label = json.loads((folder / _SEAL).read_bytes()).get("label", "") if whole else "(damaged or unfinished)"
        nbytes = sum(each.lstat().st_size for each in folder.rglob("*") if not each.is_dir())
        found.append(Entry(folder.parent.name, label, nbytes, folder))
    return found


def clear() -> int:
    """Remove only what Tightrope wrote, and give the bytes freed."""
    removed = entries()
    try:
        for entry in removed:
            shutil.rmtree(entry.path)
    except OSError as error:
        raise CacheError(error) from error
    return sum(entry.nbytes for entry in removed)
