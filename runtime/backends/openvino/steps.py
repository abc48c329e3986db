"""OpenVINO's own steps in preparing a model. Each part is kept in OpenVINO's own format."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, TypeProto, helper

from tightrope.runtime import cache
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.openvino.engine import cause_of, core, has_bf16, ov
from tightrope.runtime.backends.openvino.inspect import is_ir, names_of
from tightrope.runtime.backends.openvino.model import MODEL_STEM, STREAMS, CompiledModel, CompileRecipe, reshape
from tightrope.runtime.backends.steps import Known, Measurement, OptimisedPart, Part, ProbeFeed, Steps
from tightrope.runtime.onnx.inspect import inferred_types
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, resident_bytes, status_bytes, trim_heap, usable_cores
from tightrope.runtime.system.peaks import peak_growth
from tightrope.schemas.errors import EngineError, TightropeError
from tightrope.schemas.facts import Job, ModelFacts
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

_MODEL_BYTES = 256 * KiB
_UNMEASURED_BYTES = 8 * MiB
_ENGINE_MARGIN_BYTES = 3 * MiB
_ROUNDS = 2  # A stream takes its buffers on its first run, and which stream gets a run is up to chance.
_ANY_SIZE = [0, -1]

_Bounds = list[list[int]] | None  # The least and greatest size of each axis, or None if even the rank varies.


class OpenVinoSteps(Steps):
    """OpenVINO keeps a run's buffers with the compiled model, so they count with its weights, for every stream."""

    def __init__(self, job: Job, identity: str) -> None:
        super().__init__(job, identity)
        label, precision = job.file.label, job.settings.precision
        if precision in ("fp16", "int8"):
            raise EngineError(f"OpenVINO cannot run {label} in {precision} on the CPU; use `original` or `bf16`")
        if precision == "bf16" and not has_bf16():
            raise EngineError(f"{label} cannot run in bf16, since this CPU has no bf16 instructions; use `fastest`")
        core()
        self._streams = int(job.settings.options.get(STREAMS) or usable_cores())
        self._bounds: dict[str, _Bounds] = {}
        self._started_bytes = resident_bytes()
        self._engine_bytes = 0

    def own_format(self) -> Part | None:
        path = self.job.file.path
        if path is None or not is_ir(self.job.file):
            return None
        with _engine_errors():
            model = core().read_model(path)
        inputs, outputs = names_of(model.inputs, "input"), names_of(model.outputs, "output")
        files = [file for file in (path, path.with_suffix(".bin")) if file.is_file()]
        digest = cache.key_of(*map(cache.digest_of, files))
        return Part(None, digest, inputs, outputs, frozenset(outputs), frozenset(outputs))

    def begin(self, model: ModelProto | None) -> None:
        # Kernels for known sizes are faster. Ranges are left out, since OpenVINO would allocate for the largest.
        self._bounds = {
            name: [[axis, axis] if isinstance(axis, int) else _ANY_SIZE for axis in shape]
            for name, shape in self.job.settings.shapes.items()
        }

    def variant(self, part: Part, arrays: Sequence[Array] | None, *, frugal: bool) -> Any:
        return [self._bounds.get(name) for name in part.inputs], self._precision(), self.job.settings.options

    def _precision(self) -> str:
        return "bf16" if self.job.settings.precision == "bf16" else "f32"

    def optimise(
        self, part: Part, variant: Any, arrays: Sequence[Array] | None, folder: Path | None
    ) -> Mapping[str, Any]:
        shapes = [self._bounds.get(name) for name in part.inputs]
        if folder is not None:
            scratch = folder / "source"
            scratch.mkdir()
            with _engine_errors():
                model = core().read_model(part.piece.write(scratch) if part.piece else self.job.file.path)
                reshape(model, shapes)
                ov().save_model(model, folder / f"{MODEL_STEM}.xml", compress_to_fp16=False)
            del model
            shutil.rmtree(scratch)
        return {"shapes": shapes}

    def measure(self, optimised: OptimisedPart, feed: ProbeFeed | None) -> Measurement:
        source, shapes = optimised.source, optimised.recipe["shapes"]
        with _engine_errors():
            graph = core().read_model(source if isinstance(source, bytes) else source / f"{MODEL_STEM}.xml")
            reshape(graph, shapes)
            self._bounds.update(zip(optimised.part.outputs, map(_bounds_of, graph.outputs), strict=True))
            types = [_onnx_type_of(port) for port in graph.outputs] if optimised.part.piece else []
            varies, table_bytes = graph.is_dynamic(), _table_bytes(graph)
        del graph

        recipe = CompileRecipe(self._precision(), self._streams, shapes)
        model = CompiledModel(source, recipe, 1, self.job.settings.options, THREAD_HEAP_BYTES)
        taken = _open_and_run(model, feed.arrays if feed else None, self._streams)
        self._engine_bytes = max(self._engine_bytes, resident_bytes() - self._started_bytes)
        fed_bytes = sum(array.nbytes for array in feed.arrays) if feed else 0
        # A run has its own copies of the inputs and outputs. Where shapes vary, its buffers grow with them.
        scratch_bytes = fed_bytes + sum(output.nbytes for output in taken.outputs or ())
        if varies:
            scratch_bytes += 3 * taken.run_bytes // (2 * self._streams)
            recipe = replace(recipe, usual_bytes=fed_bytes)
        unmeasured_bytes = 0 if taken.outputs else _UNMEASURED_BYTES * self._streams
        segment = optimised.segment(
            weight_bytes=taken.loaded_bytes + table_bytes + unmeasured_bytes,
            open_bytes=taken.open_bytes,
            scratch_bytes=scratch_bytes,
            recipe=asdict(recipe),
        )
        return Measurement(segment, types, taken.outputs, seconds=taken.seconds, refusal=taken.refusal)

    def infer_types(self, model: ModelProto, inputs: Sequence[Known]) -> Mapping[str, Known] | None:
        """ONNX's own inference knows fewer sizes than onnxruntime's, but it spares the child a second engine."""
        sized = ModelProto.FromString(model.SerializeToString())
        weights = {weight.name for weight in sized.graph.initializer}
        declared = [value for value in sized.graph.input if value.name not in weights]
        for value, tensor in zip(declared, inputs, strict=True):
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, tensor.shape))
        sized.graph.ClearField("value_info")
        return {name: kind for name, kind in inferred_types(sized).items() if name not in weights}

    def finish(self, facts: ModelFacts) -> ModelFacts:
        asked = self.job.settings.precision
        notes = [*facts.notes, "not mapped, so unloading closes it: OpenVINO copies its weights"]
        if asked in ("prefer_fp16", "fastest"):
            notes.insert(0, f"{asked} fell back to the original precision")
        wanted = asked.removeprefix("prefer_")
        return replace(
            facts,
            engine_bytes=self._engine_bytes + _ENGINE_MARGIN_BYTES,
            precision=wanted if wanted in ("bf16", "fp32") else "original",
            notes=tuple(notes),
        )


