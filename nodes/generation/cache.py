"""A decoder's keys and values, in one buffer that is allocated for the longest answer and updated in place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from tightrope.schemas.errors import InputError
from tightrope.schemas.types import RecordType, TensorType, plain_shape
from tightrope.schemas.values import Array, Typed, type_of


def with_length(kind: TensorType, length: int) -> TensorType:
    """Give the type of a cache's tensor, which is [1, heads, tokens, size], when it holds this many tokens."""
    _, heads, _, size = kind.shape or ()
    return TensorType(kind.dtype, (1, heads, length, size))


class Cache(Typed, Mapping[str, Array]):
    """The tensors of the past, by the names of the decoder's inputs. Its type is that of the full cache.

    They start empty, unless `is_full_length` says that the decoder takes whole buffers and writes into them itself.
    """

    __slots__ = ("_buffers", "_tensors", "_type", "is_full_length")

    def __init__(self, full: Mapping[str, TensorType], *, is_full_length: bool) -> None:
        self.is_full_length = is_full_length
        self._type = RecordType(full)
        self._buffers: dict[str, Array] = {}
        self._tensors: dict[str, Array] = {}
        memory, start = np.zeros(sum(kind.nbytes for kind in full.values()), np.uint8), 0
        for name, kind in full.items():
            self._buffers[name] = memory[start : start + kind.nbytes].view(np.dtype(kind.dtype))
            self._tensors[name] = self._view(name, plain_shape(kind if is_full_length else with_length(kind, 0)))
            start += kind.nbytes

    @property
    def type(self) -> RecordType:
        return self._type

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def put(self, name: str, present: Array) -> Array:
        """Write a tensor's next value over its last, and give it as it now lies in the cache."""
        if present is not self._tensors[name]:
            if present.size > self._buffers[name].size:
                raise InputError(f"the next {name} is {type_of(present)}, but {self._type.fields[name]} was expected")
            self._tensors[name] = self._view(name, present.shape)
            np.copyto(self._tensors[name], present)
        return self._tensors[name]

    def _view(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._buffers[name][: math.prod(shape)].reshape(shape)
