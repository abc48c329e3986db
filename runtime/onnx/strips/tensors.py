"""What is known of a graph's tensors at a few sizes of its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import numpy_helper

from tightrope.runtime.onnx.flow import Flow
from tightrope.runtime.onnx.skeleton import is_external
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Array

Sample = Mapping[str, TensorType | Array]
"""The type of each tensor for one size of the inputs, or its values if it is small and they follow from shapes."""


class UnknownTensor(Exception):
    """A tensor's shape or values are decided by the data, so nothing can be said of the node that reads it."""


class Tensors:
    """Sizes are those of the first sample. In each of the others, one free axis of the inputs is longer."""

    def __init__(self, flow: Flow, samples: Sequence[Sample]) -> None:
        self._flow = flow
        self._samples = samples

    def shapes(self, name: str) -> list[tuple[int, ...]]:
        """Give the tensor's shape in each sample."""
        if name in self._flow.weights:
            return [tuple(self._flow.weights[name].dims)] * len(self._samples)
        shapes = []
        for sample in self._samples:
            shape = sample[name].shape if name in sample else None
            if shape is None or None in shape:
                raise UnknownTensor(name)
            shapes.append(tuple(size or 0 for size in shape))
        return shapes

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shapes(name)[0]

    def nbytes(self, name: str) -> int:
        """Give the size of a tensor that is made while the model runs. It is 0 for a constant, or if it is unknown."""
        tensor = self._samples[0].get(name)
        if tensor is None or self.is_constant(name):
            return 0
        return tensor.nbytes if isinstance(tensor, np.ndarray) or tensor.is_concrete else 0

    def is_text(self, name: str) -> bool:
        tensor = self._samples[0].get(name)
        return isinstance(tensor, TensorType) and tensor.dtype == "string"

    def is_constant(self, name: str) -> bool:
        return not self._flow.dependencies([name]).tensors

    def values(self, name: str) -> list[Any]:
        """Give the numbers in a small constant."""
        weight, folded = self._flow.weights.get(name), self._samples[0].get(name)
        if weight is not None and not is_external(weight):
            return list(numpy_helper.to_array(weight).ravel().tolist())
        if isinstance(folded, np.ndarray) and self.is_constant(name):
            return list(folded.ravel().tolist())
        raise UnknownTensor(name)

    def is_fixed(self, name: str, axis: int) -> bool:
        """Say whether an axis has one length in all samples."""
        return len({shape[axis] for shape in self.shapes(name)}) == 1

    def ratio(self, made: str, made_axis: int, given: str, given_axis: int) -> Fraction | None:
        """Give how many times longer one axis is than another, if that is the same in all samples."""
        pairs = zip(self.shapes(made), self.shapes(given), strict=True)
        ratios = {Fraction(after[made_axis], max(1, before[given_axis])) for after, before in pairs}
        return ratios.pop() if len(ratios) == 1 else None
