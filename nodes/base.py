"""The base class of every host computation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from tightrope.schemas.signature import Signature
from tightrope.schemas.types import UNKNOWN, PhotoType, TensorType, Type
from tightrope.schemas.values import type_of

T = TypeVar("T", bound=Type)


@dataclass(frozen=True, slots=True)
class Contract:
    """What a call gives, and the most it allocates besides that while it runs."""

    output: Type
    scratch_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Lowered:
    """An op as `nodes` in ONNX's text syntax (opset 17), with an op for the host on either side if it needs one."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    nodes: str
    before: Op | None = None  # Turns the op's sole input into the graph's.
    after: Op | None = None  # Takes the graph's outputs, and gives the op's.


@dataclass(frozen=True, slots=True)
class Context:
    """What an op may look at once, before any item runs."""

    find: Callable[[str], Path]  # A file named in the pipeline: relative to it, or hf://name/file.
    models: Mapping[str, Signature]
    upstream: Signature | None  # The nearest model that this node's input comes from.
    given: tuple[Type, ...] = ()  # What is wired to this node.


class Mismatch(ValueError):
    """A port was given a type that the op cannot take."""

    def __init__(self, message: str, port: str | None = None) -> None:
        super().__init__(message)
        self.port = port


def expect(given: Type, kind: type[T], port: str | None = None) -> T:
    """`given` as a `kind`. An unknown type passes, as the vaguest of that kind."""
    if isinstance(given, kind):
        return given
    if given == UNKNOWN:
        return kind()
    hint = "; put a `decode` node before it" if isinstance(given, PhotoType) else ""
    raise Mismatch(f"needs {kind()}{hint}", port)


class Op(BaseModel):
    """A host computation. Its fields are its parameters, and the parameters of `run` are its ports.

    `contract` takes a type for each port and gives a `Contract`, or raises `Mismatch`. It is called with vague types
    when the pipeline is checked, and with exact ones to price a call. `run` takes a value for each port, must not
    change them, and may be called from several threads at once. Any exception fails that item alone.

    A port named `frame` need not be wired: it gets the `Frame` of the image that the first port's value came from.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True)

    if TYPE_CHECKING:

        def contract(self, *types: Any, **named: Any) -> Contract: ...

        def run(self, *values: Any, **named: Any) -> Any: ...

    else:

        def contract(self, *types, **named):
            return Contract(UNKNOWN)

    def bind(self, context: Context) -> Self:
        """The op with its files read and its references to models resolved. Raises ValueError for a bad parameter."""
        return self

    def warm(self) -> None:
        """Import and load what `run` needs, so that it is counted before the budget is shared out."""

    def cost(self, *values: Any, **named: Any) -> int:
        """The bytes that `run` will allocate. Override it where that depends on more than the values' types."""
        contract = self.contract(*map(type_of, values), **{port: type_of(each) for port, each in named.items()})
        return contract.output.nbytes + contract.scratch_bytes

    def lower(self, *types: Any) -> Lowered | None:
        """The same work for a device, given a type for each port, or None if it must stay on the host."""
        return None

    def fuse(self, following: Op) -> Op | None:
        """One op that does the work of this and its only reader, with the same result and less memory or time."""
        return None
