"""Settles `int8`, `bf16` and `fastest` for the models on the CPU."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.openvino.engine import require_installed
from tightrope.runtime.backends.openvino.inspect import is_ir
from tightrope.runtime.backends.registry import DEFAULT_ENGINE
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.steps import BackendKey, Graph, ModelUse
from tightrope.runtime.preparing.precision.collecting import Item, collect
from tightrope.runtime.preparing.precision.spool import Samples
from tightrope.runtime.preparing.precision.trials import Bench, Trial, kind_of
from tightrope.runtime.preparing.precision.variants import OPENVINO, Variant
from tightrope.schemas.errors import EngineError, PipelineError, TightropeError
from tightrope.schemas.units import MiB

_OPENVINO_BYTES = 130 * MiB  # Its code, and what compiling takes besides the weights.
_WORTHWHILE = 1.1  # A smaller gain may be noise, and is no reason to change answers.


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """In the cache, since the system's folder for temporary files may be memory."""
    parent = cache.folder_of("samples", "any").parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise cache.CacheError(error) from error


def choose(
    graph: Graph,
    wanted: Mapping[str, str],
    defaults: ModelDefaults,
    backend_for: Callable[[BackendKey], Backend],
    items: Mapping[str, Item],
    room: Callable[[], int],
) -> dict[str, Variant]:
    """`wanted` gives precisions by model; in `graph` those models are at their original one."""
    weights = sum(use.source.signature.weight_bytes for use in graph.models.values())
    with _scratch_folder() as scratch:
        bench = Bench(graph, defaults, backend_for, scratch)
        samples = collect(graph, wanted, items, scratch, bench.outputs_of, room()) if items else {}
        chosen = {}
        for model, precision in wanted.items():
            own = samples.get(model) or bench.made_up_samples(model)
            # Reopening is slow there, so OpenVINO pays only if nothing is ever unloaded.
            has_room = room() >= _OPENVINO_BYTES + weights
            chooser = _Chooser(bench, model, graph.models[model], own, bool(items), has_room)
            chosen[model] = chooser.fastest() if precision == "fastest" else chooser.exactly(precision)
        return chosen


@dataclass(frozen=True, slots=True)
class _Chooser:
    bench: Bench
    model: str
    use: ModelUse
    samples: Samples
    has_items: bool
    has_room_for_openvino: bool

    @property
    def _evidence(self) -> str:
        if not self.samples.calibration:
            return "a made-up input" + ("" if self.has_items else " (--calibrate FOLDER gives real ones)")
        is_unseen = self.samples.check != self.samples.calibration
        which = "samples that calibration did not see" if is_unseen else "calibration samples"
        return f"{len(self.samples.check)} {which}"

    def _variant(self, precision: str, engine: str) -> Variant:
        use = self.use
        if engine == OPENVINO:
            require_installed()
        if precision != "int8":
            return Variant(engine, precision)
        if is_ir(use.source.file):
            raise PipelineError("only ONNX models can be quantised")
        if use.source.file.path is None:
            raise PipelineError("its quantised copy would go on the disk, which `cache: false` forbids")
        kind = kind_of(use)
        if kind.is_quantised:
            return Variant(engine, "int8", notes=("it is quantised already",))
        if kind.is_convolutional and self.has_items and not self.samples.calibration:
            raise PipelineError("none of the calibration files reaches it; add some that do")
        if kind.is_convolutional and not self.samples.calibration:
            raise PipelineError(
                "convolutions need calibration; give --calibrate FOLDER, with a few dozen typical inputs"
            )
        method = f"calibrated on {len(self.samples.calibration)} samples" if kind.is_convolutional else "dynamic"
        return Variant(engine, "int8", self.bench.quantised(self.model, self.samples), (f"int8 is {method}",))

    def exactly(self, precision: str) -> Variant:
        engine = self.use.spec.engine or (OPENVINO if precision == "bf16" else self.use.source.engine)
        cannot = f"model {self.model!r} cannot run in {precision}"
        try:
            variant = self._variant(precision, engine)
            if precision == "int8" and not variant.int8_key:
                return variant
            agreement = self.bench.trial(self.model, variant, self.samples).agreement
        except cache.CacheError:
            raise
        except (PipelineError, EngineError) as error:
            raise type(error)(f"{cannot}: {error}") from None
        report = f"compared with the original on {self._evidence}: {agreement}"
        if agreement.is_broken:
            raise PipelineError(f"{cannot}, which breaks it ({report}); use `original` or `fastest` for it")
        return replace(variant, notes=(*variant.notes, report))

    def _candidates(self) -> list[tuple[str, str]]:
        own = self.use.source.engine
        every = [("int8", own), ("bf16", OPENVINO), *([("original", OPENVINO)] if own == DEFAULT_ENGINE else [])]
        return [(precision, engine) for precision, engine in every if self.use.spec.engine in (None, engine)]

    def _tried(self, precision: str, engine: str) -> tuple[Variant, Trial]:
        if engine == OPENVINO != self.use.source.engine:
            require_installed()
            if not self.has_room_for_openvino:
                raise PipelineError("the budget cannot keep that engine and all the weights loaded")
        variant = self._variant(precision, engine)
        if precision == "int8" and not variant.int8_key:
            raise PipelineError(*variant.notes)
        return variant, self.bench.trial(self.model, variant, self.samples)

    def fastest(self) -> Variant:
        best, best_gain, lines = Variant(self.use.source.engine, "original"), _WORTHWHILE, []
        for precision, engine in self._candidates():
            try:
                variant, trial = self._tried(precision, engine)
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
        headline = f"fastest chose {best}, measured on {self._evidence}"
        if best_gain == _WORTHWHILE:
            headline = f"fastest fell back to the original: nothing else was both faster and close on {self._evidence}"
        return replace(best, notes=(headline, *best.notes, *lines))
