"""Collects the slots, steps and problems of a graph while its pipeline is checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tightrope.nodes.base import Op
from tightrope.nodes.conditions.parser import parse_condition
from tightrope.nodes.control_ops import FrameOf, Holds, Pack
from tightrope.runtime.checking.scope import Binding, Fault, Scope, Value
from tightrope.runtime.graph.steps import Call, ModelUse, Read
from tightrope.schemas.document import Document
from tightrope.schemas.errors import KeyPath, PipelineError, Problem, TightropeError
from tightrope.schemas.spec import Constant, Reference
from tightrope.schemas.types import UNKNOWN, ImageType, TensorType, Type
from tightrope.schemas.values import type_of


class Builder:
    def __init__(self) -> None:
        self.types: dict[int, Type] = {}
        self.constants: dict[int, Any] = {}
        self.models: dict[str, ModelUse] = {}
        self.open_tensors: set[int] = set()  # Inputs and state, which take their types from the models that read them.
        self.problems: dict[Problem, None] = {}

    @contextmanager
    def reporting(self, document: Document, path: KeyPath) -> Iterator[None]:
        """Note a fault and go on."""
        try:
            yield
        except Fault as fault:
            self.problems[document.problem(str(fault), path + fault.at)] = None
        except PipelineError as error:
            for problem in error.problems:
                located = problem if problem.where else document.problem(problem.message, path + problem.path)
                self.problems[located] = None
        except (ValueError, TightropeError) as error:
            self.problems[document.problem(str(error), path)] = None

    def slot(self, kind: Type = UNKNOWN) -> Value:
        slot = len(self.types)
        self.types[slot] = kind
        return Value(Read(slot), kind, image=Read(slot) if isinstance(kind, ImageType) else None)

    def constant(self, value: Any) -> Value:
        made = self.slot(type_of(value))
        self.constants[made.read.slot] = value
        return made

    def narrow(self, value: Value, wanted: TensorType) -> None:
        slot = value.read.slot
        known = self.types[slot]
        if slot in self.open_tensors and not value.read.path and isinstance(known, TensorType):
            shape = known.shape if wanted.shape is None else wanted.shape
            if known.shape is not None and wanted.shape is not None:
                shape = tuple(a or b for a, b in zip(known.shape, wanted.shape, strict=True))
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
        if gives is None:
            gives = op.contract(*(each.type for each in args), **{k: v.type for k, v in named.items()}).output
        made = self.slot(gives)
        scope.steps.append(
            Call(
                name=name,
                guards=scope.guards,
                op=op,
                args=tuple(each.read for each in args),
                named={port: each.read for port, each in named.items()},
                output=made.read.slot,
                takes_null=takes_null,
            )
        )
        return descended(made, [*args, *named.values()])

    def binding(self, scope: Scope, reference: Reference, *at: str | int) -> Binding:
        if isinstance(reference, Constant):
            return self.constant(reference.value)
        try:
            return scope.look_up(reference)
        except Fault as fault:
            raise Fault(str(fault), *at) from None

    def binding_at(self, scope: Scope, reference: Reference, path: KeyPath) -> Binding:
        """A reference at fault is reported there, and stands for a value of unknown type."""
        with self.reporting(scope.document, path):
            return self.binding(scope, reference)
        return self.slot()

    def whole(self, scope: Scope, name: str, binding: Binding) -> Value:
        """One value for the binding: a model's sole output, or a record."""
        if isinstance(binding, Value):
            current = self.types[binding.read.slot] if binding.read.slot in self.open_tensors else None
            return replace(binding, type=current) if current and not binding.read.path else binding
        fields = [self.whole(scope, name, each) for each in binding.fields.values()]
        if binding.are_tensors and len(fields) == 1:
            return fields[0]
        pack = Pack(names=tuple(binding.fields))
        guarded = replace(scope, guards=tuple(dict.fromkeys(scope.guards + binding.guards)))
        return self.call(guarded, name, pack, fields, takes_null=not binding.are_tensors)

    def value(self, scope: Scope, name: str, reference: Reference, *at: str | int) -> Value:
        return self.whole(scope, name, self.binding(scope, reference, *at))

    def frame(self, scope: Scope, name: str, value: Value) -> Value | None:
        return self.call(scope, name, FrameOf(), [Value(value.image, ImageType())]) if value.image else None

    def condition(self, scope: Scope, name: str, text: str | bool, key: str) -> Value:
        if isinstance(text, bool):
            return self.constant(text)
        try:
            condition = parse_condition(text)
            values = [self.value(scope, name, reference, key) for reference in condition.references]
            condition.check([each.type for each in values])
        except ValueError as error:
            raise Fault(str(error), key) from None
        return self.call(scope, name, Holds(condition=condition), values, takes_null=True)


def descended(made: Value, sources: Sequence[Value]) -> Value:
    """`made`, knowing the image and the model that its sources come from. A model with labels is preferred."""
    models = [each.model for each in sources if each.model]
    return replace(
        made,
        image=made.image or next((each.image for each in sources if each.image), None),
        model=next((model for model in models if model.labels), models[0] if models else None),
    )
