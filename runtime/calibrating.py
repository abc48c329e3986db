"""Finds what models are fed, by running calibration items through the pipeline on the real executor.

The pipeline is cut down to the steps that lead to those models, and a step before each writes its inputs to disk.
compile.py plans that graph like any other, so calibrating holds the budget in the way that running does.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.nodes.base import Contract, Op
from tightrope.nodes.tensors import as_tensor
from tightrope.runtime import cache
from tightrope.runtime.execution.executor import Executor
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.task import Task
from tightrope.runtime.graph.plan import RuntimePlan
from tightrope.runtime.graph.ports import ModelInput
from tightrope.runtime.graph.steps import Call, Graph, Infer, Loop, Read, Repeat, Step, slots_used
from tightrope.runtime.graph.walk import in_every_block, walk, with_body
from tightrope.runtime.planning.copies import add_copies
from tightrope.runtime.planning.schedule import free_after_last_use, schedule
from tightrope.runtime.preparing.precision import spool
from tightrope.runtime.preparing.precision.spool import Samples, spread
from tightrope.schemas.document import Document
from tightrope.schemas.errors import BudgetError, PipelineError
from tightrope.schemas.types import UNKNOWN, ListType, TensorType, Type
from tightrope.schemas.values import Array, dtype_name, size_of

_MOST_ELEMENTS = 4  # Of one item's loop.
_log = logging.getLogger("tightrope")


class RecordedInputs:
    """The inputs that some models have been fed, as files in `folder`. Items must run one at a time."""

    def __init__(self, models: Collection[str], folder: Path) -> None:
        self.models = models
        self.item_number = 0
        self.write_error: OSError | None = None
        self._folder = folder
        self._first_items: dict[str, dict[Path, int]] = defaultdict(dict)  # By model, and then by sample.

    def add(self, model: str, inputs: Mapping[str, Array]) -> None:
        """Keep one run's inputs, unless the model has had the same before."""
        digest = hashlib.sha256(model.encode())
        for tensor in inputs.values():
            digest.update(f"{tensor.dtype} {tensor.shape}".encode())
            digest.update(repr(tensor.tolist()).encode() if tensor.dtype.hasobject else tensor.data)
        path = self._folder / digest.hexdigest()[:32]
        if path not in self._first_items[model]:
            try:
                self._first_items[model][spool.write(path, inputs)] = self.item_number
            except OSError as error:
                self.write_error = error

    def samples(self) -> dict[str, Samples]:
        """Give the samples of each model that some item reached."""
        return {model: Samples.divided(fed) for model, fed in self._first_items.items() if fed}


class _RecordInputs(Op):
    """Adds what a model is about to be fed to a recording, as the model would get it."""

    recording: Any
    model: str
    ports: Any  # Each input's name and port, in the order of the values.

    def contract(self, *given: Type) -> Contract:
        return Contract(UNKNOWN, sum(kind.nbytes for kind in given))

    def cost(self, *values: Any) -> int:
        copies = max((port.batches[-1] for port in self.ports.values() if port.batches), default=1)
        return copies * sum(map(size_of, values))

    def run(self, *values: Any) -> None:
        named = zip(self.ports.items(), values, strict=True)
        self.recording.add(self.model, {name: self._as_fed(value, name, port) for (name, port), value in named})

    def _as_fed(self, value: Any, name: str, port: ModelInput) -> Array:
        tensor = as_tensor(value, port.type.dtype)
        port.require(TensorType(dtype_name(tensor), tensor.shape), self.model, name)
        if not port.batches:
            return tensor
        size = next((allowed for allowed in port.batches if allowed >= len(tensor)), port.batches[-1])
        return np.resize(tensor, (size, *tensor.shape[1:]))


class _FewElements(Op):
    """Keeps a few of a loop's elements, so that one crowded photo does not outweigh the others."""

    def contract(self, elements: Type) -> Contract:
        if isinstance(elements, ListType):
            return Contract(ListType(elements.element, min(elements.most or _MOST_ELEMENTS, _MOST_ELEMENTS)))
        if isinstance(elements, TensorType) and elements.shape:
            count = min(elements.shape[0] or _MOST_ELEMENTS, _MOST_ELEMENTS)
            return Contract(TensorType(elements.dtype, (count, *elements.shape[1:])))
        return Contract(elements)

    def run(self, elements: Any) -> Any:
        if isinstance(elements, list | tuple):
            return spread(elements, _MOST_ELEMENTS)
        if isinstance(elements, np.ndarray) and elements.ndim:
            return elements[spread(range(len(elements)), _MOST_ELEMENTS)]
        return elements  # The loop says what is wrong with it.


