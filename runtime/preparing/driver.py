"""The one way in which a model is prepared, whatever its engine: cut, optimise, cache and measure.

It runs in a child whose memory is limited, and holds one part of the model at a time. Nothing is run to learn that it
is too large: shapes choose a probe that fits, and give the sizes for all other inputs. A part that cannot be optimised
within the limit is optimised less. The engine's own steps are described in backends/steps.py.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import onnx

from tightrope.runtime import cache
from tightrope.runtime.backends.measuring import guess_note
from tightrope.runtime.backends.steps import Measurement, OptimisedPart, Part, Steps, type_of_known
from tightrope.runtime.onnx.pieces import Cutter, Span
from tightrope.runtime.preparing.forced_sizes import forced_probes
from tightrope.runtime.preparing.growth import find_growth
from tightrope.runtime.preparing.passes import RealPass, known_inputs, trace_pass
from tightrope.runtime.preparing.probes import AxisGuess, DeclaredShape, axis_guesses
from tightrope.runtime.preparing.strips import cut_into_strips
from tightrope.runtime.system.child import (
    LEAST_ROOM_BYTES,
    ChildOutOfMemory,
    is_out_of_memory,
    own_room,
    spare_bytes,
)
from tightrope.runtime.system.libraries import drop_library_pages
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import ONNX_TEXT, Job, ModelFacts, Probe
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

_RECIPE_FILE = "recipe.json"
_SMALL_PROBE_BYTES = 32 * MiB  # Where sizes follow from shapes, a larger probe would only take longer.
_TENSORS_AT_ONCE = 3  # A run holds about this many tensors of the largest size.
_MOST_PROBES = 8


def prepare_with(ways: Sequence[Steps], *, may_be_frugal: bool = True) -> ModelFacts:
    """Prepare a job in the first of these ways that works. Ways after the first are other precisions to fall back to.

    Without `may_be_frugal`, a part that does not fit raises ChildOutOfMemory at once, for a caller that can cut it.
    """
    notes: list[str] = []
    for steps in ways:
        try:
            with _as_binary(steps.job) as job:
                return _cut_or_whole(steps, job, notes, may_be_frugal)
        except EngineError as error:
            if not _is_the_models_fault(error):
                raise
            if steps is ways[-1]:
                raise steps.error_type(f"{steps.job.file.label}: {error}") from None
            notes.append(f"{steps.job.settings.precision} fell back to the original precision: {error}")
    raise ValueError("there is no way to prepare the model")


def _is_the_models_fault(error: Exception) -> bool:
    return not isinstance(error, cache.CacheError | ChildOutOfMemory) and not is_out_of_memory(error)


@contextmanager
def _as_binary(job: Job) -> Iterator[Job]:
    """Ops that move onto a device come in ONNX's text syntax."""
    if job.file.path is None or job.file.path.suffix != ONNX_TEXT:
        yield job
        return
    with tempfile.TemporaryDirectory() as folder:
        parsed = Path(folder) / cache.MODEL_FILE
        onnx.save(onnx.parser.parse_model(job.file.path.read_text()), parsed)
        yield replace(job, file=replace(job.file, path=parsed))


def _cut_or_whole(steps: Steps, job: Job, earlier_notes: Sequence[str], may_be_frugal: bool) -> ModelFacts:
    notes = list(earlier_notes)
    whole_part = steps.own_format()
    if whole_part is not None:
        if job.segment_bytes:
            notes.append("not cut: only ONNX models can be")
        return _Preparation(steps, job, notes, may_be_frugal).of_own_format(whole_part)
    if job.segment_bytes and job.file.data is None:
        cutter = Cutter(job.file, job.segment_bytes, job.strips_for)
        job = _with_accepted_probes(steps, job, cutter)
        if job.strips_for is not None:
            cut_into_strips(steps, cutter, _guesses_for(job, cutter))
        spans = cutter.spans()
        if len(spans) > 1 or job.strips_for is not None:
            try:
                return _Preparation(steps, job, notes, may_be_frugal).of_onnx(cutter, spans)
            except (EngineError, ValueError) as error:
                if not _is_the_models_fault(error) or job.strips_for is not None:
                    raise
                notes.append(f"not cut: a segment failed ({error})")
        else:
            notes.append("not cut: no place between its layers divides its weights")
    cutter = Cutter(job.file, None)
    job = _with_accepted_probes(steps, job, cutter)
    spans = cutter.spans() if job.file.data is None else [cutter.as_given()]
    return _Preparation(steps, job, notes, may_be_frugal).of_onnx(cutter, spans)


