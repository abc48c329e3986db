"""Collects the slots, steps and problems of a graph while its pipeline is checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tightrope.nodes.base import Op
from tightrope.nodes.conditions.parser import parse_condition
from tightrope.nodes.control_ops import FrameOf, Holds, Pack
from tightrope.runtime.checking.resources import Attempt
from tightrope.runtime.checking.scope import Binding, Fault, Scope, Value
from tightrope.runtime.graph.parts import NoSuchPart
from tightrope.runtime.graph.steps import Call, ModelUse, Read
from tightrope.schemas.document import Document
from tightrope.schemas.errors import KeyPath, PipelineError, Problem, TightropeError
from tightrope.schemas.generative import ENCODER, GenerativeSource
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import Constant, Reference
from tightrope.schemas.types import UNKNOWN, ImageType, TensorType, Type
from tightrope.schemas.values import type_of

T = TypeVar("T")


class Builder:
    """The parts of a graph that are shared by all its blocks and included pipelines."""

    def __init__(self) -> None:
        self.types: dict[int, Type] = {}
        self.constants: dict[int, Any] = {}
        self.models: dict[str, ModelUse] = {}
        self.generative: dict[str, GenerativeSource] = {}  # By the name in `models` of its decoder.
        self.request_slot: int | None = None
        self.open_tensors: set[int] = set()  # Inputs and state, which take their types from the models that read them.
        self.problems: dict[Problem, None] = {}
        self.files: dict[Path, None] = {}  # Those that the pipeline reads, in the order of the steps that need them.

    def use(self, attempt: Attempt[T]) -> T:
        """Give the value of something that was read for the checker. If reading failed, that error is raised here."""
        self.files.update(dict.fromkeys(attempt.files))
        if isinstance(attempt.result, Exception):
            raise attempt.result
        return attempt.result

    def report(self, document: Document, path: KeyPath, message: str) -> None:
        self.problems[document.problem(message, path)] = None

    @contextmanager
    def reporting(self, document: Document, path: KeyPath) -> Iterator[None]:
        """Record whatever fault the block raises as a problem at `path`, and go on after the block."""
        try:
            yield
        except Fault as fault:
            self.report(document, path + fault.at, str(fault))
        except PipelineError as error:
            for problem in error.problems:
                located = problem if problem.where else document.problem(problem.message, path + problem.path)
                self.problems[located] = None
        except (ValueError, TightropeError) as error:
            self.report(document, path, str(error))

    def slot(self, kind: Type = UNKNOWN) -> Value:
        """Make a new slot for a value of this type."""
        slot = len(self.types)
        self.types[slot] = kind
        return Value(Read(slot), kind, image=Read(slot) if isinstance(kind, ImageType) else None)

    def constant(self, value: Any) -> Value:
        made = self.slot(type_of(value))
        self.constants[made.read.slot] = value
        return made

    def request(self) -> Value:
        """Give the value that all of an item's generations share."""
        if self.request_slot is None:
            self.request_slot = self.slot().read.slot
        return Value(Read(self.request_slot), UNKNOWN)

    def signature(self, model: str) -> Signature:
        """Give a model's signature as ops see it. That of a model with an encoder is the encoder's."""
        parts = self.generative[model].parts if model in self.generative else {}
        return parts.get(ENCODER, self.models[model].source).signature

    def narrow(self, value: Value, wanted: TensorType) -> None:
        """Fill in what an input's type leaves open with what a model needs of it."""
        slot = value.read.slot
        known = self.types[slot]
        if slot in self.open_tensors and not value.read.path and isinstance(known, TensorType):
            shape = known.shape if wanted.shape is None else wanted.shape
            if known.shape is not None and wanted.shape is not None:
                shape = tuple(own or needed for own, needed in zip(known.shape, wanted.shape, strict=True))
            self.types[slot] = TensorType(known.dtype or wanted.dtype, shape)

    def call(
        self,
        scope: Scope,
        name: str,
        op: Op,
        args: Sequence[Value],
        named: Mapping[str, Value] = {},
        *,
        takes_null: bool = False,
        gives: Type | None = None,
    ) -> Value:
        """Add a step that calls `op`. Its type is `gives`, or else what the op's contract says."""
        if gives is None:
            named_types = {port: value.type for port, value in named.items()}
            gives = op.contract(*(value.type for value in args), **named_types).output
        made = self.slot(gives)
        scope.steps.append(
            Call(
                name=name,
                guards=scope.guards,
                op=op,
                args=tuple(value.read for value in args),
                named={port: value.read for port, value in named.items()},
                output=made.read.slot,
                takes_null=takes_null,
            )
        )
        return descended(made, [*args, *named.values()])

    def binding(self, scope: Scope, reference: Reference, *at: str | int) -> Binding:
        """Give what a reference or a constant stands for. A fault is raised for the keys `at`."""
        if isinstance(reference, Constant):
            return self.constant(reference.value)
        try:
            return scope.look_up(reference)
        except (Fault, NoSuchPart) as fault:
            raise Fault(str(fault), *at) from None

    def binding_at(self, scope: Scope, reference: Reference, path: KeyPath) -> Binding:
        """Like `binding`, but a reference at fault is reported at `path` and stands for a value of unknown type."""
        with self.reporting(scope.document, path):
            return self.binding(scope, reference)
        return self.slot()

    def whole(self, scope: Scope, name: str, binding: Binding) -> Value:
        """Make one value of a binding. Several outputs become a record, and a model's sole output stays itself."""
        if isinstance(binding, Value):
            if binding.read.slot in self.open_tensors and not binding.read.path:
                return replace(binding, type=self.types[binding.read.slot])  # It may have been narrowed since.
            return binding
        fields = [self.whole(scope, name, field) for field in binding.fields.values()]
        if binding.are_tensors and len(fields) == 1:
            return fields[0]
        pack = Pack(names=tuple(binding.fields))
        guarded = replace(scope, guards=tuple(dict.fromkeys(scope.guards + binding.guards)))
        return self.call(guarded, name, pack, fields, takes_null=not binding.are_tensors)

    def value(self, scope: Scope, name: str, reference: Reference, *at: str | int) -> Value:
        """Give the one value that a reference stands for."""
        return self.whole(scope, name, self.binding(scope, reference, *at))

    def frame(self, scope: Scope, name: str, value: Value) -> Value | None:
        """Add a step that gives the geometry of the image that `value` was made from, if there is one."""
        return self.call(scope, name, FrameOf(), [Value(value.image, ImageType())]) if value.image else None

    def condition(self, scope: Scope, name: str, text: str | bool, key: str) -> Value:
        """Add the step that tests the condition written under `key`."""
        if isinstance(text, bool):
            return self.constant(text)
        try:
            condition = parse_condition(text)
            values = [self.value(scope, name, reference, key) for reference in condition.references]
            condition.check([value.type for value in values])
        except ValueError as error:
            raise Fault(str(error), key) from None
        return self.call(scope, name, Holds(condition=condition), values, takes_null=True)


def descended(made: Value, sources: Sequence[Value]) -> Value:
    """Pass on to `made` the image and the model that its sources come from. A model with labels is preferred."""
    models = [source.model for source in sources if source.model]
    return replace(
        made,
        image=made.image or next((source.image for source in sources if source.image), None),
        model=next((model for model in models if model.labels), models[0] if models else None),
    )
