"""Joining rows along axis 0 for a model that declares `batch`, and parting its outputs again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tightrope.runtime.execution.rows import Row
from tightrope.runtime.graph.steps import ModelUse
from tightrope.runtime.planning.needs import batch_of
from tightrope.schemas.errors import InputError
from tightrope.schemas.values import Array


@dataclass(frozen=True, slots=True)
class Part:
    """Some entries along axis 0 of one row's inputs."""

    row: Row
    inputs: Mapping[str, Any]
    start: int = 0
    stop: int = 1


def entries_in(use: ModelUse, inputs: Mapping[str, Array]) -> int:
    counts = {len(inputs[name]) for name, port in use.ports.items() if port.joined}
    if len(counts) != 1 or not min(counts):
        raise InputError(f"a batched model needs inputs of one length above 0 on axis 0, not {sorted(counts)}")
    return counts.pop()


def batches(use: ModelUse, rows: Sequence[tuple[Row, Mapping[str, Array]]], most: int) -> Iterator[list[Part]]:
    """Only rows of equal shapes go together: padding one to suit another would change its answer."""
    alike: dict[object, list[Part]] = defaultdict(list)
    for row, inputs in rows:
        kind = tuple(
            inputs[name].shape[1:] if port.joined else (inputs[name].shape, inputs[name].tobytes())
            for name, port in use.ports.items()
        )
        count = entries_in(use, inputs)
        alike[kind] += (Part(row, inputs, start, min(count, start + most)) for start in range(0, count, most))
    for parts in alike.values():
        batch: list[Part] = []
        for part in parts:
            if length_of([*batch, part]) > most:
                yield batch
                batch = []
            batch.append(part)
        yield batch


def length_of(parts: Sequence[Part]) -> int:
    return sum(part.stop - part.start for part in parts)


def joined_bytes(use: ModelUse, parts: Sequence[Part]) -> int:
    size, inputs = batch_of(use, length_of(parts)), parts[0].inputs
    return sum(
        size * inputs[name][0].nbytes if port.joined else inputs[name].nbytes for name, port in use.ports.items()
    )


def join(use: ModelUse, parts: Sequence[Part]) -> dict[str, Array]:
    """Padding repeats the last entry, which the model is sure to accept."""
    padding = batch_of(use, length_of(parts)) - length_of(parts)
    joined = dict(parts[0].inputs)
    for name in (name for name, port in use.ports.items() if port.joined):
        pieces = [part.inputs[name][part.start : part.stop] for part in parts]
        joined[name] = np.concatenate(pieces + [pieces[-1][-1:]] * padding)
    return joined


def split(use: ModelUse, parts: Sequence[Part], name: str, output: Array) -> Iterator[tuple[Part, Array]]:
    size = batch_of(use, length_of(parts))
    if output.shape[:1] != (size,):
        raise InputError(f"output {name!r} is {list(output.shape)} for a batch of {size}; remove the model's `batch`")
    start = 0
    for part in parts:
        yield part, output[start : start + part.stop - part.start]
        start += part.stop - part.start
