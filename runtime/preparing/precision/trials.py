"""Tries a model in another precision or on another engine, in child processes. Results are kept by content."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.identity import cpu_identity, package_identity
from tightrope.runtime.backends.measuring import example_inputs
from tightrope.runtime.backends.table import BackendTable
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.steps import SEGMENT_BYTES, Call, Cut, Graph, Infer, ModelUse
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
from tightrope.runtime.system.child import ChildOutOfMemory, call_in_child
from tightrope.schemas.errors import EngineError, PipelineError
from tightrope.schemas.facts import Job, ModelFile, Probe
from tightrope.schemas.units import MiB

_LEAST_SEGMENT_BYTES = MiB
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class LayerKinds:
    """What the layers of an ONNX model mean for quantising it."""

    is_quantised: bool
    is_convolutional: bool


@dataclass(frozen=True, slots=True)
class TrialResult:
    """A variant's speed and outputs, beside the original's."""

    seconds: float  # For one sample, on one core.
    original_seconds: float
    agreement: Agreement


def _read_layer_kinds(file: ModelFile) -> LayerKinds:
    from tightrope.runtime.onnx.skeleton import Skeleton
    from tightrope.runtime.preparing.precision import layers

    graph = Skeleton(file).model.graph
    return LayerKinds(layers.is_quantised(graph), layers.is_convolutional(graph))


def layer_kinds(use: ModelUse) -> LayerKinds:
    """Read an ONNX model's graph in a child, unless the answer is in the cache."""
    file = use.source.file
    memo = Memo("kinds", content_digest(use.source), file.label, LayerKinds)
    return memo.read() or memo.compute(f"reading {file.label}", _read_layer_kinds, file)


def _quantise(file: ModelFile, key: str, samples: Sequence[Path], segment_bytes: int, scratch: Path) -> None:
    from tightrope.runtime.preparing.precision.quantising import quantise

    quantise(file, key, samples, segment_bytes, scratch)


class TrialRunner:
    """A trial runner makes and tries variants of the models in `graph`. It keeps their outputs in `scratch`."""

    def __init__(self, graph: Graph, defaults: ModelDefaults, scratch: Path) -> None:
        self._graph = graph
        self._defaults = defaults
        self._backends = BackendTable()  # None is started here: the children make their own.
        self._scratch = scratch
        self._originals: dict[str, tuple[Path, float]] = {}  # By model: the folder of its outputs, and its time.

    @cached_property
    def _probes(self) -> dict[str, Mapping[str, Probe]]:
        """These are the probes that planning will ask for, so what is prepared here serves there too."""
        return declared_probes(self._graph)

    def made_up_samples(self, model: str) -> Samples:
        """Give one made-up input for a model that has no real ones."""
        digest = cache.key_of({name: asdict(probe) for name, probe in self._probes[model].items()})
        try:
            path = spool.write(self._scratch / digest, example_inputs(self._probes[model]))
        except OSError as error:
            raise cache.CacheError(error) from error
        return Samples((), (path,), digest)

    def _job(self, model: str, use: ModelUse) -> Job:
        settings = placement_on("cpu", model, use, self._defaults, self._backends).settings
        return job_for(use, settings, self._probes[model], Cut.ALL)

    def _run(self, model: str, use: ModelUse, paths: Sequence[Path]) -> tuple[Path, float]:
        """Prepare a model and run the samples. Give the folder of their outputs, and the seconds for one."""
        job, digest = self._job(model, use), content_digest(use.source)
        backend = self._backends[job.settings.engine, job.settings.device]
        facts = facts_of(backend, job, digest)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        arguments = (type(backend), job, facts, tuple(use.source.signature.outputs), paths, folder)
        if not backend.needs_child:
            return folder, run_samples(*arguments)
        return folder, call_in_child(f"running {job.file.label}", run_samples, *arguments)

    def quantise(self, model: str, samples: Samples) -> str:
        """Give the key of the model's int8 copy, which is made unless the cache has it."""
        use = self._graph.models[model]
        calibration = samples.calibration if layer_kinds(use).is_convolutional else ()
        tools = (package_identity("onnxruntime"), cpu_identity())
        key = cache.key_of(content_digest(use.source), samples.digest if calibration else None, tools)
        doing = f"quantising {use.source.file.label}"
        segment_bytes = SEGMENT_BYTES
        while not cache.find("int8", key):  # Nothing holds the entry between the child's end and this.
            _log.info("%s (once; it is kept in the cache)", doing)
            try:
                call_in_child(doing, _quantise, use.source.file, key, calibration, segment_bytes, self._scratch)
            except ChildOutOfMemory:
                segment_bytes //= 2
                if segment_bytes < _LEAST_SEGMENT_BYTES:
                    raise
        return key

    def trial(self, model: str, variant: Variant, samples: Samples) -> TrialResult:
        """Run a variant and the original on the samples that are for checking, unless the cache has the result."""
        original = self._graph.models[model]
        use = as_variant(self._graph, self._defaults, model, variant)
        scores = self._scores_of(model) if samples.calibration else None
        engines = [self._backends[tried.source.engine, "cpu"].identity() for tried in (original, use)]
        asked = (asdict(self._job(model, use).settings), variant.int8_key, samples.digest, scores, engines)
        memo = Memo("trials", cache.key_of(content_digest(original.source), *asked), use.source.file.label, TrialResult)
        if trial := memo.read():
            return trial
        expected, original_seconds = self._run_original(model, samples)
        got, seconds = self._run(model, use, samples.check)
        pairs = ((spool.read(expected / path.name), spool.read(got / path.name)) for path in samples.check)
        return memo.keep(TrialResult(seconds, original_seconds, compare(pairs, scores)))

    def _run_original(self, model: str, samples: Samples) -> tuple[Path, float]:
        if model not in self._originals:
            try:
                self._originals[model] = self._run(model, self._graph.models[model], samples.check)
            except (cache.CacheError, ChildOutOfMemory):
                raise
            except EngineError as error:
                hint = "" if samples.calibration else "; give real inputs with --calibrate FOLDER"
                raise PipelineError(
                    f"the original did not run, so there is nothing to compare with ({error}){hint}"
                ) from None
        return self._originals[model]

    def _scores_of(self, model: str) -> str | None:
        """Give the name of the output that the pipeline ranks classes by, if there is one."""
        from tightrope.nodes.ops.softmax import Softmax
        from tightrope.nodes.ops.top_k import TopK

        steps = list(walk(self._graph.steps))
        rankers = (step for step in steps if isinstance(step, Call) and isinstance(step.op, TopK | Softmax))
        ranked = {read.slot for step in rankers for read in step.reads}
        runs = (step for step in steps if isinstance(step, Infer) and step.model == model)
        return next((name for step in runs for name, slot in step.outputs.items() if slot in ranked), None)
