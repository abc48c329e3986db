"""The steps of an op that keeps state, such as `track`. Its state is like one that the pipeline's file declares."""

from __future__ import annotations

from dataclasses import replace

from tightrope.nodes.control_ops import Choose, IsNull
from tightrope.nodes.stateful import StatefulOp
from tightrope.runtime.checking.builder import Builder
from tightrope.runtime.checking.calls import call
from tightrope.runtime.checking.resources import Checking
from tightrope.runtime.checking.scope import Fault, Scope, Value
from tightrope.runtime.checking.wiring import Wire
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.steps import Read, State
from tightrope.schemas.types import TensorType


def call_with_state(
    builder: Builder, scope: Scope, name: str, op: StatefulOp, wires: list[Wire], states: list[State]
) -> Checking[Value]:
    """Add the steps that call the op with what it left in the stream, and append that state to `states`."""
    if scope.in_loop:
        raise Fault("this op keeps state from item to item, so it cannot be inside a loop; put it before the loop")
    initial = builder.constant(op.initial_state())
    kind = initial.type
    assert isinstance(kind, TensorType)
    kept = builder.slot(kind)
    unguarded = replace(scope, guards=())
    is_first = builder.call(unguarded, name, IsNull(), [kept], takes_null=True)
    current = builder.call(unguarded, name, Choose(), [is_first, initial, kept], takes_null=True, gives=kind)
    made = yield from call(builder, scope, name, op, [*wires, Wire("state", "the state", current)])
    slot = made.read.slot
    states.append(State(name, kept.read.slot, Read(slot, ("state",)), kind, current.read.slot, {}))
    return replace(made, read=Read(slot, ("value",)), type=type_at(made.type, ("value",)))
