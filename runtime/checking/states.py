"""State, as steps: the first item of a stream finds its slot null, and takes the initial value instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tightrope.nodes.control_ops import Choose, IsNull
from tightrope.nodes.intake import as_tensor
from tightrope.runtime.checking.builder import Builder
from tightrope.runtime.checking.scope import Binding, Fault, Fields, Scope, Value
from tightrope.runtime.graph.steps import State
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.spec import InitialFile, InitialModel, StateSpec
from tightrope.schemas.types import UNKNOWN, TensorType


def _constant(spec: StateSpec, find: Callable[[str], Path]) -> np.ndarray:
    try:
        if isinstance(spec.initial, InitialFile):
            from tightrope.nodes.tensor_files import read_tensor

            return as_tensor(read_tensor(find(spec.initial.file)), None)
        array = as_tensor(spec.initial, spec.dtype or "float32")
    except InputError as error:
        raise Fault(str(error), "initial") from None
    if array.ndim:
        return array
    if spec.shape is None:
        raise Fault("a state that starts from a number needs a `shape`, such as [2, 1, 128]")
    return as_tensor(np.full(spec.shape, array), None)


def open_state(
    builder: Builder,
    scope: Scope,
    name: str,
    spec: StateSpec,
    find: Callable[[str], Path],
    run_model: Callable[[Scope, InitialModel], Binding],
) -> tuple[Value, Value]:
    """The slot that the stream fills, and the value that nodes read."""
    if scope.in_loop:
        raise Fault("a pipeline with state cannot be included in a `for_each`, whose elements have no order in time")
    kept = builder.slot()
    is_first = builder.call(replace(scope, guards=()), name, IsNull(), [kept], takes_null=True)
    if isinstance(spec.initial, InitialModel):
        made = run_model(replace(scope, guards=(*scope.guards, is_first.read.slot)), spec.initial)
        if isinstance(made, Fields) and (spec.initial.output or len(made.fields) > 1):
            if (output := spec.initial.output or "") not in made.fields:
                raise Fault(f"`output` must name an output of the model{did_you_mean(output, made.fields)}", "initial")
            made = made.fields[output]
        initial = builder.whole(scope, name, made)
    else:
        initial = builder.constant(_constant(spec, find))
    declared, given = TensorType(spec.dtype, spec.shape), initial.type
    given = given if isinstance(given, TensorType) else declared
    if not given.agrees_with(declared):
        raise Fault(f"the state is {declared}, but its initial value is {given}", "initial")
    kind = TensorType(spec.dtype or given.dtype, spec.shape or given.shape)
    builder.types[kept.read.slot] = kind
    return kept, builder.call(scope, name, Choose(), [is_first, initial, kept], takes_null=True, gives=kind)


def close_state(builder: Builder, scope: Scope, name: str, spec: StateSpec, kept: Value, current: Value) -> State:
    following, kind = builder.value(scope, name, spec.next, "next"), current.type
    assert isinstance(kind, TensorType)
    if following.type != UNKNOWN and not (isinstance(following.type, TensorType) and following.type.agrees_with(kind)):
        raise Fault(f"the state is {kind}, but {spec.next} gives {following.type}", "next")
    return State(name, kept.read.slot, following.read, kind, current.read.slot)
