"""Chooses the device that each model runs on: the stated one; else its producer's; else the fastest that fits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tightrope.runtime.graph.devices import Candidate, ModelDefaults
from tightrope.runtime.graph.steps import Call, Graph, Infer, Placement
from tightrope.runtime.graph.walk import walk
from tightrope.schemas.errors import PipelineError, nearest
from tightrope.schemas.facts import HOST
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import format_size

# These are round figures for a PCIe bus, and for weights that are read and sent again for each window of items.
_COPY_SECONDS = 50e-6
_COPY_BYTES_PER_SECOND = 8e9
_LOAD_BYTES_PER_SECOND = 1e9
_ITEMS_PER_LOAD = 8


def place(graph: Graph, defaults: ModelDefaults, candidates: Mapping[str, Sequence[Candidate]]) -> Graph:
    """Give the graph with a placement for each model that it runs, chosen from that model's candidates."""
    placer = _Placer(graph, defaults, candidates)
    made_by: dict[int, str] = {}  # The model that each tensor comes from, through any ops on tensors.
    for step in walk(graph.steps):
        producer = next((made_by[read.slot] for read in step.reads if read.slot in made_by), None)
        if isinstance(step, Infer):
            if step.model not in placer.placements:
                placer.place(step.model, producer)
            made_by |= dict.fromkeys(step.writes, step.model)
        elif isinstance(step, Call) and producer and isinstance(graph.types[step.output], TensorType):
            made_by[step.output] = producer
    _refuse_misspelt_devices(defaults, placer.placements)
    return replace(graph, placements=placer.placements)


def _refuse_misspelt_devices(defaults: ModelDefaults, placements: Mapping[str, Placement]) -> None:
    """Settings for another machine's device are fine, but a slip in the name of one that is used here is not."""
    used = {"cpu", *(placement.settings.device for placement in placements.values())}
    for name in sorted(defaults.devices.keys() - used):
        if ":" not in name and (meant := nearest(name.lower(), used)):
            raise PipelineError(f"devices: no model runs on {name!r}; did you mean {meant!r}?")


class _Placer:
    def __init__(self, graph: Graph, defaults: ModelDefaults, candidates: Mapping[str, Sequence[Candidate]]) -> None:
        self._graph = graph
        self._defaults = defaults
        self._candidates = candidates
        self._weights: Counter[str] = Counter()  # By device, of the models placed so far.
        self.placements: dict[str, Placement] = {}

    def place(self, model: str, producer: str | None) -> None:
        use = self._graph.models[model]
        by_device = {candidate.device: candidate for candidate in self._candidates[model]}
        stated = use.spec.device or self._defaults.device
        if stated and stated != "auto":
            device, reason = stated, "as stated"
        elif producer and self._can_follow(model, producer, is_auto=stated == "auto"):
            device, reason = self.placements[producer].settings.device, f"its input is made there, by {producer}"
        else:
            device, reason = self._fastest(self._candidates[model])
        placement = by_device[device].placement
        if placement is None:
            raise by_device[device].problem or PipelineError(f"model {model!r} cannot run on {device}")
        if placement.ends_on_host:
            reason += "; batches are joined on the host, so each is copied there and back"
        self._weights[device] += use.source.signature.weight_bytes
        self.placements[model] = replace(placement, reason=reason)

    def _can_follow(self, model: str, producer: str, *, is_auto: bool) -> bool:
        """Say whether the model can read the producer's outputs on the device where they are made."""
        before = self.placements[producer]
        if before.ends_place == HOST or before.settings.engine != self._graph.models[model].source.engine:
            return False
        there = [candidate for candidate in self._candidates[model] if candidate.device == before.settings.device]
        if is_auto:
            return any(candidate.is_present and not candidate.is_software for candidate in there)
        return bool(there)

    def _fastest(self, candidates: Sequence[Candidate]) -> tuple[str, str]:
        """Give the device that `auto` picks, and the reason."""
        present = [candidate for candidate in candidates if candidate.is_present]
        real = [candidate for candidate in present if not candidate.is_software]
        skipped = [f"{candidate.device} is a software adapter" for candidate in present if candidate.is_software]
        if len(real) < 2:
            device = real[0].device if real else "cpu"
            return device, "; ".join(skipped) or "no other device was found"
        costs = {candidate.device: self._cost(candidate) for candidate in real}
        accounts = [f"{device} {account}" for device, (_, account) in costs.items()]
        fastest = min(costs, key=lambda device: costs[device][0])
        return fastest, f"the fastest that fits: {'; '.join(accounts + skipped)}"

    def _cost(self, candidate: Candidate) -> tuple[float, str]:
        """Give the seconds that one item takes on the device, and a sentence on how they come about."""
        facts = candidate.facts
        if facts is None:
            return math.inf, f"cannot run it ({candidate.problem})"
        if candidate.device == "cpu":
            return facts.seconds, f"takes {facts.seconds * 1e3:.3g} ms"
        room = candidate.capacity or math.inf
        need = facts.work_bytes + max(
            segment.weight_bytes + segment.scratch_bytes + segment.carry_bytes for segment in facts.segments
        )
        if need > room:
            return math.inf, f"has too little memory for the {format_size(need)} it needs"
        moved = [*candidate.input_bytes, *(kind.nbytes for kind in facts.outputs.values())]
        copies = len(moved) * _COPY_SECONDS + sum(moved) / _COPY_BYTES_PER_SECOND
        loads = 0.0
        if self._weights[candidate.device] + facts.weight_bytes > room:
            loads = facts.weight_bytes / _LOAD_BYTES_PER_SECOND / _ITEMS_PER_LOAD
        account = f"takes {facts.seconds * 1e3:.3g} ms + {copies * 1e3:.3g} for copies + {loads * 1e3:.3g} for loads"
        return facts.seconds + copies + loads, account
