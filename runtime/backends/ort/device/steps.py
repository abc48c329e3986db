"""onnxruntime's own steps in preparing a model for a device. Each part is measured there and on the host."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tightrope.runtime import cache
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.ort.device import files as device_files
from tightrope.runtime.backends.ort.device.connection import DeviceConnection
from tightrope.runtime.backends.ort.device.model import DeviceModel, DeviceRecipe
from tightrope.runtime.backends.ort.device.providers import CPU
from tightrope.runtime.backends.ort.options import TENSORRT
from tightrope.runtime.backends.ort.shapes import infer_tensors
from tightrope.runtime.backends.steps import Known, Measurement, OptimisedPart, Part, ProbeFeed, Steps
from tightrope.runtime.onnx.inspect import declared_type, type_of_output
from tightrope.runtime.onnx.skeleton import bytes_of, tensors_in
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, resident_bytes, status_bytes, trim_heap
from tightrope.runtime.system.peaks import peak_growth
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFacts, Settings
from tightrope.schemas.types import plain_shape
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

_SESSION_BYTES = 256 * KiB
_DRIVER_BYTES = 8 * MiB  # What a driver gathers on the host beyond what one model shows.
# The room in each lane for tensors that await reuse.
_ITEMS_IN_POOL, _LEAST_POOL_BYTES, _MOST_POOL_BYTES = 2, 256 * KiB, 4 * MiB
_FALLBACKS = {"prefer_fp32": ("fp32", "original"), "prefer_fp16": ("fp16", "original"), "fastest": ("fp16", "original")}


def ways_for_device(job: Job, identity: str, connection: DeviceConnection) -> list[Steps]:
    """Give steps for each precision that the job allows, the most wanted first."""
    asked = job.settings.precision
    return [DeviceSteps(job, identity, connection, precision) for precision in _FALLBACKS.get(asked, (asked,))]


class _ProfiledModel(DeviceModel):
    """Its session records where each node runs, and the sizes of their outputs."""

    def __init__(
        self, connection: DeviceConnection, source: Path | bytes, recipe: DeviceRecipe, settings: Settings, folder: Path
    ) -> None:
        super().__init__(connection, source, recipe, settings, THREAD_HEAP_BYTES)
        self._folder = folder

    def session_options(self) -> Any:
        options = super().session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.enable_profiling = True
        options.profile_file_prefix = str(self._folder / "profile")
        return options

    def nodes_on_cpu(self) -> Counter[str]:
        """Count, by operator, the nodes that the device did not take."""
        parts: list[Any] = getattr(self.session, "get_provider_graph_assignment_info", list)()
        return Counter(node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes())

    def activation_bytes(self, *, all_at_once: bool) -> int:
        """End the profile, and estimate from it how much of the device a run's tensors take."""
        events = json.loads(Path(self.session.end_profiling()).read_bytes())
        sizes = [int(event["args"]["output_size"]) for event in events if "output_size" in event.get("args", ())]
        return sum(sizes) if all_at_once else min(sum(sizes), 4 * max(sizes, default=0))


@dataclass(frozen=True, slots=True)
class _DeviceRun:
    outputs: Sequence[Array] | None = None
    seconds: float = 0.0
    scratch_bytes: int = 0  # On the device.
    compiling_bytes: int = 0  # What the first run takes on the host while it compiles kernels.
    refusal: str = ""


