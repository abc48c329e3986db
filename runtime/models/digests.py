"""Digests of files, remembered for large ones until they change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.memo import Memo
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.units import MiB

_QUICK_BYTES = 16 * MiB


@dataclass(frozen=True, slots=True)
class _Digest:
    value: str


def _digest(paths: Sequence[Path]) -> _Digest:
    return _Digest(cache.key_of(*map(cache.digest_of, paths)))


@dataclass(frozen=True, slots=True)
class _WeightDigests:
    values: tuple[str, ...]


def _weight_digests(file: ModelFile) -> _WeightDigests:
    from tightrope.runtime.onnx.skeleton import Skeleton, bytes_of, is_external, tensors_in

    skeleton = Skeleton(file)
    large = (each for each in tensors_in(skeleton.model.graph) if is_external(each) and bytes_of(each) >= MiB)
    return _WeightDigests(tuple(map(skeleton.digest, large)))


def weight_digests(file: ModelFile, digest: str) -> frozenset[str]:
    """Of each large weight in an ONNX model whose own digest is `digest`."""
    memo = Memo("digests", cache.key_of("weights", digest), file.label, _WeightDigests)
    return frozenset((memo.read() or memo.compute(f"reading {file.label}", _weight_digests, file)).values)


def digest_files(label: str, paths: Sequence[Path]) -> str:
    if sum(path.stat().st_size for path in paths) < _QUICK_BYTES:
        return _digest(paths).value
    memo = Memo("digests", cache.key_of(*map(cache.stamp_of, paths)), label, _Digest)
    return (memo.read() or memo.compute(f"reading {label}", _digest, paths)).value
