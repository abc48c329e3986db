"""Tensors in .npy and ONNX .pb files.

The size is known before anything is allocated, and reading takes little more than the array itself.
"""

from __future__ import annotations

import math
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from tightrope.schemas.dtypes import DTYPES, FROM_ONNX, ONNX_STRING, STRING
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Array
from tightrope.schemas.wire import LONGEST_VARINT, WireError, fields_in

_PIECE_BYTES = 16 * KiB
_MOST_AXES = 64
_MOST_FIELDS = 4096

# TensorProto's field numbers.
_DIMS, _DATA_TYPE, _RAW_DATA, _EXTERNAL_DATA = 1, 2, 9, 13
_FLOAT_DATA, _INT32_DATA, _STRING_DATA = 4, 5, 6
_TYPED_DATA = {"float32": _FLOAT_DATA, "int64": 7, "float64": 10, "uint32": 11, "uint64": 11}
_NOT_A_TENSOR = "it is cut off, or is not an ONNX TensorProto"


@dataclass(frozen=True, slots=True)
class _Layout:
    dtype: np.dtype[Any]  # With the file's byte order.
    shape: tuple[int, ...]
    spans: list[range]  # The bytes that hold the elements.
    varints: bool = False
    fortran_order: bool = False

    @property
    def type(self) -> TensorType:
        return TensorType(STRING if self.dtype.kind in "OSU" else self.dtype.name, self.shape)


def tensor_file_type(path: str | os.PathLike[str]) -> TensorType:
    """Read a tensor file's type from its header alone."""
    with _opened(Path(path)) as (_, layout):
        return layout.type


def tensor_file_bytes(path: str | os.PathLike[str]) -> int:
    """Give the most memory that reading the tensor takes, judged from the header."""
    with _opened(Path(path)) as (_, layout):
        # Text is held as it was stored and again as objects, at up to four bytes a character.
        return layout.type.nbytes + (5 * sum(map(len, layout.spans)) if layout.type.dtype == STRING else 0)


def read_tensor(path: str | os.PathLike[str]) -> Array:
    """Read a tensor file into a new C-contiguous array in native byte order."""
    with _opened(Path(path)) as (file, layout):
        if layout.type.dtype == STRING:
            return _read_strings(file, layout)
        tensor = np.empty(layout.shape, layout.dtype.name)
        # float16 is stored in varints as its bits.
        elements = tensor.view(np.uint16) if layout.varints and tensor.dtype == np.float16 else tensor
        target = elements.T.flat if layout.fortran_order else elements.reshape(-1)
        pieces = _pieces(file, layout.spans)
        filled = 0
        runs = _varints(pieces) if layout.varints else (np.frombuffer(piece, layout.dtype) for piece in pieces)
        for values in runs:
            start, filled = filled, filled + len(values)
            if filled <= tensor.size:
                target[start:filled] = values
        if filled != tensor.size:
            raise ValueError(f"it holds {filled} values, where the shape {list(layout.shape)} needs {tensor.size}")
        return tensor


def _read_strings(file: BinaryIO, layout: _Layout) -> Array:
    stored = [b"".join(_pieces(file, [span])) for span in layout.spans]
    # A .pb file has a field for each element, and a .npy file one run of elements that are equally wide.
    elements = stored if layout.dtype.hasobject else np.frombuffer(stored[0], layout.dtype).tolist()
    strings = np.array([text.decode() if isinstance(text, bytes) else text for text in elements], object)
    return strings.reshape(layout.shape, order="F" if layout.fortran_order else "C").copy()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, _Layout]]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a file")
        with path.open("rb") as file:
            yield file, _layout(file, status.st_size, path.suffix.lower())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot read {path} as a tensor: {error}") from error


def _layout(file: BinaryIO, size: int, suffix: str) -> _Layout:
    magic = file.read(len(npy.MAGIC_PREFIX))
    file.seek(0)
    if not magic:
        raise ValueError("it is empty")
    if magic == npy.MAGIC_PREFIX:
        layout = _npy_layout(file, size)
    elif magic.startswith(b"PK\3\4"):
        raise ValueError("it is an archive, such as .npz; save one array with numpy.save")
    elif suffix == ".pb":
        layout = _proto_layout(file, size)
    else:
        raise ValueError("it is neither a .npy file (from numpy.save) nor an ONNX TensorProto named .pb")
    if len(layout.shape) > _MOST_AXES or any(dim < 0 for dim in layout.shape):
        raise ValueError("its shape is not valid")
    if layout.dtype.hasobject:
        return layout
    needed = math.prod(layout.shape) * (1 if layout.varints else layout.dtype.itemsize)
    if (stored := sum(map(len, layout.spans))) < needed:
        raise ValueError(f"it is cut off: the shape {list(layout.shape)} needs {needed} bytes, and it has {stored}")
    return layout


