"""A checked pipeline, to be priced with its models whole or cut. Each variant is prepared when first asked for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.execution.machine import ThisMachine, text_model
from tightrope.runtime.graph.steps import Graph
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.planning.copies import add_copies
from tightrope.runtime.planning.estimate import price
from tightrope.runtime.planning.fit import Request
from tightrope.runtime.planning.lower import lower
from tightrope.runtime.planning.pacing import with_best_batches
from tightrope.runtime.planning.place import ModelDefaults, place
from tightrope.runtime.planning.schedule import schedule
from tightrope.runtime.preparing.facts import cached_facts, prepare, prepare_together
from tightrope.runtime.preparing.jobs import Cut, batching_of, job_for
from tightrope.runtime.preparing.timing import timing_of
from tightrope.runtime.system.cores import checked_cores
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.facts import HOST, Job, ModelFacts, ModelFile, Probe
from tightrope.schemas.units import MiB, format_size

_CHILD_BYTES = 80 * MiB  # The prepare child, before it holds any weights.
_DRIVER_BYTES = 128 * MiB  # What reaching a device adds to that.
_COPIES_WHILE_PREPARING = 3  # The weights as given, optimised and packed.
_ROOM_TO_TRY_AGAIN = 170 * MiB  # If a whole model does not fit after all, it is cut with the engines already loaded.
_log = logging.getLogger("tightrope")


class TooLargeToPrepare(Exception):
    pass


class _Job(NamedTuple):
    arguments: tuple[Backend, Job, str]
    nbytes: int  # About what its child will take.


class Blueprint:
    def __init__(self, graph: Graph, defaults: ModelDefaults, machine: ThisMachine) -> None:
        backend_for = machine.backend_for
        graph = lower(graph, place(graph, defaults, backend_for, machine), text_model)
        self.graph = schedule(add_copies(graph))
        self.cores = checked_cores(defaults.cpu.cores)
        self.threads = defaults.stated_threads or usable_cores()
        self.backends = {each.backend: backend_for(each.backend) for each in self.graph.placements.values()}
        self.digests = {model: content_digest(graph.models[model].source) for model in self.graph.placements}
        self._requests: dict[Cut, Request] = {}
        self._tried_together: set[Cut] = set()
        self._has_warned = False

    def weight_bytes(self, place: str) -> dict[str, int]:
        """By digest, as the files declare them."""
        return {
            self.digests[model]: self.graph.models[model].source.signature.weight_bytes
            for model, placement in self.graph.placements.items()
            if placement.place == place
        }

    def has_middling_models(self) -> bool:
        """Whether cutting only the large models differs both from cutting all and from cutting none."""
        uses = [self.graph.models[model] for model in self.digests]
        return 0 < sum(map(Cut.LARGE.takes, uses)) < sum(map(Cut.ALL.takes, uses))

    def shareable(self) -> dict[str, ModelFile]:
        """By digest, the models whose segments another could have too."""
        uses = {digest: self.graph.models[model] for model, digest in self.digests.items()}
        return {
            digest: use.source.file
            for digest, use in uses.items()
            if Cut.ALL.takes(use) and use.source.engine == DEFAULT_ENGINE and use.source.file.path
        }

    def request(self, *, cut: Cut, room: Callable[[], int]) -> Request:
        """`room` is what a prepare child may take. Raises TooLargeToPrepare if whole models would take more."""

        def facts_for(model: str, probes: Mapping[str, Probe]) -> ModelFacts:
            facts, use = self._facts(model, probes, cut, room), self.graph.models[model]
            if self.graph.placements[model].backend == (DEFAULT_ENGINE, "cpu"):
                backend, job, _ = self._job(model, probes, cut).arguments
                facts = replace(facts, timing=timing_of(backend, job, facts, batching_of(use), room))
            return replace(facts, precision=use.precision or facts.precision, notes=(*use.notes, *facts.notes))

        if cut not in self._requests:
            self._requests[cut] = Request(with_best_batches(price(self.graph, facts_for)), self.threads)
        return self._requests[cut]

    def _job(self, model: str, probes: Mapping[str, Probe], cut: Cut) -> _Job:
        use, placement = self.graph.models[model], self.graph.placements[model]
        backend, job = self.backends[placement.backend], job_for(use, placement.settings, probes, cut)
        in_hand = job.segment_bytes or use.source.signature.weight_bytes
        needed = _CHILD_BYTES + _COPIES_WHILE_PREPARING * in_hand if backend.needs_child else 0
        needed += _DRIVER_BYTES if needed and placement.place != HOST else 0
        return _Job((backend, job, self.digests[model]), needed)

    def _prepare_together(self, cut: Cut, room: Callable[[], int]) -> None:
        """Several at once, if they fit with room to spare. Their inputs are guessed from what the models declare; where
        that was wrong, the model is measured again."""
        jobs: list[_Job] = []

        def note(model: str, probes: Mapping[str, Probe]) -> ModelFacts:
            job = self._job(model, probes, cut)
            if facts := cached_facts(*job.arguments):
                return facts
            if job.nbytes and self.graph.placements[model].place == HOST and job.arguments[1].file.path:
                jobs.append(job)
            return ModelFacts((), 0, 0, {})

        price(self.graph, note)
        at_once = min(self.threads, room() // (2 * max(job.nbytes for job in jobs))) if len(jobs) > 1 else 1
        if at_once > 1:
            prepare_together([job.arguments for job in jobs], at_once)

    def _facts(self, model: str, probes: Mapping[str, Probe], cut: Cut, room: Callable[[], int]) -> ModelFacts:
        job = self._job(model, probes, cut)
        if facts := cached_facts(*job.arguments):
            return facts
        if len(self.digests) > 1 and cut not in self._tried_together:
            self._tried_together.add(cut)
            self._prepare_together(cut, room)
            return self._facts(model, probes, cut, room)
        use = self.graph.models[model]
        is_optional = Cut.ALL.takes(use) and not cut.takes(use)
        if job.nbytes and is_optional and max(job.nbytes, _ROOM_TO_TRY_AGAIN) > room():
            raise TooLargeToPrepare
        if job.nbytes and job.nbytes > room() and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "preparing may pass the budget by about %s, this once; `tightrope prepare` can do it beforehand",
                format_size(job.nbytes - room()),
            )
        return prepare(*job.arguments)
