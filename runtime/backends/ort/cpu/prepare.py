"""Prepares an ONNX model for the CPU, one segment at a time, so that only one is ever in memory."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.measuring import ProbeRun
from tightrope.runtime.backends.ort.cpu.arena import ARENA
from tightrope.runtime.backends.ort.cpu.measure import footprint, least_work
from tightrope.runtime.backends.ort.cpu.model import Recipe
from tightrope.runtime.backends.ort.cpu.optimise import STRAY_BYTES, optimise, with_arena_checked
from tightrope.runtime.backends.ort.rewrites.tuning import Tuning, tuning_for
from tightrope.runtime.onnx.pieces import Cutter, Piece, Span
from tightrope.runtime.system.child import shed_library_pages
from tightrope.schemas.errors import EngineError, PipelineError
from tightrope.schemas.facts import Job, ModelFacts, Segment
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

_KERNEL_CODE_BYTES = 3 * MiB  # Pages of the library that real models touch and a trivial one does not.
_LEAST_WORK = 256 * KiB
_UNMEASURED_WORK = 8 * MiB


class _Preparation:
    def __init__(self, job: Job, identity: str, cutter: Cutter) -> None:
        self._job = job
        self._identity = identity
        self._cutter = cutter
        self._types = dict(cutter.input_types)
        self._probe = ProbeRun(job.probes)
        self._blocked: set[str] = set()  # The tensors that segments leave in the blocked layout.
        self._work = _LEAST_WORK
        self._notes: list[str] = []

    def facts(self, spans: list[Span], note: str = "") -> ModelFacts:
        ARENA.grant(None, self._work)
        shed_library_pages()
        segments = tuple(self._segment(span, f"{index}/{len(spans)}") for index, span in enumerate(spans, 1))
        work = max(self._work, _UNMEASURED_WORK if self._probe.failure else 0) + STRAY_BYTES * len(segments)
        return self._probe.facts(segments, (note, *self._notes), work_bytes=work, engine_bytes=_KERNEL_CODE_BYTES)

    def _tuning(self, piece: Piece, span: Span, feed: list[Array] | None) -> Tuning:
        blocked = [index for index, name in enumerate(span.inputs) if name in self._blocked]
        inner = [index for index, name in enumerate(span.outputs) if name not in self._cutter.outputs]
        return tuning_for(piece, self._job.settings, feed, blocked, inner)

    def _build(
        self, piece: Piece, key: str, part: str, feed: list[Array] | None, tuning: Tuning
    ) -> tuple[Path | bytes, Recipe]:
        file, settings = self._job.file, self._job.settings
        if file.data is not None:
            private = Recipe(settings.optimize, drops_pages=False, note="`cache: false` leaves no file to map")
            return file.data, with_arena_checked(file.data, private, settings)
        with cache.building("segments", key, f"{file.label} {part}") as draft:
            if draft:
                (draft / "recipe.json").write_text(json.dumps(asdict(optimise(piece, draft, settings, feed, tuning))))
        folder = cache.folder_of("segments", key)
        return folder, Recipe(**json.loads((folder / "recipe.json").read_bytes()))

    def _segment(self, span: Span, part: str) -> Segment:
        settings = self._job.settings
        piece = self._cutter.piece(span, self._types)
        feed = self._probe.feed(span.inputs)
        tuning = self._tuning(piece, span, feed)
        key = cache.key_of(piece.digest, self._identity, settings.optimize, settings.options, asdict(tuning))
        source, recipe = self._build(piece, key, part, feed, tuning)
        self._blocked.update(span.outputs[index] for index in recipe.blocked_outputs)
        ARENA.grant(None, self._work)
        size = footprint(source, recipe, settings, sum(piece.weights.values()))
        recipe, scratch = size.recipe, 0
        self._types |= zip(span.outputs, size.output_types, strict=True)
        if feed is not None:
            try:
                self._work, trial = least_work(source, recipe, settings, feed, self._work)
            except EngineError as error:
                self._probe.stop(error)
            else:
                self._probe.advance(zip(span.outputs, trial.outputs, strict=True), span.alive_after, trial.seconds)
                scratch = trial.scratch_bytes
                if trial.wrote_to_weights:
                    recipe = replace(recipe, drops_pages=False, note="onnxruntime writes to its weights")
        if not recipe.drops_pages:
            self._notes.append(f"not all mapped, so unloading closes it: {recipe.note}")
        return Segment(
            key,
            span.inputs,
            span.outputs,
            weight_bytes=size.weight_bytes,
            fixed_bytes=size.fixed_bytes,
            open_bytes=size.open_bytes,
            scratch_bytes=scratch,
            carry_bytes=self._probe.carry_bytes,
            mapped=recipe.drops_pages,
            cached=isinstance(source, Path),
            recipe=asdict(recipe),
        )


def prepare_for_cpu(job: Job, identity: str) -> ModelFacts:
    note = ""
    if job.segment_bytes and job.file.data is None:
        cutter = Cutter(job.file, job.segment_bytes)
        spans = cutter.spans()
        if len(spans) == 1:
            note = "not cut: no place between its layers divides its weights"
        else:
            try:
                return _Preparation(job, identity, cutter).facts(spans)
            except cache.CacheError:
                raise
            except (EngineError, ValueError) as error:
                note = f"not cut: a segment failed ({error})"
    try:
        cutter = Cutter(job.file, None)
        whole = cutter.spans() if job.file.data is None else [cutter.as_given()]
        return _Preparation(job, identity, cutter).facts(whole, note)
    except cache.CacheError:
        raise
    except EngineError as error:
        raise PipelineError(f"{job.file.label}: {error}") from error