@dataclass(frozen=True, slots=True)
class _Taken:
    loaded_bytes: int  # With every stream's buffers, which stay between runs.
    open_bytes: int
    run_bytes: int  # What the first runs added to the heap. Pages of the weights file do not grow with the input.
    seconds: float
    outputs: list[Array] | None
    refusal: str  # Why there are no outputs.


def _open_and_run(model: CompiledModel, arrays: Sequence[Array] | None, streams: int) -> _Taken:
    """Measure a compiled part with all its streams at work, and close it."""
    outputs, seconds, refusal = None, 0.0, ""
    trim_heap()
    with closing(model):
        with peak_growth() as growth:
            before = resident_bytes()
            model.load()
            opened = status_bytes("RssAnon")
            if arrays is not None:
                try:
                    with ThreadPoolExecutor(streams) as lanes:
                        list(lanes.map(lambda _: len(model.run(arrays, NoBudgetCaller())), range(_ROUNDS * streams)))
                    started = time.perf_counter()
                    outputs = model.run(arrays, NoBudgetCaller())
                    seconds = time.perf_counter() - started
                except EngineError as error:
                    refusal = str(error)
        loaded = resident_bytes()
        run_bytes = max(0, status_bytes("RssAnon") - opened)
    own = max(0, loaded - resident_bytes())
    opening = max(0, before + growth() - loaded)
    return _Taken(own + own // 16 + _MODEL_BYTES, opening, run_bytes, seconds, outputs, refusal)


@contextmanager
def _engine_errors() -> Iterator[None]:
    """Each of OpenVINO's readers has exceptions of its own, with no common base."""
    try:
        yield
    except (TightropeError, OSError, MemoryError):
        raise
    except Exception as error:
        raise EngineError(f"OpenVINO cannot read it: {cause_of(error)}") from None


def _bounds_of(port: Any) -> _Bounds:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return None
    return [[axis.get_length(), axis.get_length()] if axis.is_static else _ANY_SIZE for axis in shape]


def _onnx_type_of(port: Any) -> TypeProto:
    bounds = _bounds_of(port)
    sizes = None if bounds is None else [low if low == high else None for low, high in bounds]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(port.get_element_type().to_dtype()), sizes)


def _table_bytes(model: Any) -> int:
    """Give the size of the weights that are looked up. They stay in the file, and a probe touches little of them."""
    total = 0
    for node in model.get_ops():
        if not node.get_type_name().startswith(("Gather", "Embedding")):
            continue
        table = node.input_value(0).get_node()
        while table.get_type_name() in ("Convert", "Multiply", "Subtract"):  # Compressed weights.
            table = table.input_value(0).get_node()
        if table.get_type_name() == "Constant":
            total += table.get_byte_size()
    return total
