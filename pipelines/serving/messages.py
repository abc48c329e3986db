"""An inference request, as both transports state it."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from tightrope.schemas.validation import problems_from
from tightrope.serving.refusal import Refusal

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES"
]
MOST_TENSORS = 256
_Text = Annotated[str, Field(max_length=256)]
_Count = Annotated[int, Field(ge=0, lt=1 << 64)]


class Message(BaseModel):
    """A part of a request. Its validator is built on first use."""

    model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True)


class Scheduling(Message):
    """The parameters that say when a request runs, and with which state."""

    priority: _Count = 0
    """1 goes first, then 2, and so on to 9; 0 is the default, which goes last."""
    timeout: _Count = 0
    """In microseconds, after which the work is cancelled; 0 for none."""
    sequence_id: _Count | _Text = 0
    """Names a stream with a state of its own."""
    sequence_start: bool = False
    sequence_end: bool = False


class RequestParameters(Scheduling):
    """The parameters of a whole request."""

    binary_data_output: bool = False
    encode: bool = False
    """Send pictures, masks and sounds as PNG and WAV files."""


class UploadQuery(Scheduling):
    """The parameters of /run/NAME."""

    outputs: str = ""
    """The outputs that are wanted, with commas between them. Only the nodes that they need are run."""
    encode: bool = False
    """Send pictures, masks and sounds as PNG and WAV files, in base64."""


class InputParameters(Message):
    """The parameters of one input."""

    binary_data_size: _Count | None = None
    shared_memory_region: Any = Field(None, description="Not supported.")


class OutputParameters(Message):
    """The parameters of one requested output."""

    binary_data: bool | None = None
    encode: bool | None = None
    classification: Any = Field(None, description="Not supported.")
    shared_memory_region: Any = Field(None, description="Not supported.")


class RequestInput(Message):
    """One input tensor."""

    name: _Text
    datatype: Datatype
    shape: Annotated[list[Annotated[StrictInt, Field(ge=0, lt=1 << 63)]], Field(max_length=32, fail_fast=True)]
    parameters: InputParameters | None = None
    data: Any = None
    """The elements in row-major order, flat or nested. An image is its file, in base64."""


class RequestOutput(Message):
    """One output that the client asks for."""

    name: _Text
    parameters: OutputParameters | None = None


class InferenceRequest(Message):
    """One item for a pipeline. With no `outputs`, the answer has all of them."""

    id: _Text | None = None
    parameters: RequestParameters | None = None
    inputs: Annotated[list[RequestInput], Field(max_length=MOST_TENSORS, fail_fast=True)]
    outputs: Annotated[list[RequestOutput], Field(max_length=MOST_TENSORS, fail_fast=True)] | None = None


_M = TypeVar("_M", bound=Message)


def validated(kind: type[_M], given: object) -> _M:
    """Validate part of a request, or raise Refusal with its first few faults."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise Refusal(f"the request is wrong: {'; '.join(map(str, problems_from(error, kind)[:5]))}") from None
