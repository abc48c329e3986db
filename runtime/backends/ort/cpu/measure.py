"""Measures what a prepared segment really takes on the CPU: to open, to keep open, and to run."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import onnx
from onnx import TypeProto

from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.cpu.arena import ARENA
from tightrope.runtime.backends.ort.cpu.model import CpuModel, CpuRecipe
from tightrope.runtime.backends.steps import ProbeFeed
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.inspect import type_of_output
from tightrope.runtime.system.child import spare_bytes
from tightrope.runtime.system.memory import status_bytes, trim_heap
from tightrope.runtime.system.peaks import peak_growth
from tightrope.schemas.facts import Settings
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

T = TypeVar("T")

STRAY_BYTES = 16 * KiB  # What any session may keep in the arena.
_SESSION_BYTES = 96 * KiB  # What a session gathers once it has run.
_LEAST_WORK_BYTES = 256 * KiB
_NOISE_BYTES = 512 * KiB  # Resident memory moves by this much for no reason of a model's.
_PRECISION = 1 / 8


@dataclass(frozen=True, slots=True)
class OpenSizes:
    """What a segment takes when it is open. The sizes are those of a `Segment`."""

    recipe: CpuRecipe
    weight_bytes: int
    fixed_bytes: int
    open_bytes: int
    output_types: list[TypeProto]


@dataclass(frozen=True, slots=True)
class CpuRun:
    """A run that succeeded, and what it took outside the work block."""

    outputs: list[Array]
    seconds: float
    scratch_bytes: int
    retained_bytes: int  # What kernels allocated when they first ran, and then kept.
    wrote_to_weights: bool


class _DiscardingCaller(NoBudgetCaller):
    def copy_out(self, arrays: Sequence[Array]) -> list[Array]:
        return []


def least_size(attempt: Callable[[int], T | None], least: int, most: int) -> tuple[int, T] | None:
    """Find a size for which `attempt` gives a result: `least` if that does, or one within an eighth of the least."""
    if least > most:
        return None
    low = high = least
    growth = _PRECISION  # The first size is usually a good estimate, so the steps start small.
    while (result := attempt(high)) is None:
        if high >= most:
            return None
        low, high = high, min(most, int(high * (1 + growth)))
        growth = min(1.0, 3 * growth)
    while high - low > _PRECISION * low + 1:
        middle = (low + high) // 2
        if (smaller := attempt(middle)) is None:
            low = middle
        else:
            high, result = middle, smaller
    return high, result


def arena_bytes_of(source: Path | bytes, recipe: CpuRecipe, settings: Settings) -> int:
    """Give the room that the segment's kernels need in the arena for their packed weights. Most need none."""

    def opens_in(nbytes: int) -> bool | None:
        try:
            with closing(CpuModel(source, replace(recipe, arena_bytes=nbytes), 1, settings.options)) as model:
                model.load()
        except WorkExceeded:
            return None
        return True

    ARENA.grant(None, STRAY_BYTES)
    if opens_in(0):
        return 0
    found = least_size(opens_in, 4 * STRAY_BYTES, spare_bytes())
    if found is None:
        raise MemoryError
    return found[0] + STRAY_BYTES


def _declare_scalars(types: Sequence[TypeProto], model_file: Path) -> None:
    """A session gives one shape for a scalar and for an unknown rank, but the graph that it saved tells them apart.

    The next segment must know: onnxruntime refuses a Resize whose sizes are put together from inputs of unknown rank.
    """
    outputs = onnx.load(model_file, load_external_data=False).graph.output
    for kind, output in zip(types, outputs, strict=True):
        saved = output.type.tensor_type
        if saved.HasField("shape") and not saved.shape.dim:
            kind.tensor_type.shape.SetInParent()


def measure_opening(source: Path | bytes, recipe: CpuRecipe, settings: Settings, weight_bytes: int) -> OpenSizes:
    """Open the segment once, and decide from what that took whether unloading can just drop its pages."""
    ARENA.grant(None, _LEAST_WORK_BYTES)
    trim_heap()
    before = status_bytes("RssAnon")
    with closing(CpuModel(source, recipe, 1, settings.options, weight_bytes)) as model:
        with peak_growth() as growth:
            model.load()
        anonymous = max(0, status_bytes("RssAnon") - before)
        mapped = sum(end - start for start, end in model.ranges)
        types = [type_of_output(output) for output in model.session.get_outputs()]
    if isinstance(source, Path):
        _declare_scalars(types, source / MODEL_FILE)
    # The search for `arena_bytes` leaves up to an eighth of it untouched, which runs may then use.
    heap = max(0, anonymous - int(recipe.arena_bytes / (1 + _PRECISION))) + _SESSION_BYTES
    if not mapping.can_drop_pages():
        recipe = replace(recipe, drops_pages=False, note="this system cannot drop mapped pages")
        heap = max(heap, weight_bytes)
        anonymous = max(anonymous, weight_bytes)  # They are in `heap`, so opening must not count them again.
    elif heap > max(2 * MiB, (mapped + recipe.arena_bytes) // 2):
        recipe = replace(recipe, drops_pages=False, note=recipe.note or "onnxruntime copies these weights")
    opening = max(0, growth() - mapped - anonymous)
    if recipe.drops_pages:
        return OpenSizes(recipe, mapped, recipe.arena_bytes + heap, opening, types)
    return OpenSizes(recipe, mapped + heap, recipe.arena_bytes + _SESSION_BYTES, opening, types)


def measure_run(
    source: Path | bytes, recipe: CpuRecipe, settings: Settings, feed: ProbeFeed
) -> tuple[int, CpuRun] | None:
    """Give a size of the work block in which the feed ran, and that run, or None if it needs more than is allowed."""

    def fits_in(work_bytes: int) -> bool | None:
        ARENA.grant(None, work_bytes)
        with closing(CpuModel(source, recipe, 1, settings.options)) as model:
            try:
                runs[:] = [_run_twice(model, source, feed.arrays)]
            except WorkExceeded:
                return None
        return True

    runs: list[CpuRun] = []  # The latest that succeeded.
    try:
        found = least_size(fits_in, max(feed.least_work_bytes, _LEAST_WORK_BYTES), feed.most_work_bytes)
    finally:
        ARENA.grant(None, _LEAST_WORK_BYTES)
    return None if found is None else (found[0], runs[0])


def _run_twice(model: CpuModel, source: Path | bytes, arrays: Sequence[Array]) -> CpuRun:
    """The first run touches the work block and the kernels' code, so what the second adds is outside the block."""
    model.load()
    loaded = status_bytes("RssAnon")
    model.run(arrays, _DiscardingCaller())
    with peak_growth() as growth:
        started = time.perf_counter()
        outputs = model.run(arrays, NoBudgetCaller())
        seconds = time.perf_counter() - started
    output_bytes = sum(output.nbytes for output in outputs)
    ARENA.release()
    retained = status_bytes("RssAnon") - loaded - output_bytes
    scratch = growth() - output_bytes
    wrote = isinstance(source, Path) and model.ranges and mapping.written_bytes(source / WEIGHTS_FILE)
    return CpuRun(outputs, seconds, _above_noise(scratch), _above_noise(retained), bool(wrote))


def _above_noise(nbytes: int) -> int:
    return nbytes * 9 // 8 if nbytes > _NOISE_BYTES else 0