def npy_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Give the shape, whether the order is Fortran's, and the type. `numpy.load` would allocate what these claim."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        return read_header(file)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
        raise ValueError("its header is cut off or damaged") from error


def _npy_layout(file: BinaryIO, size: int) -> _Layout:
    shape, fortran_order, dtype = npy_header(file)
    if dtype.name not in DTYPES and dtype.kind not in "SU":
        raise ValueError(f"it holds {dtype}; save it as one of {', '.join(DTYPES)}, or as str")
    start = file.tell()
    end = min(size, start + math.prod(shape) * dtype.itemsize)
    return _Layout(dtype, shape, [range(start, end)], fortran_order=fortran_order)


def _proto_layout(file: BinaryIO, size: int) -> _Layout:
    fields = _proto_fields(file, size)
    if sum(map(len, fields[_DIMS] + fields[_DATA_TYPE])) > _MOST_AXES * LONGEST_VARINT:
        raise ValueError(_NOT_A_TENSOR)
    shape, codes = (
        [number for values in _varints(_pieces(file, fields[field])) for number in values.tolist()]
        for field in (_DIMS, _DATA_TYPE)
    )
    if len(codes) != 1:
        raise ValueError(_NOT_A_TENSOR)
    if codes[0] == ONNX_STRING:
        if len(fields[_STRING_DATA]) != math.prod(shape):
            raise ValueError(f"it holds {len(fields[_STRING_DATA])} strings, which do not fill the shape {shape}")
        return _Layout(np.dtype(object), tuple(shape), fields[_STRING_DATA])
    if codes[0] not in FROM_ONNX:
        raise ValueError(f"it holds ONNX element type {codes[0]}; save it as one of {', '.join(DTYPES)}")
    if fields[_EXTERNAL_DATA]:
        raise ValueError("its values are in another file; save them in the tensor itself")
    name = FROM_ONNX[codes[0]]
    dtype = np.dtype(name).newbyteorder("<")
    if fields[_RAW_DATA]:
        return _Layout(dtype, tuple(shape), fields[_RAW_DATA][-1:])
    spans = fields[_TYPED_DATA.get(name, _INT32_DATA)]
    return _Layout(dtype, tuple(shape), spans, varints=name not in ("float32", "float64"))


def _proto_fields(file: BinaryIO, size: int) -> defaultdict[int, list[range]]:
    """Where each field's bytes lie. Joined, a repeated field's spans are its packed form, however it was written."""
    fields = defaultdict(list)
    try:
        for count, field in enumerate(fields_in(file, range(size))):
            if count == _MOST_FIELDS:
                raise ValueError(f"it has over {_MOST_FIELDS} fields; save it as .npy, or with onnx.numpy_helper")
            fields[field.number].append(field.body)
    except WireError:
        raise ValueError(_NOT_A_TENSOR) from None
    return fields


def _pieces(file: BinaryIO, spans: list[range]) -> Iterator[bytes]:
    for span in spans:
        file.seek(span.start)
        for start in span[::_PIECE_BYTES]:
            yield file.read(min(_PIECE_BYTES, span.stop - start))


def _varints(pieces: Iterator[bytes]) -> Iterator[Array]:
    """Seven bits to a byte, lowest first; a byte below 0x80 ends a number."""
    rest = b""
    for piece in pieces:
        data = np.frombuffer(rest + piece, np.uint8)
        bounds = np.concatenate(([0], np.flatnonzero(data < 0x80) + 1))
        starts, end = bounds[:-1], bounds[-1]
        rest = data[end:].tobytes()
        if len(rest) >= LONGEST_VARINT:
            break
        shifts = 7 * (np.arange(end) - np.repeat(starts, np.diff(bounds)))
        yield np.bitwise_or.reduceat((data[:end] & 0x7F).astype(np.int64) << shifts, starts)
    if rest:
        raise ValueError(_NOT_A_TENSOR)