def _with_accepted_probes(steps: Steps, job: Job, cutter: Cutter) -> Job:
    """Where the model takes no size that was guessed, plan for the sizes that its weights force instead."""
    model = cutter.skeleton.model

    def is_accepted(probes: Mapping[str, Probe]) -> bool:
        inputs = known_inputs(probes)
        return steps.infer_types(model, [inputs[name] for name in cutter.input_types]) is not None

    guesses = _guesses_for(job, cutter)
    if not any(axis.is_side for axis in guesses[0].axes) or any(map(is_accepted, _probes_to_try(guesses))):
        return job
    return replace(job, probes=forced_probes(model.graph, guesses[0], is_accepted) or job.probes)


class _Preparation:
    """One attempt to prepare a model, in given parts."""

    def __init__(self, steps: Steps, job: Job, notes: Sequence[str], may_be_frugal: bool) -> None:
        self._steps = steps
        self._job = job
        self._notes = list(notes)
        self._may_be_frugal = may_be_frugal
        self._parts: list[OptimisedPart] = []
        self._was_frugal = False
        self._graph: onnx.ModelProto | None = None
        self._inputs: Sequence[str] = ()

    def of_own_format(self, part: Part) -> ModelFacts:
        """Nothing is known of such a model's axes, so it is measured as planned and its sizes are scaled."""
        self._steps.begin(None)
        first = RealPass(self._steps, self._job.probes, spare_bytes())
        self._add(part, "1/1", first)
        return replace(self._facts(first, [AxisGuess(self._job.probes, ())], iter(())), growth=None)

    def of_onnx(self, cutter: Cutter, spans: Sequence[Span]) -> ModelFacts:
        self._graph, self._inputs = cutter.skeleton.model, list(cutter.input_types)
        self._steps.begin(self._graph)
        drop_library_pages()
        guesses = _guesses_for(self._job, cutter)
        candidates = self._candidates(guesses)
        first = next(candidates, None) or RealPass(self._steps, None)
        types = dict(cutter.input_types)
        outputs = frozenset(cutter.outputs)
        divided = frozenset(name for span in spans if span.strips for name in span.inputs)
        for number, span in enumerate(spans, 1):
            piece = cutter.piece(span, types)
            part = Part(piece, piece.digest, span.inputs, span.outputs, span.alive_after, outputs, span.strips, divided)
            measured = self._add(part, f"{number}/{len(spans)}", first)
            types.update(zip(span.outputs, measured.output_types, strict=True))
            del measured  # It holds the part's outputs, which the next part may free.
        return self._facts(first, guesses, candidates)

    def _infer_types(self, probes: Mapping[str, Probe]) -> dict[str, TensorType] | None:
        assert self._graph is not None
        inputs = known_inputs(probes)
        known = self._steps.infer_types(self._graph, [inputs[name] for name in self._inputs])
        return None if known is None else {name: type_of_known(tensor) for name, tensor in known.items()}

    def _candidates(self, guesses: Sequence[AxisGuess]) -> Iterator[RealPass]:
        """Give a pass for each size of input that the model may take and that may fit, the planned size first."""
        small = min(spare_bytes(), _SMALL_PROBE_BYTES) if self._steps.has_work_block else spare_bytes() // 2
        choices = _probes_to_try(guesses)
        is_any_accepted = False
        smallest: tuple[int, Mapping[str, Probe]] | None = None
        for probes in choices:
            types = self._infer_types(probes)
            if types is None:
                continue
            is_any_accepted = True
            sizes = [kind.nbytes for kind in types.values() if kind.is_concrete]
            expected = _TENSORS_AT_ONCE * max(sizes, default=0)
            if smallest is None or expected < smallest[0]:
                smallest = expected, probes
            if expected <= small and len(choices) > 1:
                yield RealPass(self._steps, probes, min(spare_bytes(), 3 * small // 2))
        if smallest is not None and smallest[0] <= spare_bytes():
            yield RealPass(self._steps, smallest[1], spare_bytes())
        if not is_any_accepted:  # Inference may only have met an operator that it does not know.
            for probes in choices:
                if _TENSORS_AT_ONCE * _total_bytes(probes) <= small or len(choices) == 1:
                    yield RealPass(self._steps, probes, spare_bytes())

    def _add(self, part: Part, position: str, probe: RealPass) -> Measurement:
        """Optimise and measure the next part. Each time that memory runs out, give something up and try again."""
        # Whether to check edits on the probe, whether to keep its tensors, and whether to be frugal.
        attempts = [(False, False, False), (False, False, True)]
        if probe.has_run:
            attempts[:0] = [(True, True, False), (False, True, False)]
        for checks, keeps_probe, frugal in attempts if self._may_be_frugal else attempts[:1]:
            if not keeps_probe:
                probe.stop()
            drop_library_pages()
            try:
                optimised = self._optimise(part, position, probe.arrays_for(part) if checks else None, frugal)
                measured = probe.measure(optimised)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                self._parts.append(optimised)
                return measured
            self._was_frugal = True
            trim_heap(0)
        room = own_room() or 0
        weights = sum(part.piece.weights.values()) if part.piece else 0
        needed = max(LEAST_ROOM_BYTES + 2 * weights, room + room // 4)
        raise ChildOutOfMemory(f"preparing {self._job.file.label}", room, needed)

    def _optimise(self, part: Part, position: str, arrays: Sequence[Array] | None, frugal: bool) -> OptimisedPart:
        steps, file = self._steps, self._job.file
        variant = steps.variant(part, arrays, frugal=frugal)
        key = cache.key_of(part.digest, steps.identity, variant)
        if file.data is not None:
            return OptimisedPart(part, key, file.data, steps.optimise(part, variant, arrays, None))
        with cache.building("segments", key, f"{file.label} {position} for {self._user()}") as draft:
            if draft:
                (draft / _RECIPE_FILE).write_text(json.dumps(steps.optimise(part, variant, arrays, draft)))
        folder = cache.folder_of("segments", key)
        return OptimisedPart(part, key, folder, json.loads((folder / _RECIPE_FILE).read_bytes()))

    def _user(self) -> str:
        return f"{self._job.settings.engine} on {self._job.settings.device}"

    def _first_to_run(self, first: RealPass, candidates: Iterator[RealPass]) -> RealPass | None:
        if first.finish(self._parts).has_run:
            return first
        for _, candidate in zip(range(_MOST_PROBES), candidates, strict=False):
            if candidate.finish(self._parts).has_run:
                return candidate
        return None

    def _facts(self, first: RealPass, guesses: Sequence[AxisGuess], candidates: Iterator[RealPass]) -> ModelFacts:
        """Sum up. The facts' own sizes are those for the planned inputs, whichever inputs really ran."""
        probe = self._first_to_run(first, candidates)
        findings = find_growth(self._steps, self._parts, guesses, probe)
        planned = {name: planned.type for name, planned in self._job.probes.items()}
        sizes = findings.growth.sizes_for(planned)
        measured = zip((probe or first).segments, sizes.scratch_bytes, sizes.carry_bytes, strict=True)
        segments = [replace(segment, scratch_bytes=scratch, carry_bytes=carry) for segment, scratch, carry in measured]
        if probe is None and not findings.is_derived:
            self._notes.append(guess_note(first.refusal or "they did not fit in the memory that preparing had"))
        if self._was_frugal:
            self._notes.append("it is less optimised than it could be, since preparing had little memory")
        facts = ModelFacts(
            tuple(segments),
            sizes.work_bytes,
            _total_bytes(self._job.probes),
            self._planned_outputs(probe),
            notes=tuple(self._notes),
            growth=findings.growth if findings.growth.axes or findings.growth.strips else None,
            frugal_room_bytes=own_room() if self._was_frugal else None,
        )
        if probe is not None and probe.probes is not None:
            scale = facts.probe_bytes / max(1, _total_bytes(probe.probes))
            facts = replace(facts, seconds=probe.seconds * scale, probed=probe.probes)
        facts = self._steps.finish(facts)
        return replace(facts, notes=tuple(dict.fromkeys(facts.notes)))

    def _planned_outputs(self, probe: RealPass | None) -> dict[str, TensorType]:
        """Give the outputs' types for the planned inputs, or else for those that ran."""
        names = sorted(self._parts[-1].part.model_outputs)
        planned = self._job.probes
        if probe is None or any(probe.types[name] != planned[name].type for name in planned):
            traced = trace_pass(self._steps, self._parts, planned)
            if traced is not None and all(traced.types[name].is_concrete for name in names):
                return {name: traced.types[name] for name in names}
        return {} if probe is None else {name: probe.types[name] for name in names}


def _guesses_for(job: Job, cutter: Cutter) -> list[AxisGuess]:
    return axis_guesses(job.probes, {name: _declared_shape(kind) for name, kind in cutter.input_types.items()})


def _declared_shape(kind: onnx.TypeProto) -> DeclaredShape | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return [axis.dim_value if axis.dim_value > 0 else axis.dim_param or None for axis in kind.tensor_type.shape.dim]


def _total_bytes(probes: Mapping[str, Probe]) -> int:
    return sum(probe.type.nbytes for probe in probes.values())


def _probes_to_try(guesses: Sequence[AxisGuess]) -> list[Mapping[str, Probe]]:
    """Give the planned inputs, then smaller ones, then longer ones, with no size twice."""
    smaller = [guess.probes_at(sizes) for guess in guesses for sizes in guess.smaller_sizes()]
    longer = [guess.probes_at(sizes) for guess in guesses for sizes in guess.longer_sizes()]
    by_types = {tuple(probe.type for probe in probes.values()): probes for probes in (*smaller, *longer)}
    return list(by_types.values())
