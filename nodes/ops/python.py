"""The `python` op."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tightrope.nodes.base import Context, Contract, FrameWanted, Mismatch, Op
from tightrope.nodes.registry import import_object
from tightrope.schemas.dtypes import DType
from tightrope.schemas.errors import InputError
from tightrope.schemas.spec import FreeAxis
from tightrope.schemas.types import UNKNOWN, ImageArrayType, ListType, NumberType, PhotoType, TensorType, TextType, Type
from tightrope.schemas.units import parse_size
from tightrope.schemas.values import Image, Mask, Record, type_of

# An image is left out here: checking wraps the array, with its geometry, for the nodes that read it.
_KINDS = {"tensor": TensorType(), "text": TextType(), "number": NumberType(), "list": ListType()}


class Returns(BaseModel):
    """What a function promises to return."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["tensor", "image", "text", "number", "list", "record"] = "tensor"
    shape: tuple[FreeAxis, ...] | None = None
    dtype: DType | None = None


class _OneAtATime:
    """A user's function behind a lock, since plain functions are seldom written for threads."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._name

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        with self._lock:  # The result is copied before the next call can reuse its buffer.
            return _keep(self._function(*values, **named))

    def complaint(self, values: Sequence[Any], named: Mapping[str, Any], more: Mapping[str, Any]) -> str | None:
        """Why the function cannot be called with these arguments, if it cannot."""
        try:
            inspect.signature(self._function).bind(*values, **named, **more)
        except ValueError:
            pass  # Some built-in functions have no signature.
        except TypeError as error:
            return str(error)
        return None


class Python(Op):
    """Call a function, one item at a time. One `in` is passed positionally, and a mapping by name.

    Images and tensors arrive as read-only arrays. A dict that it returns becomes a record.

    Boxes and points are in the original photo's pixels, even where the image has been reduced. A required parameter
    named `frame` that is given nothing else gets the image's transform: `frame.find(points)` takes [x, y] points from
    the original to that image, and `frame.locate(points)` takes them back.
    """

    call: str | Callable[..., Any]
    """file.py:function or module:function; from Python also the function itself."""
    arguments: dict[str, Any] = Field(default={}, alias="with")
    """More keyword arguments."""
    memory: Annotated[int, BeforeValidator(lambda size: size and parse_size(size))] = 0
    """The most that one call allocates, its result included. The budget holds only if this is true."""
    returns: Annotated[
        Returns | None, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)
    ] = None
    """tensor, image, text, number, list or record; or {shape, dtype}. It lets `check` and the plan see further."""

    def bind(self, context: Context) -> Self:
        if isinstance(self.call, _OneAtATime):
            return self
        function = import_object(self.call, context.find) if isinstance(self.call, str) else self.call
        if not callable(function):
            raise ValueError(f"{self.call} is not a function")
        return self.model_copy(update={"call": _OneAtATime(function, str(self.call))})

    def _bound_call(self) -> _OneAtATime:
        assert isinstance(self.call, _OneAtATime), "the op is not bound"
        return self.call

    def _promised(self) -> Type:
        if self.returns and self.returns.type == "tensor":
            return TensorType(self.returns.dtype, self.returns.shape)
        return _KINDS.get(self.returns.type, UNKNOWN) if self.returns else UNKNOWN

    def contract(self, *types: Type, **named: Type) -> Contract:
        complaint = self._bound_call().complaint(types, named, self.arguments)
        if complaint:
            if "frame" not in named and not self._bound_call().complaint(
                types, {**named, "frame": None}, self.arguments
            ):
                raise FrameWanted("needs an image's geometry")
            raise Mismatch(f"cannot call {self.call} with this `in` and `with`: {complaint}")
        is_image = self.returns is not None and self.returns.type == "image"
        return Contract(ImageArrayType() if is_image else self._promised(), self.memory + self._promised().nbytes)

    def cost(self, *values: Any, **named: Any) -> int:
        return self.memory + 2 * self._promised().nbytes

    def run(self, *values: Any, **named: Any) -> Any:
        lent = {port: _lend(value) for port, value in named.items()}
        result = self._bound_call()(*map(_lend, values), **lent, **self.arguments)
        promised, actual = self._promised(), type_of(result)
        if result is not None and not _keeps_promise(actual, promised):
            raise InputError(f"{self.call} gave {actual}, but `returns` says {promised}")
        return result


def _keeps_promise(actual: Type, promised: Type) -> bool:
    if isinstance(actual, TensorType) and isinstance(promised, TensorType):
        return actual.agrees_with(promised)
    return promised == UNKNOWN or type(actual) is type(promised)


def _lend(value: Any) -> Any:
    """Other nodes read the same value, so the function gets one that it cannot change."""
    if isinstance(value, np.ndarray | Image):
        view = np.asarray(value).view()
        view.flags.writeable = False
        return view
    if isinstance(value, Mask):
        return Mask(_lend(value.region), value.height, value.width, value.top, value.left)
    if isinstance(value, Mapping):
        return Record({name: _lend(field) for name, field in value.items()})
    if isinstance(value, list):
        return [_lend(element) for element in value]
    return _lend(value.source) if isinstance(type_of(value), PhotoType) else value


def _keep(value: Any) -> Any:
    """Arrays are copied: a function may reuse its buffer, and a view would keep more alive than is counted."""
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.array(value, order="C")
    if isinstance(value, Mapping):
        return Record({str(name): _keep(field) for name, field in value.items()})
    if isinstance(value, list | tuple) or inspect.isgenerator(value):
        return [_keep(element) for element in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"it gave a {type(value).__name__}; give arrays, numbers, text, and lists or dicts of those")
