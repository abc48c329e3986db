"""Tensors that wait on disk, so that only one sample's are ever in memory."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tightrope.schemas.values import Array

Tensors = dict[str, Array]


@dataclass(frozen=True, slots=True)
class Samples:
    """Files with one model's inputs.

    Those for checking come from items that calibration does not see, if there are enough items.
    """

    calibration: tuple[Path, ...]  # Empty if there are only made-up inputs.
    check: tuple[Path, ...]
    digest: str


def read(path: Path) -> Tensors:
    """Read tensors that `write` left in a file."""
    with path.open("rb") as file:
        tensors: Tensors = pickle.load(file)
    return tensors


def write(path: Path, tensors: Mapping[str, Array]) -> Path:
    """Write tensors to a file, and give its path."""
    with path.open("wb") as file:
        pickle.dump(dict(tensors), file, pickle.HIGHEST_PROTOCOL)
    return path


def advance(
    paths: Sequence[Path], folder: Path, step: Callable[[Tensors], Tensors], keep: frozenset[str]
) -> list[Path]:
    """Take every sample through one segment. Give new files in `folder`, with only the tensors in `keep`."""

    def advanced(path: Path) -> Path:
        tensors = read(path)
        tensors |= step(tensors)
        return write(folder / path.name, {name: tensor for name, tensor in tensors.items() if name in keep})

    return list(map(advanced, paths))
