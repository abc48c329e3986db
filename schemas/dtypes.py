"""The one table of element types."""

from __future__ import annotations

from typing import Literal, NamedTuple

DType = Literal[
    "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"
]


class Element(NamedTuple):
    """The size of one element of a type, and ONNX's number for that type."""

    nbytes: int
    onnx: int  # TensorProto.DataType


# The types of numbers, by numpy's name for each.
DTYPES: dict[str, Element] = {
    "bool": Element(1, 9),
    "int8": Element(1, 3),
    "uint8": Element(1, 2),
    "int16": Element(2, 5),
    "uint16": Element(2, 4),
    "int32": Element(4, 6),
    "uint32": Element(4, 12),
    "int64": Element(8, 7),
    "uint64": Element(8, 13),
    "float16": Element(2, 10),
    "float32": Element(4, 1),
    "float64": Element(8, 11),
}
FROM_ONNX = {element.onnx: name for name, element in DTYPES.items()}

# A string tensor is an array of Python `str` objects. Its elements have no fixed size, and it stays on the host.
STRING = "string"
ONNX_STRING = 8
TensorDType = DType | Literal["string"]
