"""The types that the ops on sound take."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from tightrope.nodes.base import Mismatch, expect
from tightrope.nodes.sound.recording import LEAST_RATE, MOST_RATE
from tightrope.nodes.tensors import expect_tensor
from tightrope.schemas.audio import AudioType, RecordingType
from tightrope.schemas.types import Dim, TensorType, Type
from tightrope.schemas.units import MiB

Rate = Annotated[int, Field(ge=LEAST_RATE, le=MOST_RATE)]


def expect_recording(given: Type) -> RecordingType:
    """Return the type of an audio input, or raise Mismatch. Sound that a pipeline has made can be read like one."""
    return RecordingType(None, 3 * MiB) if isinstance(given, AudioType) else expect(given, RecordingType)


def sample_count(given: Type) -> Dim:
    """Return the length of a tensor of mono samples, or raise Mismatch."""
    if isinstance(given, RecordingType | AudioType):
        raise Mismatch("needs a tensor of samples", advice="put a `decode_audio` node before it")
    tensor: TensorType = expect_tensor(given)
    long_axes = [size for size in tensor.shape or () if size not in (1, None)]
    if len(long_axes) > 1 or not (tensor.dtype or "float").startswith("float"):
        raise Mismatch("needs mono samples, as floats with one long axis", instead=f"not {tensor}")
    return long_axes[0] if long_axes else 1 if tensor.is_concrete else None
