"""Chooses a variant for each model that asks for `int8`, `bf16` or `fastest`, by trying it against the original."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.openvino.engine import require_installed
from tightrope.runtime.backends.openvino.inspect import is_ir
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.graph.steps import ModelUse
from tightrope.runtime.preparing.precision.spool import Samples
from tightrope.runtime.preparing.precision.stage import PrecisionRequest
from tightrope.runtime.preparing.precision.trials import TrialResult, TrialRunner, layer_kinds
from tightrope.runtime.preparing.precision.variants import OPENVINO, Variant
from tightrope.runtime.system.child import LEAST_ROOM_BYTES, ChildOutOfMemory, room_for_child
from tightrope.schemas.errors import EngineError, PipelineError, TightropeError
from tightrope.schemas.units import MiB

_OPENVINO_BYTES = 130 * MiB  # Its code, and what compiling takes besides the weights.
_WORTHWHILE = 1.1  # A smaller gain may be noise, and is no reason to change answers.
_log = logging.getLogger("tightrope")


def choose_variants(
    request: PrecisionRequest, recorded: Mapping[str, Samples] | None, scratch: Path
) -> dict[str, Variant]:
    """Give a variant for each wanted model, or raise an error that says why one cannot be had.

    `recorded` has the inputs of each model that calibration reached, and is None if there was no calibration folder.
    """
    graph, room = request.graph, room_for_child()
    if room is not None and room < LEAST_ROOM_BYTES:
        _log.warning("settling the precision may pass the budget, this once; `tightrope prepare` can do it beforehand")
    # Reopening is slow in OpenVINO, so it pays only if nothing is ever unloaded.
    weight_bytes = sum(use.source.signature.weight_bytes for use in graph.models.values())
    has_room_for_openvino = room is None or room >= _OPENVINO_BYTES + weight_bytes
    runner = TrialRunner(graph, request.defaults, scratch)
    variants = {}
    for model, precision in request.wanted.items():
        samples = (recorded or {}).get(model) or runner.made_up_samples(model)
        chooser = _Chooser(runner, model, graph.models[model], samples, recorded is not None, has_room_for_openvino)
        variants[model] = chooser.fastest() if precision == "fastest" else chooser.exactly(precision)
    return variants


@dataclass(frozen=True, slots=True)
class _Chooser:
    runner: TrialRunner
    model: str
    use: ModelUse
    samples: Samples
    has_calibration_folder: bool
    has_room_for_openvino: bool

    def exactly(self, precision: str) -> Variant:
        """Give the model in this precision, unless that cannot be had or breaks it."""
        engine = self.use.spec.engine or (OPENVINO if precision == "bf16" else self.use.source.engine)
        cannot = f"model {self.model!r} cannot run in {precision}"
        try:
            variant = self._make_variant(precision, engine)
            if precision == "int8" and not variant.int8_key:
                return variant
            agreement = self.runner.trial(self.model, variant, self.samples).agreement
        except (cache.CacheError, ChildOutOfMemory):
            raise
        except PipelineError as error:
            raise PipelineError(f"{cannot}: {error}") from None
        except EngineError as error:
            raise EngineError(f"{cannot}: {error}") from None
        report = f"compared with the original on {self._evidence()}: {agreement}"
        if agreement.is_broken:
            raise PipelineError(f"{cannot}, which breaks it ({report}); use `original` or `fastest` for it")
        return replace(variant, notes=(*variant.notes, report))

    def fastest(self) -> Variant:
        """Give the fastest variant that is close to the original, or else the original. Its notes list all tried."""
        best, best_gain, lines = Variant(self.use.source.engine, "original"), _WORTHWHILE, []
        for precision, engine in self._candidates():
            try:
                variant, trial = self._try(precision, engine)
            except cache.CacheError:
                raise
            except TightropeError as error:
                lines.append(f"{precision} on {engine} was left out: {error}")
                continue
            gain = trial.original_seconds / max(trial.seconds, 1e-9)
            verdict = "" if trial.agreement.is_close else ", which is too far from the original"
            lines.append(f"{variant} has {gain:.2f} times the original's speed; {trial.agreement}{verdict}")
            if trial.agreement.is_close and gain > best_gain:
                best, best_gain = variant, gain
        evidence = self._evidence()
        headline = f"fastest chose {best}, measured on {evidence}"
        if best_gain == _WORTHWHILE:
            headline = f"fastest fell back to the original: nothing else was both faster and close on {evidence}"
        return replace(best, notes=(headline, *best.notes, *lines))

    def _candidates(self) -> list[tuple[str, str]]:
        own_engine = self.use.source.engine
        candidates = [("int8", own_engine), ("bf16", OPENVINO)]
        if own_engine == DEFAULT_ENGINE:
            candidates.append(("original", OPENVINO))
        return [(precision, engine) for precision, engine in candidates if self.use.spec.engine in (None, engine)]

    def _try(self, precision: str, engine: str) -> tuple[Variant, TrialResult]:
        if engine == OPENVINO and self.use.source.engine != OPENVINO:
            require_installed()
            if not self.has_room_for_openvino:
                raise PipelineError("the budget cannot keep that engine and all the weights loaded")
        variant = self._make_variant(precision, engine)
        if precision == "int8" and not variant.int8_key:
            raise PipelineError(*variant.notes)
        return variant, self.runner.trial(self.model, variant, self.samples)

    def _make_variant(self, precision: str, engine: str) -> Variant:
        if engine == OPENVINO:
            require_installed()
        if precision != "int8":
            return Variant(engine, precision)
        if is_ir(self.use.source.file):
            raise PipelineError("only ONNX models can be quantised")
        if self.use.source.file.path is None:
            raise PipelineError("its quantised copy would go on the disk, which `cache: false` forbids")
        kinds = layer_kinds(self.use)
        if kinds.is_quantised:
            return Variant(engine, "int8", notes=("it is quantised already",))
        if kinds.is_convolutional and not self.samples.calibration:
            if self.has_calibration_folder:
                raise PipelineError("none of the calibration files reaches it; add some that do")
            raise PipelineError(
                "convolutions need calibration; give --calibrate FOLDER, with a few dozen typical inputs"
            )
        method = f"calibrated on {len(self.samples.calibration)} samples" if kinds.is_convolutional else "dynamic"
        return Variant(engine, "int8", self.runner.quantise(self.model, self.samples), (f"int8 is {method}",))

    def _evidence(self) -> str:
        """Say what the comparison was made on."""
        if not self.samples.calibration:
            hint = "" if self.has_calibration_folder else " (--calibrate FOLDER gives real ones)"
            return f"a made-up input{hint}"
        if self.samples.check == self.samples.calibration:
            return f"{len(self.samples.check)} calibration samples"
        return f"{len(self.samples.check)} samples that calibration did not see"
