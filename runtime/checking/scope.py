"""What names mean while a pipeline is checked."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tightrope.runtime.checking.resources import Resources
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.steps import Read, Step
from tightrope.schemas.document import Document
from tightrope.schemas.errors import KeyPath, did_you_mean
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import Type


class Fault(Exception):
    """A problem at `at`, below the key path of whatever is being checked."""

    def __init__(self, message: str, *at: str | int) -> None:
        super().__init__(message)
        self.at: KeyPath = at


@dataclass(frozen=True, slots=True)
class Value:
    """What a reference stands for: where to read it, and what is known about it."""

    read: Read
    type: Type
    image: Read | None = None  # The nearest image that it was made from.
    model: Signature | None = None  # The nearest model that it comes from.
    where: str = ""  # The file and line of the node that makes it.


@dataclass(frozen=True, slots=True)
class Fields:
    """Outputs of a model or an include. They stay in slots of their own, perhaps on a device, unless read together."""

    fields: Mapping[str, Binding]
    guards: tuple[int, ...] = ()
    are_tensors: bool = False


Binding = Value | Fields


@dataclass(frozen=True, slots=True)
class Scope:
    """The names that a node can see, and the block of steps that it is written into."""

    document: Document
    resources: Resources
    names: ChainMap[str, Binding]
    steps: list[Step]  # The block that is being written.
    models: Mapping[str, str | None]  # From the document's names to the graph's; None for one at fault.
    prefix: str = ""
    guards: tuple[int, ...] = ()
    in_loop: bool = False

    def look_up(self, reference: str) -> Binding:
        """Give what a reference such as `node.field.0` stands for. Raises Fault if it stands for nothing."""
        head, *parts = reference.split(".")
        if head not in self.names:
            hint = "; a model is read through an `infer` node" if head in self.models else ""
            raise Fault(f"there is no input or node {head!r}{hint or did_you_mean(head, self.names)}")
        binding = self.names[head]
        while parts and isinstance(binding, Fields):
            binding, parts = _field(binding, parts, head)
        if isinstance(binding, Value) and parts:
            path = tuple(int(part) if re.fullmatch(r"-?[0-9]{1,18}", part) else part for part in parts)
            read = Read(binding.read.slot, binding.read.path + path)
            return replace(binding, read=read, type=type_at(binding.type, path, head))
        return binding


def _field(binding: Fields, parts: list[str], head: str) -> tuple[Binding, list[str]]:
    for count in range(len(parts), 0, -1):  # Names of tensors may hold dots.
        if (name := ".".join(parts[:count])) in binding.fields:
            return binding.fields[name], parts[count:]
    name = ".".join(parts) if binding.are_tensors else parts[0]
    raise Fault(f"{head!r} has no output {name!r}{did_you_mean(name, binding.fields)}")
