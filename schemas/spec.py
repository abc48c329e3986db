"""A pipeline as its author wrote it. Validators normalise short forms and do no I/O."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from __future__ import annotations

import os
import re
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from tightrope.schemas.documented import DocumentedModel
from tightrope.schemas.dtypes import DType
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import parse_size

Precision = Literal["original", "fp32", "fp16", "bf16", "int8", "prefer_fp32", "prefer_fp16", "fastest"]


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[^\W\d][\w-]*", name):
        raise ValueError(f"{name!r} cannot be a name; use letters, digits, _ and -, and start with a letter")
    return name


def budget_by_place(memory: Any) -> dict[str, int]:
    """Turn `memory` into bytes for each place. A single size is the host's budget."""
    if memory is None:
        return {}
    sizes = memory if isinstance(memory, dict) else {HOST: memory}
    return {HOST if place == "cpu" else place: parse_size(size) for place, size in sizes.items()}


def _check_axis(axis: int | str | tuple[int, ...]) -> int | str | tuple[int, ...]:
    sizes = sizes_of(axis)
    if not sizes or sizes[0] < 1:
        raise ValueError(f"{axis!r} allows no size; write 224, a range such as 32..1024, or gears such as [320, 640]")
    return axis


def sizes_of(axis: int | str | tuple[int, ...]) -> range | tuple[int, ...]:
    """Give the sizes that an entry of `shapes` allows, in rising order."""
    if isinstance(axis, str):
        bounds = re.fullmatch(r"\s*(\d+)\s*\.\.\s*(\d+)\s*", axis)
        return range(int(bounds[1]), int(bounds[2]) + 1) if bounds else ()
    return (axis,) if isinstance(axis, int) else tuple(sorted(axis))


Name = Annotated[str, AfterValidator(_check_name)]
Location = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
Axis = Annotated[int | str | tuple[int, ...], AfterValidator(_check_axis)]
FreeAxis = Annotated[PositiveInt | None, BeforeValidator(lambda size: None if size in (-1, "?") else size)]


class _Spec(DocumentedModel):
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, defer_build=True)


class Constant(_Spec):
    """A fixed value in place of a reference."""

    value: Any


Reference = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | Constant
Wiring = Reference | list[Reference] | dict[str, Reference]


def _name_outputs(outputs: Any) -> Any:
    references = [outputs] if isinstance(outputs, str) else outputs
    if isinstance(references, list | tuple) and all(isinstance(reference, str) for reference in references):
        return {reference: reference for reference in references}
    return outputs


Outputs = Annotated[dict[str, Reference], BeforeValidator(_name_outputs), Field(min_length=1)]


class InputSpec(_Spec):
    """An input. Its other keys are the parameters of its kind, which checks them when the pipeline is loaded."""

    model_config = ConfigDict(extra="allow")

    type: str
    """The name of a kind of input, such as image, tensor or text."""
    # These belong to the image and tensor kinds. They are fields here because programs read them as attributes.
    max_pixels: PositiveInt | None = None
    shape: tuple[FreeAxis, ...] | None = None
    dtype: DType | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_type(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    @property
    def parameters(self) -> dict[str, Any]:
        """The keys that were given, besides `type`."""
        return {key: value for key, value in self if key != "type" and value is not None}


def is_model_data(source: Any) -> bool:
    """Say whether a model's short form is the model itself, and not its path."""
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "SerializeToString")


class ModelSpec(_Spec):
    """A model: where it comes from, and how it is to be run."""

    path: Location | None = None
    """A file, or hf://name[@revision][/file]."""
    data: bytes | None = Field(default=None, repr=False, strict=True)
    """From Python: the model's bytes, or an onnx.ModelProto."""
    entry: str | None = None
    """Which model, in a file that packs several."""
    engine: str | None = None
    python: Location | None = None
    """Run the engine in a worker under this interpreter."""
    device: str | None = None
    precision: Precision | None = None
    batch: PositiveInt | None = None
    """Join up to this many items along axis 0."""
    shapes: dict[str, tuple[Axis, ...]] = {}
    """Bounds on dynamic axes, by input name."""
    options: dict[str, Any] = {}
    """Passed to the engine."""
    optimize: Literal["none", "basic", "extended", "all"] = "all"
    variant: Literal["auto", "whole", "cut"] = "auto"
    """Whether the model runs in one piece or in segments."""
    cache: bool = True
    """False keeps a model given as `data` off the disk."""

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, given: Any) -> Any:
        if not isinstance(given, dict | ModelSpec):
            given = {"data" if is_model_data(given) else "path": given}
        if isinstance(given, dict) and hasattr(given.get("data"), "SerializeToString"):
            return {**given, "data": given["data"].SerializeToString()}
        return given

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.path and self.data is not None:
            raise ValueError("give `path` or `data`, not both")
        if not self.cache and self.data is None:
            raise ValueError("`cache: false` is for a model given as `data`, from Python")
        return self