def recording_graph(placed: Graph, recording: RecordedInputs) -> Graph:
    """Give a graph, ready to prepare, that runs only as far as it must to record the models' inputs."""
    whole = schedule(placed)  # Calls are fused first, since that depends on readers that are about to be left out.
    trimmer = _Trimmer(whole, recording)
    steps = trimmer.trimmed(whole.steps, set())
    still_run = {step.model for step in walk(steps) if isinstance(step, Infer)}
    placements = {model: placement for model, placement in whole.placements.items() if model in still_run}
    graph = add_copies(replace(whole, steps=steps, outputs={}, states=(), types=trimmer.types, placements=placements))
    return replace(graph, steps=in_every_block(free_after_last_use, graph.steps, graph.ends))


class _Trimmer:
    def __init__(self, graph: Graph, recording: RecordedInputs) -> None:
        self._graph = graph
        self._recording = recording
        self.types = dict(graph.types)
        self._unused_slots = itertools.count(max([*graph.types, *graph.inputs.values(), *graph.constants]) + 1)

    def trimmed(self, steps: Sequence[Step], needed: set[int]) -> tuple[Step, ...]:
        """Give the steps of a block that record inputs, or that lead to those or to the slots in `needed`."""
        kept: list[Step] = []
        for step in reversed(steps):
            replacements = self._replacements(step, is_needed=not needed.isdisjoint(step.writes))
            needed = needed.union(*map(slots_used, replacements))
            kept[:0] = replacements
        return tuple(kept)

    def _replacements(self, step: Step, *, is_needed: bool) -> list[Step]:
        outer = with_body(step)
        if isinstance(outer, Repeat):  # Each turn depends on the one before, so all its steps must run.
            is_recorded = any(
                isinstance(inner, Infer) and inner.model in self._recording.models for inner in walk([step])
            )
            body = self.trimmed(outer.steps, {read.slot for read in outer.ends})
            return [replace(outer, steps=body)] if is_needed or is_recorded else []
        if outer:
            return self._shortened(outer, is_needed=is_needed)
        replacements: list[Step] = []
        if isinstance(step, Infer) and step.model in self._recording.models:
            ports = self._graph.models[step.model].ports
            op = _RecordInputs(recording=self._recording, model=step.model, ports=ports)
            replacements.append(self._call(step, op, [step.inputs[name] for name in ports], UNKNOWN))
        if is_needed:
            replacements.append(step)
        return replacements

    def _shortened(self, loop: Loop, *, is_needed: bool) -> list[Step]:
        if not is_needed:
            loop = replace(loop, result=Read(loop.element), keep=None)
        body = self.trimmed(loop.steps, {read.slot for read in loop.ends})
        if not body and not is_needed:
            return []
        few = self._call(loop, _FewElements(), [loop.over], ListType(self.types[loop.element], _MOST_ELEMENTS))
        return [few, replace(loop, over=Read(few.output), steps=body)]

    def _call(self, beside: Step, op: Op, args: Sequence[Read], gives: Type) -> Call:
        slot = next(self._unused_slots)
        self.types[slot] = gives
        return Call(name=beside.name, guards=beside.guards, op=op, args=tuple(args), output=slot)


def record(
    recording: RecordedInputs,
    items: Mapping[str, Mapping[str, Any]],
    plan: RuntimePlan,
    document: Document,
    executor: Executor,
) -> None:
    """Run the items, which are given by name. `plan` is for the executor's own pipelines and then the recording graph.

    An item that fails is skipped with a warning, unless they all do.
    """
    errors: dict[str, BaseException] = {}
    with installed(plan, document, executor) as pipeline:
        for recording.item_number, (name, item) in enumerate(items.items()):
            task = Task(pipeline, item)
            executor.scheduler.submit([task])
            task.wait()
            if recording.write_error:
                raise cache.CacheError(recording.write_error)
            if task.error:
                errors[name] = task.error
    if not errors:
        return
    name, error = next(iter(errors.items()))
    if len(errors) < len(items):
        _log.warning("calibration skipped %d of %d files, such as %s: %s", len(errors), len(items), name, error)
        return
    message = f"the pipeline can take none of the calibration files; {name}: {error}"
    if isinstance(error, BudgetError):
        raise BudgetError(message, error.smallest_bytes, error.place)
    raise PipelineError(message)


@contextmanager
def installed(plan: RuntimePlan, document: Document, executor: Executor) -> Iterator[LoadedPipeline]:
    """Load one more pipeline for the length of the block, and then put back the plan that the others had."""
    earlier_plan, pipeline = executor.plan, LoadedPipeline(document)
    executor.install(plan, [*executor.pipelines, pipeline])
    try:
        yield pipeline
    finally:
        executor.scheduler.retire(pipeline)
        with executor.scheduler.paused():
            executor.remove(pipeline)
            if earlier_plan and executor.pipelines:
                executor.install(earlier_plan, executor.pipelines)
            executor.memory.trim()