class DeviceSteps(Steps):
    """Prepares each part in one precision. Every session has its own work memory, which counts as its scratch."""

    error_type = EngineError

    def __init__(self, job: Job, identity: str, connection: DeviceConnection, precision: str) -> None:
        super().__init__(job, identity)
        self._connection = connection
        self._provider = connection.provider
        self._precision = precision
        self._on_cpu: dict[tuple[str, ...], Counter[str]] = {}  # By the part's outputs.
        self._host_bytes = 0
        self._tensor_bytes: dict[tuple[str, ...], int] = {}  # Those of each part's inputs and outputs.

    def begin(self, model: onnx.ModelProto | None) -> None:
        self._on_cpu.clear()
        self._tensor_bytes.clear()
        if model is not None and self._precision == "fp32" and device_files.has_halves(model):
            device = self._provider.device
            raise EngineError(f"its weights are fp16, so it cannot run in fp32 on {device}; use `original`")

    def variant(self, part: Part, arrays: Sequence[Array] | None, *, frugal: bool) -> Any:
        settings = self.job.settings
        return settings.optimize, settings.options, settings.shapes, settings.batch, self._precision

    def optimise(
        self, part: Part, variant: Any, arrays: Sequence[Array] | None, folder: Path | None
    ) -> Mapping[str, Any]:
        assert part.piece
        settings, provider = self.job.settings, self._provider
        options = provider.precision_options(self._precision, settings.options)
        must_convert = options is None
        if must_convert and (self._precision != "fp16" or folder is None):
            raise EngineError(f"onnxruntime cannot run it in {self._precision} on {provider.device}; use `original`")
        options = options or {}
        if settings.options.get(TENSORRT):
            inputs = {}
            for name, value in zip(part.inputs, part.piece.model.graph.input, strict=True):
                inputs[name if folder is None else value.name] = name, declared_type(value)
            options |= device_files.tensorrt_profile(inputs, settings.shapes, settings.batch)
        if folder is None:
            return asdict(DeviceRecipe(options))
        lifted = device_files.write(part.piece, folder, settings, halve=must_convert, lift=provider.lifts_weights)
        return asdict(DeviceRecipe(options, lifted, keeps_session=provider.lifts_weights))

    def _recipe_of(self, optimised: OptimisedPart) -> DeviceRecipe:
        """TensorRT keeps its engines in a folder of the cache, whose path must not be cached itself."""
        recipe = DeviceRecipe(**optimised.recipe)
        if not self.job.settings.options.get(TENSORRT) or not isinstance(optimised.source, Path):
            return recipe
        engines = cache.folder_of("tensorrt", cache.key_of(optimised.key, self._connection.device.description))
        engines.mkdir(parents=True, exist_ok=True)
        kept = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engines)}
        return replace(recipe, options={**recipe.options, **kept})

    def measure(self, optimised: OptimisedPart, feed: ProbeFeed | None) -> Measurement:
        recipe = self._recipe_of(optimised)
        try:
            return self._measure(optimised, recipe, feed)
        except EngineError:
            # Where TensorRT takes only parts of the graph, it wants profiles for the tensors between them too, or none.
            unbounded = {key: value for key, value in recipe.options.items() if not key.startswith("trt_profile_")}
            if unbounded == recipe.options:
                raise
        return self._measure(optimised, replace(recipe, options=unbounded), feed)

    def _measure(self, optimised: OptimisedPart, recipe: DeviceRecipe, feed: ProbeFeed | None) -> Measurement:
        part, connection, provider = optimised.part, self._connection, self._provider
        assert part.piece
        lifted = [math.prod(shape) * np.dtype(dtype).itemsize for _, dtype, shape, _ in recipe.lifted]
        weight_bytes = sum(lifted) or sum(map(bytes_of, tensors_in(part.piece.model.graph)))
        inputs: Sequence[Any] | None = feed.arrays if feed else None
        if inputs and provider.memory_kind:
            inputs = [connection.upload(array) for array in inputs]
        trim_heap()
        heap, resident, used = status_bytes("RssAnon"), resident_bytes(), provider.used_bytes()
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(_ProfiledModel(connection, optimised.source, recipe, self.job.settings, Path(folder))) as model,
        ):
            with peak_growth() as opening:
                model.load()
            is_first_time = part.outputs not in self._on_cpu
            self._on_cpu[part.outputs] = model.nodes_on_cpu()
            types = [type_of_output(output) for output in model.session.get_outputs()]
            run = _DeviceRun() if inputs is None else self._run(model, inputs)
            trim_heap()
            fixed_bytes = max(0, status_bytes("RssAnon") - heap) + _SESSION_BYTES
            if used is not None:  # A session's arena stays until it closes.
                weight_bytes = max(weight_bytes, (provider.used_bytes() or 0) - used)
        if is_first_time:
            self._host_bytes += max(0, resident_bytes() - resident - fixed_bytes)
        if isinstance(optimised.source, Path):
            recipe = replace(recipe, outputs=[_fixed_type(kind) for kind in types])
        fed = feed.arrays if feed and run.outputs is not None else ()
        recipe = replace(recipe, measured_shapes=[array.shape for array in fed], reaching_bytes=connection.host_bytes)
        tensor_bytes = sum(array.nbytes for array in (*fed, *(run.outputs or ())))
        self._tensor_bytes[part.outputs] = max(tensor_bytes, self._tensor_bytes.get(part.outputs, 0))
        scratch_bytes = run.scratch_bytes
        if provider.has_arenas and not provider.memory_kind:  # The session copies the inputs into its arena.
            scratch_bytes += sum(array.nbytes for array in fed)
        weights_in_ram = weight_bytes if connection.device.shares_ram else 0
        segment = optimised.segment(
            weight_bytes=weight_bytes,
            fixed_bytes=fixed_bytes,
            open_bytes=max(run.compiling_bytes, 2 * max(lifted, default=0), opening() - weights_in_ram),
            scratch_bytes=scratch_bytes,
            recipe=asdict(recipe),
        )
        return Measurement(segment, types, run.outputs, seconds=run.seconds, refusal=run.refusal)

    def _run(self, model: _ProfiledModel, inputs: Sequence[Any]) -> _DeviceRun:
        connection = self._connection
        try:
            with peak_growth() as first:
                model.run(inputs, NoBudgetCaller())
            scratch_bytes = model.activation_bytes(all_at_once=self._provider.runs_later)
            with peak_growth() as second:
                started = time.perf_counter()
                outputs = model.run(inputs, NoBudgetCaller())
                seconds = time.perf_counter() - started
            if self._provider.memory_kind:
                outputs = [connection.download(output) for output in outputs]
        except EngineError as error:
            return _DeviceRun(refusal=str(error))
        if connection.device.shares_ram:
            scratch_bytes = max(scratch_bytes, second())
        return _DeviceRun(outputs, seconds, scratch_bytes, max(0, first() - second()))

    def infer_types(self, model: onnx.ModelProto, inputs: Sequence[Known]) -> Mapping[str, Known] | None:
        if self.job.file.data is not None:
            return {}  # Inference writes the graph to a file.
        return infer_tensors(model, inputs, self.job.settings.options)

    def finish(self, facts: ModelFacts) -> ModelFacts:
        notes = [*facts.notes, *self._provider.notes(self._precision, self.job.settings.options)]
        on_cpu = sum(self._on_cpu.values(), Counter[str]())
        if on_cpu:
            listed = ", ".join(f"{count} {op}" for op, count in sorted(on_cpu.items()))
            notes.append(f"onnxruntime runs these nodes on the CPU, with copies of its own: {listed}")
        if self._provider.lifts_weights and self.job.file.data is not None:
            notes.append(f"with `cache: false`, {self._provider.device} never frees its weights")
        if self._connection.pool:
            wanted = _ITEMS_IN_POOL * sum(self._tensor_bytes.values())
            facts = facts.with_more_work(min(_MOST_POOL_BYTES, max(_LEAST_POOL_BYTES, wanted)))
        engine_bytes = _DRIVER_BYTES + self._host_bytes
        return replace(facts, engine_bytes=engine_bytes, precision=self._precision, notes=tuple(notes))


def _fixed_type(declared: onnx.TypeProto) -> tuple[str, list[int]] | None:
    """Give an output's dtype and shape, or None if an input can change them."""
    kind = declared_type(onnx.ValueInfoProto(type=declared))
    if kind.is_concrete and kind.dtype in DTYPES:
        return kind.dtype, list(plain_shape(kind))
    return None
