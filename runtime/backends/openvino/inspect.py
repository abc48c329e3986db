"""The signature of a model in OpenVINO's own format."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tightrope.runtime.backends.base import Inspection
from tightrope.runtime.backends.openvino.engine import cause_of, core
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import TensorType

_NOT_IN_NUMPY = ("bf16", "u1", "u2", "u3", "u4", "u6", "i4", "nf4", "f4e2m1", "f8e4m3", "f8e5m2", "f8e8m0", "string")


def is_ir(file: ModelFile) -> bool:
    """Say whether the model is in OpenVINO's own format."""
    return file.path is not None and file.path.suffix.lower() == ".xml"


def names_of(ports: Any, prefix: str) -> tuple[str, ...]:
    """Name the inputs or outputs. One that has no name is called by the prefix and its position."""
    return tuple(port.get_any_name() if port.get_names() else f"{prefix}{index}" for index, port in enumerate(ports))


def _type_of(port: Any) -> TensorType:
    element, shape = port.get_element_type(), port.get_partial_shape()
    name = element.get_type_name()
    dtype = None
    if not element.is_dynamic():
        dtype = name if name in _NOT_IN_NUMPY else element.to_dtype().name
    if shape.rank.is_dynamic:
        return TensorType(dtype)
    return TensorType(dtype, tuple(axis.get_length() if axis.is_static else None for axis in shape))


def _weights_end(path: Path) -> int:
    end = 0
    for _, element in ElementTree.iterparse(path):
        if element.tag == "data" and {"offset", "size"} <= element.attrib.keys():
            end = max(end, int(element.attrib["offset"]) + int(element.attrib["size"]))
    return end


def inspect_ir(file: ModelFile) -> Inspection:
    """Read a model's signature, and check that its weights file is whole."""
    assert file.path
    weights = file.path.with_suffix(".bin")
    try:
        size = _weights_end(file.path)
        if size and not weights.is_file():
            raise PipelineError(f"{file.label} keeps its weights in {weights}, which is missing")
        if size and (found := weights.stat().st_size) < size:
            raise PipelineError(f"the weights file {weights} is cut off: it has {found:,} bytes of {size:,}")
        model = core().read_model(file.path)
    except (ElementTree.ParseError, RuntimeError, ValueError) as error:
        raise PipelineError(f"{file.label} is not an OpenVINO model ({cause_of(error)}); export it again") from None
    inputs = dict(zip(names_of(model.inputs, "input"), map(_type_of, model.inputs), strict=True))
    outputs = dict(zip(names_of(model.outputs, "output"), map(_type_of, model.outputs), strict=True))
    return Inspection(Signature(inputs, outputs, size), {str(weights): size} if size else {})
