"""What a checked pipeline keeps of its names, for items that ask for other outputs and for partial results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tightrope.runtime.checking.scope import Binding, Fault, Fields, Value
from tightrope.runtime.graph.steps import Named
from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.types import ImageType, NumberType, RecordType, TensorType


def flat_names(bindings: Mapping[str, Binding], prefix: str = "") -> Iterator[tuple[str, Named]]:
    """Give each name with where its value is, and likewise `node.output` for a node that has several."""
    for name, binding in bindings.items():
        yield prefix + name, _named(binding)
        if isinstance(binding, Fields):
            yield from flat_names(binding.fields, f"{prefix}{name}.")


def _named(binding: Binding) -> Named:
    if isinstance(binding, Value):
        return binding.read
    fields = {name: _named(field) for name, field in binding.fields.items()}
    return next(iter(fields.values())) if binding.are_tensors and len(fields) == 1 else fields


def check_partial(name: str, outputs: Mapping[str, Value]) -> None:
    """Raise Fault unless `name` is an output that can be given out in pieces."""
    if name not in outputs:
        raise Fault(f"{name!r} is not an output{did_you_mean(name, outputs) or '; list it under `outputs` too'}")
    if isinstance(outputs[name].type, TensorType | NumberType | RecordType | ImageType):
        raise Fault(f"only texts, lists and sounds can be partial, but {name!r} is {outputs[name].type}")
