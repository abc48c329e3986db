"""The base class of ops that remember something from one item of a stream to the next."""

from __future__ import annotations

from tightrope.nodes.base import Op
from tightrope.schemas.values import Array


class StatefulOp(Op):
    """An op with a tensor of its own in each stream's state.

    Checking wires its port `state`. Its `run` gives a record of the node's `value` and of the next `state`, which has
    the same type as the first.
    """

    def initial_state(self) -> Array:
        """Give what the first item of a stream finds."""
        raise NotImplementedError
