"""Finds what models are fed, by taking calibration items through the pipeline's own nodes.

No engine runs in this process. A pass stops wherever it needs a model's outputs; a child computes those for all items,
and the next pass gets further.
"""

from __future__ import annotations

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tightrope.nodes.tensors import as_tensor
from tightrope.runtime import cache
from tightrope.runtime.execution.rows import value_at
from tightrope.runtime.graph.steps import Call, Graph, Infer, Loop, Step, slots_used
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.planning.schedule import schedule
from tightrope.runtime.preparing.precision import spool
from tightrope.runtime.preparing.precision.spool import Samples, Tensors
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import InputError, PipelineError, TightropeError
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import format_size
from tightrope.schemas.values import size_of, type_of

T = TypeVar("T")
Item = Mapping[str, Any]
RunModel = Callable[[str, Sequence[Path]], Path]  # Gives the folder with the outputs, under the samples' names.

MOST_ITEMS = 96
_MOST_ELEMENTS = 4  # Of one item's loop.
_HELD_OUT = 3  # One item in this many is kept for checking.
_LEAST_TO_HOLD_OUT = 6
_log = logging.getLogger("tightrope")


def spread(things: Sequence[T], most: int) -> list[T]:
    """Evenly through them, since folders are often sorted by class."""
    count = min(most, len(things))
    return [things[index * len(things) // count] for index in range(count)]


def _feeds_one_of(step: Step, models: Collection[str]) -> bool:
    return any(isinstance(each, Infer) and each.model in models for each in walk([step]))


def _leading_to(steps: Sequence[Step], models: Collection[str]) -> list[Step]:
    needed: set[int] = set()
    kept = []
    for step in reversed(steps):
        if _feeds_one_of(step, models) or not needed.isdisjoint(step.writes):
            needed |= slots_used(step)
            kept.append(step)
    return kept[::-1]


class _Collector:
    def __init__(self, graph: Graph, wanted: Collection[str], folder: Path, room: int) -> None:
        self._graph = graph
        self._wanted = wanted
        self._folder = folder
        self._room = room
        self._steps = _leading_to(schedule(graph).steps, wanted)
        self._item = 0
        self.fed: dict[str, dict[Path, int]] = defaultdict(dict)  # By model: each sample, and its first item.
        self.answers: dict[Path, Path] = {}
        self.is_blocked = False

    def take(self, number: int, item: Item) -> None:
        self._item = number
        values = {slot: item[name] for name, slot in self._graph.inputs.items()}
        self._block(self._steps, {**values, **self._graph.constants})

    def _block(self, steps: Sequence[Step], values: dict[int, Any]) -> set[int]:
        """Gives the slots whose values wait for a model."""
        waiting: set[int] = set()
        for step in steps:
            if not waiting.isdisjoint(slots_used(step)):
                self.is_blocked |= _feeds_one_of(step, self._wanted)
                waiting.update(step.writes)
            elif all(map(values.get, step.guards)) and not self._step(step, values):
                waiting.update(step.writes)
            for slot in step.frees:
                values.pop(slot, None)
        return waiting

    def _step(self, step: Step, values: dict[int, Any]) -> bool:
        """Says whether its results are known."""
        if isinstance(step, Infer):
            return self._infer(step, values)
        if isinstance(step, Loop):
            return self._loop(step, values)
        assert isinstance(step, Call)
        args = [value_at(values, read) for read in step.args]
        named = {port: value_at(values, read) for port, read in step.named.items()}
        if step.takes_null or all(value is not None for value in (*args, *named.values())):
            held = sum(size_of(value) for value in values.values() if value is not None)
            if (cost := held + step.op.cost(*args, **named)) > self._room:
                raise InputError(f"{step.name} needs {format_size(cost)} for it, which is more than the budget leaves")
            values[step.output] = step.op.run(*args, **named)
        return True

    def _infer(self, step: Infer, values: dict[int, Any]) -> bool:
        given = {name: value_at(values, read) for name, read in step.inputs.items()}
        if any(value is None for value in given.values()):
            return True
        inputs: Tensors = {}
        entries = None
        digest = hashlib.sha256(step.model.encode())
        for name, port in self._graph.models[step.model].ports.items():
            tensor = as_tensor(given[name], port.type.dtype)
            kind = type_of(tensor)
            assert isinstance(kind, TensorType)
            port.require(kind, step.model, name)
            if port.batches:
                entries = len(tensor)
                size = next((gear for gear in port.batches if gear >= entries), port.batches[-1])
                tensor = np.resize(tensor, (size, *tensor.shape[1:]))
            inputs[name] = tensor
            digest.update(str(kind).encode())
            digest.update(tensor.data)
        path = self._folder / digest.hexdigest()[:32]
        if path not in self.fed[step.model]:
            self.fed[step.model][spool.write(path, inputs)] = self._item
        if path not in self.answers:
            return False
        outputs = spool.read(self.answers[path])
        for name, slot in step.outputs.items():
            values[slot] = outputs[name][:entries] if entries else outputs[name]
        return True

    def _loop(self, loop: Loop, values: dict[int, Any]) -> bool:
        if (elements := value_at(values, loop.over)) is None:
            return True
        gathered, is_known = [], True
        for element in spread(elements, _MOST_ELEMENTS):
            inner = {**values, loop.element: as_tensor(element, None) if isinstance(elements, np.ndarray) else element}
            waiting = self._block(loop.steps, inner)
            is_known &= waiting.isdisjoint(read.slot for read in loop.ends)
            if loop.keep is None or inner.get(loop.keep):
                gathered.append(value_at(inner, loop.result))
        values[loop.output] = gathered
        return is_known


def collect(
    graph: Graph, wanted: Collection[str], items: Mapping[str, Item], folder: Path, run: RunModel, room: int
) -> dict[str, Samples]:
    """`items` are by name. A model that none of them reaches is left out."""
    collector, faults = _Collector(graph, wanted, folder, room), {}
    while True:
        collector.is_blocked = False
        for number, (name, item) in enumerate(items.items()):
            try:
                if name not in faults:
                    collector.take(number, item)
            except OSError as error:
                raise cache.CacheError(error) from error
            except Exception as error:
                faults[name] = str(error) if isinstance(error, TightropeError) else f"{type(error).__name__}: {error}"
        trim_heap()
        unanswered = {model: [p for p in fed if p not in collector.answers] for model, fed in collector.fed.items()}
        if not (collector.is_blocked and any(unanswered.values())):
            break
        for model, paths in unanswered.items():
            if paths:
                outputs = run(model, paths)
                collector.answers |= {path: outputs / path.name for path in paths}
    if faults:
        name, fault = next(iter(faults.items()))
        if len(faults) == len(items):
            raise PipelineError(f"the pipeline can take none of the calibration files; {name}: {fault}")
        _log.warning("calibration skipped %d of %d files, such as %s: %s", len(faults), len(items), name, fault)
    return {model: _divided(collector.fed[model]) for model in wanted if collector.fed[model]}


def _divided(fed: Mapping[Path, int]) -> Samples:
    items = sorted(set(fed.values()))
    held_out = set(items[_HELD_OUT - 1 :: _HELD_OUT] if len(items) >= _LEAST_TO_HOLD_OUT else ())
    most = MOST_ITEMS // _HELD_OUT
    calibration = spread([path for path, item in fed.items() if item not in held_out], MOST_ITEMS - most)
    check = spread([path for path, item in fed.items() if item in held_out], most) or calibration
    names = [[path.name for path in paths] for paths in (calibration, check)]
    return Samples(tuple(calibration), tuple(check), cache.key_of(names))
