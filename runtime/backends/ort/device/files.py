"""Turns a piece into the files that a device's session opens."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from tightrope.runtime.backends.ort.engine import UNPACKED, cpu_session, saving_options
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.pieces import Piece
from tightrope.runtime.onnx.skeleton import is_external, offset_of
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Settings
from tightrope.schemas.types import TensorType

Lifted = list[tuple[str, str, list[int], int]]
_LIFTABLE = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8, TensorProto.INT8)


def has_halves(model: onnx.ModelProto) -> bool:
    """Say whether any of its weights is fp16."""
    return any(weight.data_type == TensorProto.FLOAT16 for weight in model.graph.initializer)


def write(piece: Piece, folder: Path, settings: Settings, *, halve: bool, lift: bool) -> Lifted:
    """Write the piece into `folder`, converted to fp16 if `halve` is set.

    With `lift`, its large weights become inputs, for us to hold as tensors. Those are what it gives.
    """
    path = folder / MODEL_FILE
    # Weights that become inputs cannot be folded later. The CPU would widen float16 while it folded them.
    if (lift or halve) and settings.optimize != "none" and not has_halves(piece.model):
        _write_folded(piece, folder, settings)
    else:
        piece.write(folder)
    if halve:
        _halve(path)
    return _lift(path) if lift else []


def _write_folded(piece: Piece, folder: Path, settings: Settings) -> None:
    scratch = folder / "source"
    scratch.mkdir()
    options = saving_options("basic", {**settings.options, **UNPACKED}, folder / MODEL_FILE, WEIGHTS_FILE)
    source = piece.write(scratch)
    try:
        cpu_session(str(source), options)
    except Exception:  # It may have operators that only the device knows.
        piece.write(folder)
    shutil.rmtree(scratch)


def _halve(path: Path) -> None:
    """Convert the model to fp16 in place. Its inputs and outputs keep their types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    try:
        model = convert_float_to_float16(onnx.load(path), keep_io_types=True)
        OnnxModel.graph_topological_sort(model.graph)
    except Exception as error:
        raise EngineError(f"it cannot be converted to fp16: {error}") from None
    path.with_suffix(".bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=WEIGHTS_FILE)


def _lift(path: Path) -> Lifted:
    model, lifted = onnx.load(path, load_external_data=False), Lifted()
    graph = model.graph
    taken = {value.name for value in (*graph.input, *graph.output)}
    for index, weight in reversed(list(enumerate(graph.initializer))):
        if is_external(weight) and weight.data_type in _LIFTABLE and weight.name not in taken:
            lifted.append((weight.name, FROM_ONNX[weight.data_type], list(weight.dims), offset_of(weight)))
            graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
            del graph.initializer[index]
    path.write_bytes(model.SerializeToString())
    return lifted[::-1]


def tensorrt_profile(
    inputs: Mapping[str, tuple[str, TensorType]], shapes: Mapping[str, Any], batch: int | None
) -> dict[str, str]:
    """Give the options that bound TensorRT's shapes, or none unless every input can be bounded.

    `inputs` gives, by the session's name for each, the model's name and its type.
    """
    from tightrope.schemas.spec import sizes_of  # It brings pydantic, which the child otherwise does without.

    profile: dict[str, list[str]] = {"min": [], "opt": [], "max": []}
    for own, (name, kind) in inputs.items():
        if kind.is_concrete:
            continue
        if name in shapes:
            axes = [sizes_of(axis) for axis in shapes[name]]
        elif batch and kind.shape and None not in kind.shape[1:]:
            axes = [sizes_of(size or 1) for size in kind.shape]
        else:
            return {}
        if batch and kind.shape and kind.shape[0] is None:
            axes[0] = range(1, batch + 1)
        # Plans are made for the largest shape, so that is the one to be fastest at.
        for which, end in (("min", 0), ("opt", -1), ("max", -1)):
            profile[which].append(f"{own}:{'x'.join(str(sizes[end]) for sizes in axes)}")
    return {f"trt_profile_{which}_shapes": ",".join(listed) for which, listed in profile.items() if listed}
