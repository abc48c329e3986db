"""A checked pipeline, to be priced with its models whole or cut. Each variant is prepared when first asked for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.memory.host import usable_cores
from tightrope.runtime.models.prepare import cached_facts, prepare
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.planning.copies import add_copies
from tightrope.runtime.planning.fit import Request
from tightrope.runtime.planning.graph import BackendKey, Graph
from tightrope.runtime.planning.place import Wishes, place
from tightrope.runtime.planning.price import price
from tightrope.runtime.planning.schedule import schedule
from tightrope.schemas.facts import Job, ModelFacts, Probe
from tightrope.schemas.spec import DeviceSpec
from tightrope.schemas.units import MiB, format_size

SEGMENT_BYTES = 10 * MiB
_CHILD_BYTES = 80 * MiB  # The prepare child, before it holds any weights.
_COPIES_WHILE_PREPARING = 3  # The weights as given, optimised and packed.
_log = logging.getLogger("tightrope")


class TooLargeToPrepare(Exception):
    pass


class Blueprint:
    def __init__(self, graph: Graph, wishes: Wishes, backend_for: Callable[[BackendKey], Backend]) -> None:
        self.graph = schedule(add_copies(graph, place(graph, wishes, backend_for)))
        cpu = wishes.devices.get("cpu", DeviceSpec())
        self.threads = wishes.threads or cpu.threads or len(cpu.cores or ()) or usable_cores()
        self.backends = {each.backend: backend_for(each.backend) for each in self.graph.placements.values()}
        self.digests = {model: content_digest(graph.models[model].source) for model in self.graph.placements}
        self._requests: dict[bool, Request] = {}
        self._has_warned = False

    def weight_bytes(self, place: str) -> dict[str, int]:
        """By digest, as the files declare them."""
        return {
            self.digests[model]: self.graph.models[model].source.signature.weight_bytes
            for model, placement in self.graph.placements.items()
            if placement.place == place
        }

    def request(self, *, cut: bool, room: Callable[[], int]) -> Request:
        """`room` is what a prepare child may take. Raises TooLargeToPrepare if whole models would take more."""

        def facts_for(model: str, probes: Mapping[str, Probe]) -> ModelFacts:
            facts, use = self._facts(model, probes, cut, room), self.graph.models[model]
            return replace(facts, precision=use.precision or facts.precision, notes=(*use.notes, *facts.notes))

        if cut not in self._requests:
            self._requests[cut] = Request(price(self.graph, facts_for), self.threads)
        return self._requests[cut]

    def _facts(self, model: str, probes: Mapping[str, Probe], cut: bool, room: Callable[[], int]) -> ModelFacts:
        use, placement = self.graph.models[model], self.graph.placements[model]
        weights = use.source.signature.weight_bytes
        may_be_cut = use.spec.variant == "auto" and weights > SEGMENT_BYTES * 5 // 4
        if use.spec.variant == "cut":
            segment_bytes: int | None = max(1, min(SEGMENT_BYTES, weights // 4))
        else:
            segment_bytes = SEGMENT_BYTES if cut and may_be_cut else None
        backend, job = self.backends[placement.backend], Job(use.source.file, placement.settings, probes, segment_bytes)
        if facts := cached_facts(backend, job, self.digests[model]):
            return facts
        needed = _CHILD_BYTES + _COPIES_WHILE_PREPARING * (segment_bytes or weights)
        if backend.needs_child and needed > room():
            if may_be_cut and not cut:
                raise TooLargeToPrepare
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "preparing may pass the budget by about %s, this once; `tightrope prepare` can do it beforehand",
                    format_size(needed - room()),
                )
        return prepare(backend, job, self.digests[model])
