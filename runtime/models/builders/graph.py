"""Writing an ONNX graph node by node, while its weights go straight to a file beside it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from tightrope.runtime.models.builders.checkpoint import Checkpoint, Floats
from tightrope.runtime.onnx.skeleton import append_weight

_OPSET = 20  # The first with Gelu.
_FUSED_DOMAIN = "com.microsoft"
_ROWS_AT_ONCE = 64

Shape = Sequence[int | str]


class GraphBuilder:
    """A graph builder adds nodes in order. Each method that adds a tensor gives that tensor's name."""

    def __init__(self, checkpoint: Checkpoint, weights_file: BinaryIO) -> None:
        self.checkpoint = checkpoint
        self._weights_file = weights_file
        self._location = Path(weights_file.name).name
        self._proto = onnx.GraphProto(name="model")
        self.opset = _OPSET

    def input(self, name: str, shape: Shape, dtype: int = TensorProto.FLOAT) -> str:
        """Add an input. An axis that is given as a name is free."""
        self._proto.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def pixels(self, channels: int, height: int | str = "height", width: int | str = "width") -> str:
        """Add the model's one input, a batch of images. A side that is given as a name is free."""
        return self.input("pixel_values", ["batch", channels, height, width])

    def output(self, name: str, shape: Shape) -> str:
        """Make the latest node's result an output of the model."""
        self._proto.node[-1].output[0] = name
        self._proto.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output."""
        name = f"{op}_{len(self._proto.node)}"
        self._proto.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def split(self, x: str, count: int) -> list[str]:
        """Divide a tensor into equal parts along its last axis."""
        name = f"Split_{len(self._proto.node)}"
        parts = [f"{name}_{index}" for index in range(count)]
        self._proto.node.append(helper.make_node("Split", [x], parts, name, axis=-1, num_outputs=count))
        return parts

    def fused(self, op: str, *inputs: str, shape: Shape, outputs: Mapping[str, Shape] = {}, **attributes: Any) -> str:
        """Add one of onnxruntime's own operators. Its first result has `shape`, and the others are model `outputs`."""
        name = f"{op}_{len(self._proto.node)}"
        node = helper.make_node(op, inputs, [name, *outputs], name, domain=_FUSED_DOMAIN, **attributes)
        self._proto.node.append(node)
        self._proto.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        for output, output_shape in outputs.items():
            self._proto.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, output_shape))
        return name

    def constant(self, values: ArrayLike, dtype: type[np.generic] = np.int64) -> str:
        """Add a few numbers to the graph itself, where shape inference can read them."""
        name = f"constant_{len(self._proto.initializer)}"
        self._proto.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weight(self, name: str, values: Floats) -> str:
        """Add a float32 weight, writing its values to the weights file."""
        # In slices, so that a transposed view is never copied whole.
        slices = (values[start : start + _ROWS_AT_ONCE] for start in range(0, len(values), _ROWS_AT_ONCE))
        return self._weight_from(name, values.shape, slices)

    def _weight_from(self, name: str, shape: Sequence[int], slices: Iterable[Floats]) -> str:
        tensor = self._proto.initializer.add(name=name, dims=shape, data_type=TensorProto.FLOAT)
        chunks = (np.ascontiguousarray(rows, "<f4").data for rows in slices)
        append_weight(tensor, self._weights_file, self._location, chunks)
        return name

    def stored(self, name: str) -> str:
        """Add one of the checkpoint's tensors as a weight, unchanged. It is copied some rows at a time."""
        shape = self.checkpoint.shape(name)
        runs = (range(shape[0])[start : start + _ROWS_AT_ONCE] for start in range(0, shape[0], _ROWS_AT_ONCE))
        return self._weight_from(name, shape, (self.checkpoint.read(name, rows) for rows in runs))

    def reshape(self, x: str, *shape: int) -> str:
        """Add a Reshape. In `shape`, 0 keeps an axis as it is, and -1 takes what is left."""
        return self.node("Reshape", x, self.constant(shape))

    def to_model(self) -> onnx.ModelProto:
        """Give the finished model. Shape inference raises an error if the weights do not fit together."""
        opsets = [helper.make_opsetid("", self.opset)]
        ir_version = helper.find_min_ir_version_for(opsets)
        if any(node.domain for node in self._proto.node):
            opsets.append(helper.make_opsetid(_FUSED_DOMAIN, 1))
        model = helper.make_model(self._proto, opset_imports=opsets, ir_version=ir_version, producer_name="tightrope")
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
