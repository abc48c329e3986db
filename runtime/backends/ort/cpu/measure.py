"""What a prepared segment really takes. Estimates from shapes are too far out to promise a budget on."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import TypeProto

from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller, peak_growth
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.cpu.arena import ARENA
from tightrope.runtime.backends.ort.cpu.model import CpuModel, Recipe
from tightrope.runtime.cache import WEIGHTS_FILE
from tightrope.runtime.onnx.inspect import type_of_output
from tightrope.runtime.system.memory import status_bytes, trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Settings
from tightrope.schemas.units import GiB, KiB, MiB
from tightrope.schemas.values import Array

_SESSION_BYTES = 96 * KiB  # What a session gathers once it has run.
_MOST_WORK = 1024 * GiB
_HALVINGS = 3


@dataclass(frozen=True, slots=True)
class Footprint:
    recipe: Recipe
    weight_bytes: int
    fixed_bytes: int
    open_bytes: int
    output_types: list[TypeProto]


@dataclass(frozen=True, slots=True)
class Trial:
    outputs: list[Array]
    seconds: float
    scratch_bytes: int
    wrote_to_weights: bool


def footprint(source: Path | bytes, recipe: Recipe, settings: Settings, weight_bytes: int) -> Footprint:
    trim_heap()
    before = status_bytes("RssAnon")
    with closing(CpuModel(source, recipe, 1, settings.options, weight_bytes)) as model:
        with peak_growth() as growth:
            model.load()
        heap = max(0, status_bytes("RssAnon") - before) + _SESSION_BYTES
        mapped = sum(end - start for start, end in model.ranges)
        types = list(map(type_of_output, model.session.get_outputs()))
    if not mapping.can_drop_pages():
        recipe = replace(recipe, drops_pages=False, note="this system cannot drop mapped pages")
        heap = max(heap, weight_bytes)
    elif not recipe.in_arena or heap > max(2 * MiB, mapped // 2):
        recipe = replace(recipe, drops_pages=False, note=recipe.note or "onnxruntime copies these weights")
    opening = max(0, growth() - mapped - heap)
    if recipe.drops_pages:
        return Footprint(recipe, mapped, heap, opening, types)
    return Footprint(recipe, mapped + heap, _SESSION_BYTES, opening, types)


def _trial(source: Path | bytes, recipe: Recipe, settings: Settings, feed: Sequence[Array], work: int) -> Trial | None:
    ARENA.grant(None, work)
    with closing(CpuModel(source, recipe, 1, settings.options)) as model:
        model.load()
        try:
            with peak_growth() as growth:
                started = time.perf_counter()
                outputs = model.run(feed, NoBudgetCaller())
                seconds = time.perf_counter() - started
        except WorkExceeded:
            return None
        wrote = isinstance(source, Path) and model.ranges and mapping.written_bytes(source / WEIGHTS_FILE)
    return Trial(outputs, seconds, 0 if recipe.in_arena else growth() * 5 // 4, bool(wrote))


def least_work(
    source: Path | bytes, recipe: Recipe, settings: Settings, feed: Sequence[Array], at_least: int
) -> tuple[int, Trial]:
    """An arena size at which the probe ran: `at_least` if that does, or else within an eighth of the smallest."""
    low = high = at_least
    while (trial := _trial(source, recipe, settings, feed, high)) is None:
        if high > _MOST_WORK:
            raise EngineError("it asks for more work memory than any machine has")
        low, high = high, 2 * high
    for _ in range(_HALVINGS if low < high else 0):
        middle = (low + high) // 2
        low, high = (low, middle) if _trial(source, recipe, settings, feed, middle) else (middle, high)
    return high, trial
