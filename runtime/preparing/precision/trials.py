"""Tries a model in another precision or on another engine, in child processes. Results are kept by content."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend
from tightrope.runtime.backends.identity import cpu_identity, package_identity
from tightrope.runtime.backends.measuring import example_inputs
from tightrope.runtime.backends.registry import backend_class
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.steps import SEGMENT_BYTES, BackendKey, Call, Cut, Graph, Infer, ModelUse
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.memo import Memo
from tightrope.runtime.models.sources import content_digest
from tightrope.runtime.planning.estimate import declared_probes
from tightrope.runtime.preparing.device_probe import placement_on
from tightrope.runtime.preparing.facts import facts_of
from tightrope.runtime.preparing.jobs import job_for
from tightrope.runtime.preparing.precision import spool
from tightrope.runtime.preparing.precision.agreement import Agreement, compare
from tightrope.runtime.preparing.precision.running import run_samples
from tightrope.runtime.preparing.precision.spool import Samples
from tightrope.runtime.preparing.precision.variants import Variant, as_variant
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import EngineError, PipelineError
from tightrope.schemas.facts import Job, ModelFile, Probe

_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class Kind:
    is_quantised: bool
    is_convolutional: bool


@dataclass(frozen=True, slots=True)
class Trial:
    seconds: float  # For one sample, on one core.
    original_seconds: float
    agreement: Agreement


def _kind_of(file: ModelFile) -> Kind:
    from tightrope.runtime.onnx.skeleton import Skeleton
    from tightrope.runtime.preparing.precision import layers

    graph = Skeleton(file).model.graph
    return Kind(layers.is_quantised(graph), layers.is_convolutional(graph))


def kind_of(use: ModelUse) -> Kind:
    file = use.source.file
    memo = Memo("kinds", content_digest(use.source), file.label, Kind)
    return memo.read() or memo.compute(f"reading {file.label}", _kind_of, file)


def _quantise(file: ModelFile, key: str, samples: Sequence[Path], scratch: Path) -> None:
    from tightrope.runtime.preparing.precision.quantising import quantise

    quantise(file, key, samples, SEGMENT_BYTES, scratch)


class Bench:
    """`graph` has the original models, and `scratch` lasts as long as this does."""

    def __init__(
        self, graph: Graph, defaults: ModelDefaults, backend_for: Callable[[BackendKey], Backend], scratch: Path
    ):
        self._graph = graph
        self._defaults = defaults
        self._backend_for = backend_for
        self._scratch = scratch
        self._originals: dict[str, tuple[Path, float]] = {}

    @cached_property
    def _probes(self) -> dict[str, Mapping[str, Probe]]:
        """The same that planning will ask for, so that what is prepared here serves there too."""
        return declared_probes(self._graph)

    def made_up_samples(self, model: str) -> Samples:
        digest = cache.key_of({name: asdict(probe) for name, probe in self._probes[model].items()})
        return Samples((), (spool.write(self._scratch / digest, example_inputs(self._probes[model])),), digest)

    def outputs_of(self, model: str, paths: Sequence[Path]) -> Path:
        return self._run(model, self._graph.models[model], paths)[0]

    def _job(self, model: str, use: ModelUse) -> Job:
        stated = use.spec.device or self._defaults.device or "auto"
        device = "cpu" if stated == "auto" else stated
        settings = placement_on(device, model, use, self._defaults, BackendTable()).settings
        return job_for(use, settings, self._probes[model], Cut.ALL)

    def _run(self, model: str, use: ModelUse, paths: Sequence[Path]) -> tuple[Path, float]:
        job, digest = self._job(model, use), content_digest(use.source)
        backend = self._backend_for((job.settings.engine, job.settings.device))
        facts = facts_of(backend, job, digest)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        arguments = (type(backend), job, facts, tuple(use.source.signature.outputs), paths, folder)
        if not backend.needs_child:
            return folder, run_samples(*arguments)
        return folder, call_in_child(f"running {job.file.label}", run_samples, *arguments)

    def quantised(self, model: str, samples: Samples) -> str:
        """The key of the int8 model in the cache."""
        use = self._graph.models[model]
        calibration = samples.calibration if kind_of(use).is_convolutional else ()
        tools = (package_identity("onnxruntime"), cpu_identity())
        key = cache.key_of(content_digest(use.source), calibration and samples.digest, tools)
        if not cache.find("int8", key):
            doing = f"quantising {use.source.file.label}"
            _log.info("%s (once; it is kept in the cache)", doing)
            call_in_child(doing, _quantise, use.source.file, key, calibration, self._scratch)
        return key

    def trial(self, model: str, variant: Variant, samples: Samples) -> Trial:
        original = self._graph.models[model]
        use = as_variant(self._graph, self._defaults, model, variant)
        scores = self._scores_of(model) if samples.calibration else None
        engines = [backend_class(each.source.engine)("cpu").identity() for each in (original, use)]
        asked = (asdict(self._job(model, use).settings), variant.int8_key, samples.digest, scores, engines)
        memo = Memo("trials", cache.key_of(content_digest(original.source), *asked), use.source.file.label, Trial)
        if trial := memo.read():
            return trial
        if model not in self._originals:
            try:
                self._originals[model] = self._run(model, original, samples.check)
            except cache.CacheError:
                raise
            except EngineError as error:
                hint = "" if samples.calibration else "; give real inputs with --calibrate FOLDER"
                raise PipelineError(
                    f"the original did not run, so there is nothing to compare with ({error}){hint}"
                ) from None
        (expected, original_seconds), (got, seconds) = self._originals[model], self._run(model, use, samples.check)
        pairs = ((spool.read(expected / path.name), spool.read(got / path.name)) for path in samples.check)
        return memo.keep(Trial(seconds, original_seconds, compare(pairs, scores)))

    def _scores_of(self, model: str) -> str | None:
        """The output that the pipeline ranks classes by."""
        from tightrope.nodes.ops.softmax import Softmax
        from tightrope.nodes.ops.top_k import TopK

        steps = list(walk(self._graph.steps))
        rankers = (step for step in steps if isinstance(step, Call) and isinstance(step.op, TopK | Softmax))
        ranked = {read.slot for step in rankers for read in step.reads}
        runs = (step for step in steps if isinstance(step, Infer) and step.model == model)
        return next((name for step in runs for name, slot in step.outputs.items() if slot in ranked), None)
