"""Joins rows along axis 0 for a model that declares `batch`, and splits its outputs again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tightrope.runtime.execution.batch import RowSlice
from tightrope.runtime.execution.rows import Row
from tightrope.runtime.graph.steps import ModelUse
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TensorType, Type
from tightrope.schemas.values import Array, type_of


def entries_in(use: ModelUse, inputs: Mapping[str, Array]) -> int:
    """Give the length of one row's inputs along axis 0, on which they must agree."""
    counts = {len(inputs[name]) for name, port in use.ports.items() if port.joined}
    if len(counts) != 1 or not min(counts):
        raise InputError(f"a batched model needs inputs of one length above 0 on axis 0, not {sorted(counts)}")
    return counts.pop()


def length_of(slices: Sequence[RowSlice]) -> int:
    return sum(part.stop - part.start for part in slices)


def groups_of(use: ModelUse, rows: Sequence[tuple[Row, Mapping[str, Array]]], most: int) -> Iterator[list[RowSlice]]:
    """Group rows into batches of up to `most` entries. Only equal shapes go together: padding would change answers."""
    alike: dict[object, list[RowSlice]] = defaultdict(list)
    for row, inputs in rows:
        count = entries_in(use, inputs)
        slices = (RowSlice(row, inputs, start, min(count, start + most)) for start in range(0, count, most))
        alike[_what_must_match(use, inputs)] += slices
    for waiting in alike.values():
        group: list[RowSlice] = []
        for part in waiting:
            if length_of([*group, part]) > most:
                yield group
                group = []
            group.append(part)
        yield group


def _what_must_match(use: ModelUse, inputs: Mapping[str, Array]) -> tuple[object, ...]:
    """Rows of one batch agree in the other axes of the inputs that are joined, and in the values of the rest."""
    key: list[object] = []
    for name, port in use.ports.items():
        array = inputs[name]
        key.append(array.shape[1:] if port.joined else (array.shape, array.tobytes()))
    return tuple(key)


def joined_types(use: ModelUse, slices: Sequence[RowSlice], size: int) -> dict[str, Type]:
    """Give the types that `join` would make."""
    types = {name: type_of(array) for name, array in slices[0].inputs.items()}
    for name, kind in types.items():
        if use.ports[name].joined and isinstance(kind, TensorType):
            types[name] = TensorType(kind.dtype, (size, *(kind.shape or ())[1:]))
    return types


def join(use: ModelUse, slices: Sequence[RowSlice], size: int) -> dict[str, Array]:
    """Give inputs of `size` entries. Any padding repeats the last entry, which the model is sure to accept."""
    joined = dict(slices[0].inputs)
    for name, port in use.ports.items():
        if port.joined:
            pieces = [part.inputs[name][part.start : part.stop] for part in slices]
            padding = [pieces[-1][-1:]] * (size - length_of(slices))
            joined[name] = np.concatenate(pieces + padding)
    return joined


def split(slices: Sequence[RowSlice], size: int, name: str, output: Array) -> Iterator[tuple[RowSlice, Array]]:
    """Give each slice its own entries of an output, from a batch of `size`."""
    if output.shape[:1] != (size,):
        raise InputError(f"output {name!r} is {list(output.shape)} for a batch of {size}; remove the model's `batch`")
    start = 0
    for part in slices:
        stop = start + part.stop - part.start
        yield part, output[start:stop]
        start = stop
