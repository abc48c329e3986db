"""The steps of a `repeat` block, around its nodes."""

from __future__ import annotations

from dataclasses import replace

from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.scope import Fault, Scope, Value
from tightrope.runtime.graph.steps import Carry
from tightrope.schemas.errors import KeyPath
from tightrope.schemas.spec import NodeSpec
from tightrope.schemas.types import UNKNOWN, ListType, NumberType, TensorType, Type


def initial_values(builder: Builder, scope: Scope, name: str, node: NodeSpec, path: KeyPath) -> dict[str, Value]:
    """Give the value that each carried name has in the first turn."""
    return {
        key: builder.whole(scope, name, builder.binding_at(scope, carry.initial, (*path, "carry", key, "initial")))
        for key, carry in node.carry.items()
    }


def carried_value(builder: Builder, initial: Value) -> Value:
    """Give the value that a turn's nodes read. A list may be of another length in each turn."""
    kind = replace(initial.type, most=None) if isinstance(initial.type, ListType) else initial.type
    return descended(builder.slot(kind), [initial])


def close_carry(builder: Builder, inner: Scope, name: str, key: str, said: str, first: Value, current: Value) -> Carry:
    """Check a carry's `next`, which is written as `said`, once the nodes that it may name are known."""
    following = builder.value(inner, name, said, "next")
    if not _can_follow(current.type, following.type):
        raise Fault(f"{key!r} starts as {current.type}, but {said} gives {following.type}", "next")
    return Carry(current.read.slot, first.read, following.read)


def _can_follow(first: Type, following: Type) -> bool:
    if UNKNOWN in (first, following):
        return True
    if isinstance(first, TensorType) and isinstance(following, TensorType):
        return first.agrees_with(following)
    kinds = {type(first), type(following)}
    return len(kinds) == 1 or kinds in ({NumberType, TensorType}, {ListType, TensorType})
