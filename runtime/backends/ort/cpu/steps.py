"""onnxruntime's own steps in preparing a model for the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from tightrope.runtime.backends.ort.cpu.allocations import trace_of
from tightrope.runtime.backends.ort.cpu.arena import ARENA
from tightrope.runtime.backends.ort.cpu.measure import (
    STRAY_BYTES,
    OpenSizes,
    arena_bytes_of,
    measure_opening,
    measure_run,
)
from tightrope.runtime.backends.ort.cpu.model import CpuRecipe
from tightrope.runtime.backends.ort.cpu.optimise import optimise, write_unoptimised
from tightrope.runtime.backends.ort.rewrites.tuning import Tuning, tuning_for
from tightrope.runtime.backends.ort.shapes import infer_tensors, settled_tensors
from tightrope.runtime.backends.steps import Known, Measurement, OptimisedPart, Part, ProbeFeed, Steps, Trace
from tightrope.runtime.cache import MODEL_FILE
from tightrope.runtime.system.child import is_out_of_memory
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFacts
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

_KERNEL_CODE_BYTES = 3 * MiB  # Pages of the library that real models touch and a trivial one does not.
_MOST_ARENA_BYTES = 32 * MiB  # Weights in the arena cannot be unloaded, so a cut model packs no more than this there.


@dataclass(frozen=True, slots=True)
class _Variant:
    optimize: str
    options: Sequence[tuple[str, Any]]
    tuning: Tuning
    is_frugal: bool


class CpuSteps(Steps):
    """Saves each part optimised, with weights that onnxruntime maps, and measures it inside the capped arena."""

    has_work_block = True

    def __init__(self, job: Job, identity: str) -> None:
        super().__init__(job, identity)
        self._blocked: set[str] = set()  # The tensors that parts leave in the blocked layout.
        self._opened: dict[str, OpenSizes] = {}  # By the part's key.
        self._settled: dict[str, frozenset[str]] = {}

    def begin(self, model: onnx.ModelProto | None) -> None:
        self._blocked.clear()
        self._opened.clear()
        ARENA.grant(None, STRAY_BYTES)

    def variant(self, part: Part, arrays: Sequence[Array] | None, *, frugal: bool) -> _Variant:
        assert part.piece
        settings = self.job.settings
        blocked = [index for index, name in enumerate(part.inputs) if name in self._blocked]
        plain = part.model_outputs | part.divided  # Strips are cut from, and put together in, the plain layout.
        inner = [index for index, name in enumerate(part.outputs) if name not in plain]
        tuning = tuning_for(part.piece, settings, None if part.strips else arrays, blocked, inner)
        return _Variant(settings.optimize, sorted(settings.options.items()), tuning, frugal)

    def optimise(
        self, part: Part, variant: _Variant, arrays: Sequence[Array] | None, folder: Path | None
    ) -> Mapping[str, Any]:
        assert part.piece
        settings = self.job.settings
        if folder is None:
            recipe = CpuRecipe(settings.optimize, drops_pages=False, note="`cache: false` leaves no file to map")
            if variant.is_frugal:
                recipe = replace(recipe, optimize="none", packs_weights=False)
        elif variant.is_frugal:
            recipe = write_unoptimised(part.piece, folder, variant.tuning)
        else:
            recipe = optimise(part.piece, folder, settings, arrays, variant.tuning)
        return asdict(recipe)

    def measure(self, optimised: OptimisedPart, feed: ProbeFeed | None) -> Measurement:
        opened = self._open(optimised)
        self._blocked.update(optimised.part.outputs[index] for index in opened.recipe.blocked_outputs)
        found, refusal = None, ""
        if feed is not None:
            try:
                found = measure_run(optimised.source, opened.recipe, self.job.settings, feed)
            except (EngineError, MemoryError) as error:
                refusal = "" if is_out_of_memory(error) else str(error)
        recipe, weight_bytes, fixed_bytes = opened.recipe, opened.weight_bytes, opened.fixed_bytes
        work_bytes, run = found or (0, None)
        if run and run.wrote_to_weights:
            recipe = replace(recipe, drops_pages=False, note="onnxruntime writes to its weights")
        if run and recipe.drops_pages:
            fixed_bytes += run.retained_bytes
        elif run:
            weight_bytes += run.retained_bytes
        segment = optimised.segment(
            weight_bytes=weight_bytes,
            fixed_bytes=fixed_bytes,
            open_bytes=opened.open_bytes,
            scratch_bytes=run.scratch_bytes if run else 0,
            mapped=recipe.drops_pages,
            recipe=asdict(recipe),
        )
        if run is None:
            return Measurement(segment, opened.output_types, refusal=refusal)
        return Measurement(segment, opened.output_types, run.outputs, work_bytes, run.seconds)

    def _open(self, optimised: OptimisedPart) -> OpenSizes:
        if optimised.key not in self._opened:
            assert optimised.part.piece
            source, settings, recipe = optimised.source, self.job.settings, CpuRecipe(**optimised.recipe)
            arena_bytes = arena_bytes_of(source, recipe, settings)
            packed_so_far = sum(opened.recipe.arena_bytes for opened in self._opened.values())
            if arena_bytes and self._opened and packed_so_far + arena_bytes > _MOST_ARENA_BYTES:
                recipe = replace(recipe, packs_weights=False)
                arena_bytes = arena_bytes_of(source, recipe, settings)
            weight_bytes = sum(optimised.part.piece.weights.values())
            recipe = replace(recipe, arena_bytes=arena_bytes)
            self._opened[optimised.key] = measure_opening(source, recipe, settings, weight_bytes)
        return self._opened[optimised.key]

    def infer_types(self, model: onnx.ModelProto, inputs: Sequence[Known]) -> Mapping[str, Known] | None:
        if self.job.file.data is not None:
            return {}  # Inference writes the graph to a file.
        return infer_tensors(model, inputs, self.job.settings.options)

    def trace(self, optimised: OptimisedPart, inputs: Sequence[Known]) -> Trace | None:
        if not isinstance(optimised.source, Path):
            return None
        model = onnx.load(optimised.source / MODEL_FILE, load_external_data=False)
        known = infer_tensors(model, inputs, self.job.settings.options)
        if known is None:
            return None
        if optimised.key not in self._settled:
            self._settled[optimised.key] = settled_tensors(model, self.job.settings.options)
        return trace_of(model.graph, known, self._settled[optimised.key])

    def finish(self, facts: ModelFacts) -> ModelFacts:
        notes = list(facts.notes)
        for segment in facts.segments:
            recipe = CpuRecipe(**segment.recipe)
            if not recipe.drops_pages:
                notes.append(f"not all mapped, so unloading closes it: {recipe.note}")
            if recipe.arena_bytes >= MiB:
                notes.append("not all mapped: onnxruntime keeps the packed weights of some kernels until it is closed")
            if not recipe.packs_weights and facts.frugal_room_bytes is None:
                notes.append("some of its weights are not packed, which is slower, so that they can be unloaded")
        if self.job.settings.precision in ("prefer_fp16", "fastest"):
            notes.append(f"{self.job.settings.precision} fell back to the original precision")
        facts = facts.with_more_work(STRAY_BYTES * len(facts.segments))
        is_on_disk = self.job.file.data is None
        return replace(facts, engine_bytes=_KERNEL_CODE_BYTES, notes=tuple(notes), can_use_strips=is_on_disk)