class DeviceSpec(_Spec):
    """The settings for everything that runs on one device."""

    threads: PositiveInt | None = None
    cores: tuple[NonNegativeInt, ...] | None = None
    """Run only on these CPU cores."""
    options: dict[str, Any] = {}
    """Passed to the engine, for every model on this device."""


class InitialFile(_Spec):
    """A state's first value, from a .npy or .pb file."""

    file: Location


class InitialModel(_Spec):
    """A state's first value, from a model that is run on a stream's first item."""

    model: str
    output: str | None = None
    wiring: Annotated[Wiring | None, Field(alias="in")] = None


def _check_state_axis(axis: object) -> object:
    if isinstance(axis, str) and axis.strip().isdecimal():
        axis = int(axis)
    if isinstance(axis, float) and axis.is_integer():
        axis = int(axis)
    is_range = isinstance(axis, str) and bool(sizes_of(axis))
    if not is_range and not (isinstance(axis, Integral) and int(axis) > 0):
        raise ValueError(f"{axis!r} is not a size; write one above 0, or a range that it may grow in, such as 0..448")
    return axis


class StateSpec(_Spec):
    """A tensor that each item of a stream leaves for the next."""

    shape: tuple[Annotated[int | str, BeforeValidator(_check_state_axis)], ...] | None = None
    """An axis may be a range such as 0..448. It starts at the lower end, and may grow to the upper."""
    dtype: DType | None = None
    initial: Annotated[
        float | list[Any] | InitialFile | InitialModel,
        BeforeValidator(lambda given: {"file": given} if isinstance(given, str | os.PathLike) else given),
    ] = 0
    """A number, nested lists, a .npy or .pb file, or {model, in, output}."""
    next: str
    """What the stream's next item sees."""


class CarrySpec(_Spec):
    """A value that each turn of a `repeat` block leaves for the next."""

    initial: Annotated[
        Reference, BeforeValidator(lambda given: {"value": given} if isinstance(given, int | float | list) else given)
    ]
    """What the first turn sees: a reference, a number or a list."""
    next: str
    """What the following turn sees."""


class NodeSpec(_Spec):
    """An op, whose parameters are the other keys, or a `for_each` or `repeat` block."""

    model_config = ConfigDict(extra="allow")

    op: Any = None
    """A built-in's name, file.py:Class or module:Class; from Python also an Op subclass or instance."""
    wiring: Annotated[Wiring | None, Field(alias="in")] = None
    when: str | bool | None = None
    otherwise: Annotated[Reference | None, Field(alias="else")] = None
    for_each: str | None = None
    element: Annotated[Name, Field(alias="as")] = "item"
    nodes: dict[Name, NodeSpec] = {}
    keep: str | bool | None = None
    outputs: Outputs | None = None
    repeat: PositiveInt | None = None
    """The most turns that the block's nodes are run."""
    carry: dict[Name, CarrySpec] = {}
    until: str | bool | None = None
    """A condition that ends the block. It is tested after each turn."""

    @model_validator(mode="wrap")
    @classmethod
    def _leave_parameters_to_the_op(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """An op may have parameters with the names of a `repeat` block's keys."""
        if not isinstance(given, dict) or given.get("op") is None or "nodes" in given:
            return validate(given)
        own = {key: given[key] for key in ("repeat", "carry", "until") if key in given}
        node = validate({key: value for key, value in given.items() if key not in own})
        node.parameters.update(own)
        return node

    @property
    def parameters(self) -> dict[str, Any]:
        return {} if self.model_extra is None else self.model_extra

    @property
    def is_block(self) -> bool:
        return self.for_each is not None or self.repeat is not None

    @property
    def counter(self) -> str:
        """A block's nodes know the element, or the number of the turn, by this name."""
        return "turn" if self.repeat is not None and "element" not in self.model_fields_set else self.element


class PipelineSpec(_Spec):
    """A whole pipeline, with the same keys as its file."""

    version: Literal[1] = 1
    memory: Annotated[dict[str, int], BeforeValidator(budget_by_place)] = {}
    """A size such as 192MiB, or one for each place."""
    inputs: dict[Name, InputSpec] = Field(min_length=1)
    models: dict[Name, ModelSpec] = {}
    devices: dict[str, DeviceSpec] = {}
    state: dict[Name, StateSpec] = {}
    nodes: dict[Name, NodeSpec] = Field(min_length=1)
    outputs: Outputs | None = None
    """By default, the last node."""
    partial: Annotated[
        tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
    ] = ()
    """The outputs that are given out as they grow."""
