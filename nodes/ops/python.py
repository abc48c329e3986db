from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from tightrope.nodes.base import Context, Contract, Mismatch, Op
from tightrope.nodes.registry import import_object
from tightrope.schemas.dtypes import DType
from tightrope.schemas.errors import InputError
from tightrope.schemas.spec import FreeAxis
from tightrope.schemas.types import UNKNOWN, ImageArrayType, ListType, NumberType, PhotoType, TensorType, TextType, Type
from tightrope.schemas.units import parse_size
from tightrope.schemas.values import Image, Record, type_of

# An image stays unknown here: the planner wraps the array, with its geometry, for the nodes that read it.
_KINDS = {"tensor": TensorType(), "text": TextType(), "number": NumberType(), "list": ListType()}


class Returns(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["tensor", "image", "text", "number", "list", "record"] = "tensor"
    shape: tuple[FreeAxis, ...] | None = None
    dtype: DType | None = None


class Python(Op):
    """Call a function, one item at a time. One `in` is passed positionally, and a mapping by name.

    Images and tensors arrive as read-only arrays. A dict that it returns becomes a record.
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

    _function: Any = PrivateAttr(None)
    _lock: Any = PrivateAttr(default_factory=threading.Lock)

    def bind(self, context: Context) -> Self:
        bound = self.model_copy()
        bound._function = import_object(self.call, context.find) if isinstance(self.call, str) else self.call
        if not callable(bound._function):
            raise ValueError(f"{self.call} is not a function")
        return bound

    def _promised(self) -> Type:
        if self.returns and self.returns.type == "tensor":
            return TensorType(self.returns.dtype, self.returns.shape)
        return _KINDS.get(self.returns.type, UNKNOWN) if self.returns else UNKNOWN

    def contract(self, *types: Type, **named: Type) -> Contract:
        try:
            inspect.signature(self._function).bind(*types, **named, **self.arguments)
        except ValueError:
            pass  # Some built-in functions have no signature.
        except TypeError as error:
            raise Mismatch(f"cannot call {self.call} with this `in` and `with`: {error}") from None
        is_image = self.returns is not None and self.returns.type == "image"
        return Contract(ImageArrayType() if is_image else self._promised(), self.memory + self._promised().nbytes)

    def cost(self, *values: Any, **named: Any) -> int:
        return self.memory + 2 * self._promised().nbytes

    def run(self, *values: Any, **named: Any) -> Any:
        with self._lock:  # Plain functions are seldom written for threads.
            given = self._function(*map(_lend, values), **{k: _lend(v) for k, v in named.items()}, **self.arguments)
            result = _keep(given)
        promised, actual = self._promised(), type_of(result)
        if result is not None and promised != UNKNOWN:
            same_kind = type(actual) is type(promised)
            if not same_kind or (isinstance(actual, TensorType) and not actual.agrees_with(promised)):  # type: ignore[arg-type]
                raise InputError(f"{self.call} gave {actual}, but `returns` says {promised}")
        return result


def _lend(value: Any) -> Any:
    """Other nodes read the same value, so the function gets one that it cannot change."""
    if isinstance(value, np.ndarray | Image):
        view = np.asarray(value).view()
        view.flags.writeable = False
        return view
    if isinstance(value, Mapping):
        return Record({name: _lend(each) for name, each in value.items()})
    if isinstance(value, list):
        return [_lend(each) for each in value]
    return _lend(value.source) if isinstance(type_of(value), PhotoType) else value


def _keep(value: Any) -> Any:
    """Arrays are copied: a function may reuse its buffer, and a view would keep more alive than is counted."""
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.array(value, order="C")
    if isinstance(value, Mapping):
        return Record({str(name): _keep(each) for name, each in value.items()})
    if isinstance(value, list | tuple) or inspect.isgenerator(value):
        return [_keep(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"it gave a {type(value).__name__}; give arrays, numbers, text, and lists or dicts of those")
