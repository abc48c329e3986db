"""The plain route's bodies: one file as it is, or a form with a part for each input. No part touches the disk."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tightrope.nodes.input_kind import InputKind, WireForm
from tightrope.nodes.tensor_files import npy_header
from tightrope.schemas.values import Array
from tightrope.serving.limits import CHUNK_BYTES
from tightrope.serving.messages import MOST_TENSORS
from tightrope.serving.refusal import Refusal
from tightrope.serving.request_memory import Lease
from tightrope.serving.served import Served
from tightrope.serving.tensors import array_of, text_of

_NAME_LENGTH = 256


@dataclass(slots=True)
class _FormPart:
    name: str = ""
    filename: str | None = None
    headers: bytearray = field(default_factory=bytearray)
    content: io.BytesIO = field(default_factory=io.BytesIO)  # Its `getvalue` copies nothing.


def read_upload(
    served: Served, body: bytearray, content_type: str, lease: Lease
) -> tuple[str | dict[str, str], dict[str, Any]]:
    """Parse a body, and give what names the item in the answer, and the item."""
    kind, options = parse_options_header(content_type)
    if kind.lower() == b"multipart/form-data":
        parts = _parts(body, options.get(b"boundary", b""))
    elif len(served.inputs) == 1:
        parts = [_FormPart(filename="-", content=io.BytesIO(body))]
    else:
        raise Refusal(f"{served.name} has several inputs, so send a form with the parts {', '.join(served.inputs)}")
    if len(parts) == len(served.inputs) == 1:
        parts[0].name = next(iter(served.inputs))
    served.check_inputs([part.name for part in parts])
    item = {part.name: _value(part, served.inputs[part.name], lease) for part in parts}
    labels = {part.name: part.filename or _label(item[part.name]) for part in parts}
    return labels if len(labels) > 1 else labels[parts[0].name], item


def read_form(body: bytearray, content_type: str) -> dict[str, bytes]:
    """Give the content of each part of a form, by its name."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data":
        raise Refusal("the body must be a form, of the type multipart/form-data")
    return {part.name: part.content.getvalue() for part in _parts(body, options.get(b"boundary", b""))}


def _label(value: object) -> str:
    return value[:_NAME_LENGTH] if isinstance(value, str) else "-"


def _value(part: _FormPart, kind: InputKind, lease: Lease) -> bytes | str | Array:
    where, data = f"the input {part.name!r}", part.content.getvalue()
    if kind.wire_form is WireForm.FILE:
        return data
    if kind.wire_form is WireForm.TENSOR:
        lease.add(len(data))
        return _npy(data, where)
    text = text_of(data, where, lease)
    # A file is read as the command line reads it.
    return text if part.filename is None else text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def _npy(data: bytes, where: str) -> Array:
    file = io.BytesIO(data)
    try:
        shape, is_fortran, dtype = npy_header(file)
    except ValueError:
        raise Refusal(f"{where} must be a .npy file") from None
    if dtype.kind not in "biufSU" or min(shape, default=0) < 0:
        raise Refusal(f"{where} must be an array of numbers or of str, not {dtype.name} {list(shape)}")
    array = array_of(memoryview(data)[file.tell() :], dtype, shape[::-1] if is_fortran else shape, where)
    return array.T if is_fortran else array


def _parts(body: bytearray, boundary: bytes) -> list[_FormPart]:
    """Split a multipart form."""
    parts: list[_FormPart] = []
    ended = []

    def begin() -> None:
        if len(parts) >= MOST_TENSORS:
            raise Refusal(f"a form may have at most {MOST_TENSORS} parts")
        parts.append(_FormPart())

    def add_to_header(data: bytes, start: int, end: int) -> None:
        parts[-1].headers += data[start:end]

    def end_header() -> None:
        part = parts[-1]
        if part.headers.lower().startswith(b"content-disposition"):
            _, options = parse_options_header(bytes(part.headers[len("content-disposition") :]))
            names = {key: value[:_NAME_LENGTH].decode(errors="replace") for key, value in options.items()}
            part.name, part.filename = names.get(b"name", ""), names.get(b"filename")
        part.headers.clear()

    def add_to_content(data: bytes, start: int, end: int) -> None:
        parts[-1].content.write(data[start:end])

    if not boundary:
        raise Refusal("the form's Content-Type names no boundary; let the client set that header")
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin,
                "on_header_field": add_to_header,
                "on_header_value": add_to_header,
                "on_header_end": end_header,
                "on_part_data": add_to_content,
                "on_end": lambda: ended.append(True),
            },
        )
        for start in range(0, len(body), CHUNK_BYTES):
            parser.write(bytes(body[start : start + CHUNK_BYTES]))
    except FormParserError as error:
        raise Refusal(f"the form is damaged: {error}") from None
    if not ended:
        raise Refusal("the form is cut off before its last boundary")
    return parts
