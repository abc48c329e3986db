"""State, as steps: the first item of a stream finds its slot null, and takes the initial value instead."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tightrope.nodes.control_ops import Choose, IsNull
from tightrope.nodes.tensors import as_tensor
from tightrope.runtime.checking.builder import Builder
from tightrope.runtime.checking.calls import infer, wires_of
from tightrope.runtime.checking.scope import Fault, Fields, Scope, Value
from tightrope.runtime.graph.steps import State
from tightrope.schemas.errors import InputError, did_you_mean
from tightrope.schemas.spec import InitialFile, InitialModel, StateSpec, sizes_of
from tightrope.schemas.types import UNKNOWN, TensorType
from tightrope.schemas.values import Array


class OpenState(NamedTuple):
    """A state whose `next` has not been checked yet."""

    kept: Value  # What the stream's last item left.
    current: Value  # That, or else the initial value. Nodes read this one.


def _ranges_of(spec: StateSpec) -> dict[int, range]:
    """Give the sizes that each growing axis of a state may have."""
    sizes = {axis: sizes_of(stated) for axis, stated in enumerate(spec.shape or ())}
    return {axis: allowed for axis, allowed in sizes.items() if isinstance(allowed, range)}


def _initial_array(builder: Builder, scope: Scope, key: str, spec: StateSpec) -> Array:
    try:
        if isinstance(spec.initial, InitialFile):
            return as_tensor(builder.use(scope.resources.state_files[key]), None)
        array = as_tensor(spec.initial, spec.dtype or "float32")
    except InputError as error:
        raise Fault(str(error), "initial") from None
    if array.ndim:
        return array
    if spec.shape is None:
        raise Fault("a state that starts from a number needs a `shape`, such as [2, 1, 128]")
    return as_tensor(np.full([sizes_of(axis)[0] for axis in spec.shape], array), None)


def _initial_from_model(builder: Builder, scope: Scope, key: str, initial: InitialModel, is_first: Value) -> Value:
    name = scope.prefix + key
    first_only = replace(scope, guards=(*scope.guards, is_first.read.slot))
    wires = wires_of(builder, first_only, initial.wiring, ("state", key, "initial"))
    made = infer(builder, first_only, name, initial.model, wires)
    if isinstance(made, Fields) and (initial.output or len(made.fields) > 1):
        output = initial.output or ""
        if output not in made.fields:
            raise Fault(f"`output` must name an output of the model{did_you_mean(output, made.fields)}", "initial")
        made = made.fields[output]
    return builder.whole(scope, name, made)


def open_state(builder: Builder, scope: Scope, key: str) -> OpenState:
    """Add the steps that choose between what the stream kept under `key` and the initial value."""
    if scope.in_loop:
        raise Fault(
            "a pipeline with state cannot be included in a `for_each` or `repeat` block; put it before the block"
        )
    name, spec = scope.prefix + key, scope.document.spec.state[key]
    kept = builder.slot()
    is_first = builder.call(replace(scope, guards=()), name, IsNull(), [kept], takes_null=True)
    if isinstance(spec.initial, InitialModel):
        initial = _initial_from_model(builder, scope, key, spec.initial, is_first)
    else:
        initial = builder.constant(_initial_array(builder, scope, key, spec))
    shape = None if spec.shape is None else tuple(axis if isinstance(axis, int) else None for axis in spec.shape)
    declared = TensorType(spec.dtype, shape)
    given = initial.type if isinstance(initial.type, TensorType) else declared
    if not given.agrees_with(declared):
        raise Fault(f"the state is {declared}, but its initial value is {given}", "initial")
    for axis, sizes in _ranges_of(spec).items():
        if given.shape and given.shape[axis] is not None and given.shape[axis] not in sizes:
            raise Fault(f"axis {axis} may be {sizes[0]}..{sizes[-1]}, but the initial value is {given}", "initial")
    kind = TensorType(spec.dtype or given.dtype, shape or given.shape)
    builder.types[kept.read.slot] = kind
    current = builder.call(scope, name, Choose(), [is_first, initial, kept], takes_null=True, gives=kind)
    return OpenState(kept, current)


def close_state(builder: Builder, scope: Scope, key: str, opened: OpenState) -> State:
    """Check the state's `next`, once all the nodes that it may name are known."""
    name, spec = scope.prefix + key, scope.document.spec.state[key]
    following = builder.value(scope, name, spec.next, "next")
    kind = opened.current.type
    assert isinstance(kind, TensorType)
    if following.type != UNKNOWN and not (isinstance(following.type, TensorType) and following.type.agrees_with(kind)):
        raise Fault(f"the state is {kind}, but {spec.next} gives {following.type}", "next")
    return State(name, opened.kept.read.slot, following.read, kind, opened.current.read.slot, _ranges_of(spec))
