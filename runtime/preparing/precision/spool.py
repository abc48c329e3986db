"""Tensors that wait on disk, so that only one sample's are ever in memory."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tightrope.runtime import cache
from tightrope.schemas.values import Array

T = TypeVar("T")
Tensors = dict[str, Array]

MOST_SAMPLES = 96
_HELD_OUT = 3  # One item in this many is kept for checking.
_LEAST_TO_HOLD_OUT = 6


@dataclass(frozen=True, slots=True)
class Samples:
    """Files with one model's inputs.

    Those for checking come from items that calibration does not see, if there are enough items.
    """

    calibration: tuple[Path, ...]  # Empty if there are only made-up inputs.
    check: tuple[Path, ...]
    digest: str

    @classmethod
    def divided(cls, item_numbers: Mapping[Path, int]) -> Samples:
        """Share files out between calibration and checking. Each comes with the number of the item that it is from."""
        items = sorted(set(item_numbers.values()))
        held_out = set(items[_HELD_OUT - 1 :: _HELD_OUT]) if len(items) >= _LEAST_TO_HOLD_OUT else set()
        most_to_check = MOST_SAMPLES // _HELD_OUT
        seen = [path for path, item in item_numbers.items() if item not in held_out]
        unseen = [path for path, item in item_numbers.items() if item in held_out]
        calibration = spread(seen, MOST_SAMPLES - most_to_check)
        check = spread(unseen, most_to_check) or calibration
        names = [[path.name for path in paths] for paths in (calibration, check)]
        return cls(tuple(calibration), tuple(check), cache.key_of(names))


def spread(things: Sequence[T], most: int) -> list[T]:
    """Give up to `most` of them, evenly spaced, since folders are often sorted by class."""
    count = min(most, len(things))
    return [things[index * len(things) // count] for index in range(count)]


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
