"""The base class of every host computation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import ConfigDict

from tightrope.schemas.documented import DocumentedModel
from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import UNKNOWN, PhotoType, TensorType, Type
from tightrope.schemas.values import type_of

T = TypeVar("T", bound=Type)

# Given the bytes that reading a file will take and the file's name, it raises BudgetError if the budget has no room.
RequireRoom = Callable[[int, str], None]


def any_room(nbytes: int, name: str) -> None:
    """Allow any amount. This is the `RequireRoom` for when there is no budget."""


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
    require_room: RequireRoom = any_room  # To call before reading a file that may be large.


class Mismatch(ValueError):
    """A port was given a type that the op cannot take.

    It reads "MESSAGE, INSTEAD; ADVICE". It is kept in parts, so that checking can add where the value came from.
    """

    def __init__(self, message: str, port: str | None = None, *, instead: str = "", advice: str = "") -> None:
        self.need = message
        self.port = port
        self.instead = instead  # What came instead, such as "not float32 [1, 3]".
        self.advice = advice
        super().__init__(self.sentence())

    def sentence(self, origin: str = "") -> str:
        """Give the whole sentence. `origin` is a clause that says which node gave what."""
        text = self.need
        if self.instead:
            text += f", {self.instead}"
        if origin:
            text += f" ({origin})" if self.instead else f", but {origin}"
        return f"{text}; {self.advice}" if self.advice else text


class FrameWanted(Mismatch):
    """A `contract` asks to be called again with a `frame`, though its `run` has no port of that name."""


class UnknownModel(ValueError):
    """A parameter names a model that `Context.models` does not have."""

    def __init__(self, name: str, known: Iterable[str]) -> None:
        super().__init__(f"there is no model {name!r}{did_you_mean(name, known)}")
        self.name = name


def expect(given: Type, kind: type[T], port: str | None = None) -> T:
    """Return `given` if it is of this kind, or raise Mismatch. An unknown type passes, as the vaguest of the kind."""
    if isinstance(given, kind):
        return given
    if given == UNKNOWN:
        return kind()
    advice = "put a `decode` node before it" if isinstance(given, PhotoType) else ""
    raise Mismatch(f"needs {kind()}", port, advice=advice)


class Op(DocumentedModel):
    """A host computation. Its fields are its parameters, and the parameters of `run` are its ports.

    `contract` takes a type for each port and gives a `Contract`, or raises `Mismatch`. It is called with vague types
    when the pipeline is checked, and with exact ones to estimate a call's memory. `run` takes a value for each port,
    must not change them, and may be called from several threads at once. Any exception fails that item alone.

    A port named `frame` need not be wired: it gets the `Frame` of the image that the first port's value came from.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    if TYPE_CHECKING:

        def contract(self, *types: Any, **named: Any) -> Contract: ...

        def run(self, *values: Any, **named: Any) -> Any: ...

    else:

        def contract(self, *types, **named):
            return Contract(UNKNOWN)

    def bind(self, context: Context) -> Self:
        """Give the op with its files read and its models resolved. Raises ValueError for a bad parameter."""
        return self

    def warm(self) -> None:
        """Import and load what `run` needs, so that it is counted before the budget is shared out."""

    def cost(self, *values: Any, **named: Any) -> int:
        """Give the bytes that `run` will allocate. Override it where that depends on more than the values' types."""
        named_types = {port: type_of(value) for port, value in named.items()}
        contract = self.contract(*map(type_of, values), **named_types)
        return contract.output.nbytes + contract.scratch_bytes

    def lower(self, *types: Any) -> Lowered | None:
        """Give the same work for a device, given a type for each port, or None if it must stay on the host."""
        return None

    def fuse(self, following: Op) -> Op | None:
        """Give one op that does the work of this and its only reader, with the same result and less memory or time."""
        return None
