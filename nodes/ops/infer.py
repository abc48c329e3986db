"""The `infer` op."""

from __future__ import annotations

from typing import Any

from tightrope.nodes.base import Op


class Infer(Op):
    """Run a model. Its ports are the model's input names, and `node.name` is one of its outputs."""

    model: str
    """A name under `models`."""

    def run(self, **tensors: Any) -> Any:
        raise NotImplementedError("the planner turns an infer node into steps of its own")
