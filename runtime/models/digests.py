"""Digests of files' contents. Those of large files are remembered until the files change."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.files import changed_ns
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.units import MiB

_QUICK_BYTES = 16 * MiB  # Reading less than this is quicker than starting a child to remember the answer.
_SECOND_NS = 10**9
_CLOCK_TICK_NS = 20 * 10**6


class FileChanged(PipelineError):
    """A file changed while it was being read, so what was read may be part old and part new."""

    @classmethod
    def of(cls, path: Path) -> FileChanged:
        return cls(f"{path} changed while it was being read; load the pipeline again when the file is complete")


class Watch:
    """A watch notes the state of some files, and can tell later, in any process, whether they have changed."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self.stamps: dict[Path, object] = {}
        self.add(paths)

    def add(self, paths: Sequence[Path]) -> None:
        for path in paths:
            _wait_for_next_tick(path)
            self.stamps.setdefault(path, cache.stamp_of(path))

    def require_unchanged(self) -> None:
        for path, stamp in self.stamps.items():
            if not path.exists() or cache.stamp_of(path) != stamp:
                raise FileChanged.of(path)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raise FileChanged after the block if a file changed. That replaces the block's own error, as its cause."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()


def _wait_for_next_tick(path: Path) -> None:
    """Two writes in one tick of the file system's clock leave the same stamp, so let the last write's tick end."""
    changed = changed_ns(path)
    keeps_whole_seconds = changed % _SECOND_NS == 0
    tick_ns = 2 * _SECOND_NS if keeps_whole_seconds else _CLOCK_TICK_NS
    age_ns = time.time_ns() - changed
    if 0 <= age_ns < tick_ns:
        time.sleep((tick_ns - age_ns) / _SECOND_NS)


@dataclass(frozen=True, slots=True)
class _Digests:
    values: tuple[str, ...]


def _read_digests(paths: Sequence[Path], watch: Watch) -> _Digests:
    with watch.reading():
        return _Digests(tuple(map(cache.digest_of, paths)))


def file_digests(label: str, paths: Sequence[Path], *, reread: bool = False) -> tuple[str, ...]:
    """Give each file's digest. `reread` ignores what is remembered."""
    watch = Watch(paths)
    if sum(path.stat().st_size for path in paths) < _QUICK_BYTES:
        return _read_digests(paths, watch).values
    memo = Memo("digests", cache.key_of(*(watch.stamps[path] for path in paths)), label, _Digests)
    known = None if reread else memo.read()
    return (known or memo.compute(f"reading {label}", _read_digests, paths, watch)).values


def digest_files(label: str, paths: Sequence[Path]) -> str:
    """Give one digest for all the files' contents, in their order."""
    return cache.key_of(*file_digests(label, paths))


def _read_weight_digests(file: ModelFile) -> _Digests:
    from tightrope.runtime.onnx.skeleton import Skeleton, bytes_of, is_external

    skeleton = Skeleton(file)
    large = (tensor for tensor in skeleton.tensors() if is_external(tensor) and bytes_of(tensor) >= MiB)
    return _Digests(tuple(map(skeleton.digest, large)))


def weight_digests(file: ModelFile, digest: str) -> frozenset[str]:
    """Give the digest of each large weight in an ONNX model. `digest` is that of the whole model."""
    memo = Memo("digests", cache.key_of("weights", digest), file.label, _Digests)
    return frozenset((memo.read() or memo.compute(f"reading {file.label}", _read_weight_digests, file)).values)
