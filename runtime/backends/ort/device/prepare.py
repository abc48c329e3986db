"""Prepares an ONNX model for a device, and measures it there and on the host."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tightrope.runtime import cache
from tightrope.runtime.backends.measuring import NoBudgetCaller, ProbeRun, peak_growth
from tightrope.runtime.backends.ort.device import files as device_files
from tightrope.runtime.backends.ort.device.connection import Connection
from tightrope.runtime.backends.ort.device.model import DeviceModel, DeviceRecipe
from tightrope.runtime.backends.ort.device.providers import CPU
from tightrope.runtime.backends.ort.options import TENSORRT
from tightrope.runtime.onnx.inspect import declared_type, type_of_output
from tightrope.runtime.onnx.pieces import Cutter, Piece, Span
from tightrope.runtime.onnx.skeleton import bytes_of, tensors_in
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, resident_bytes, status_bytes, trim_heap
from tightrope.schemas.dtypes import DTYPES
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import ONNX_TEXT, Job, ModelFacts, Segment
from tightrope.schemas.types import plain_shape
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

_SESSION_BYTES = 256 * KiB
_DRIVER_BYTES = 8 * MiB  # What a driver gathers on the host beyond what one model shows.
_UNMEASURED_WORK = 8 * MiB
_ATTEMPTS = {"prefer_fp32": ("fp32", "original"), "prefer_fp16": ("fp16", "original"), "fastest": ("fp16", "original")}


class _Watched(DeviceModel):
    """Its session records where each node runs, and the sizes of their outputs."""

    folder: Path

    def session_options(self) -> Any:
        options = super().session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.enable_profiling, options.profile_file_prefix = True, str(self.folder / "profile")
        return options

    def nodes_on_cpu(self) -> Counter[str]:
        parts: list[Any] = getattr(self.session, "get_provider_graph_assignment_info", list)()
        return Counter(node.op_type for part in parts if part.ep_name == CPU for node in part.get_nodes())

    def activation_bytes(self, *, all_at_once: bool) -> int:
        events = json.loads(Path(self.session.end_profiling()).read_bytes())
        nodes = [each["args"] for each in events if "output_size" in each.get("args", ())]
        sizes = [int(each["output_size"]) for each in nodes]
        return sum(sizes) if all_at_once else min(sum(sizes), 4 * max(sizes, default=0))


class _Preparation:
    def __init__(self, job: Job, identity: str, connection: Connection, precision: str, scratch: Path) -> None:
        self._job = job
        self._identity = identity
        self._connection = connection
        self._precision = precision
        self._scratch = scratch
        self._probe = ProbeRun(job.probes)
        self._types: dict[str, onnx.TypeProto] = {}
        self._on_cpu: Counter[str] = Counter()
        self._host_bytes = 0

    def facts(self, segment_bytes: int | None) -> ModelFacts:
        job, provider = self._job, self._connection.provider
        cutter = Cutter(job.file, segment_bytes)
        spans = cutter.spans() if job.file.data is None else [cutter.as_given()]
        if self._precision == "fp32" and device_files.has_halves(cutter.skeleton.model):
            raise EngineError(f"its weights are fp16, so it cannot run in fp32 on {provider.device}; use `original`")
        self._types = dict(cutter.input_types)
        segments = tuple(self._segment(cutter.piece(span, self._types), span) for span in spans)
        notes = []
        if self._on_cpu:
            listed = ", ".join(f"{count} {kind}" for kind, count in sorted(self._on_cpu.items()))
            notes.append(f"onnxruntime runs these nodes on the CPU, with copies of its own: {listed}")
        if provider.lifts_weights and job.file.data is not None:
            notes.append(f"with `cache: false`, {provider.device} never frees its weights")
        engine_bytes = _DRIVER_BYTES + self._host_bytes
        return self._probe.facts(segments, notes, work_bytes=0, engine_bytes=engine_bytes, precision=self._precision)

    def _build(self, piece: Piece, span: Span, key: str) -> tuple[Path | bytes, DeviceRecipe]:
        file, settings, provider = self._job.file, self._job.settings, self._connection.provider
        options = provider.precision_options(self._precision, settings.options)
        halve = options is None
        if halve and (self._precision != "fp16" or file.data is not None):
            raise EngineError(f"onnxruntime cannot run it in {self._precision} on {provider.device}; use `original`")
        options = options or {}
        if settings.options.get(TENSORRT):
            own = span.inputs if file.data is not None else [each.name for each in piece.model.graph.input]
            inputs = zip(own, span.inputs, map(declared_type, piece.model.graph.input), strict=True)
            options |= device_files.tensorrt_profile({a: (b, c) for a, b, c in inputs}, settings.shapes, settings.batch)
        if file.data is not None:
            return file.data, DeviceRecipe(options)
        if settings.options.get(TENSORRT):
            engines = cache.folder_of("tensorrt", cache.key_of(key, self._connection.device.description))
            engines.mkdir(parents=True, exist_ok=True)
            options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engines)}
        with cache.building("segments", key, f"{file.label} on {provider.device}") as draft:
            if draft:
                lifted = device_files.write(piece, draft, settings, halve=halve, lift=provider.lifts_weights)
                (draft / "lifted.json").write_text(json.dumps(lifted))
        folder = cache.folder_of("segments", key)
        lifted = json.loads((folder / "lifted.json").read_bytes())
        return folder, DeviceRecipe(options, lifted, keeps_session=provider.lifts_weights)

    def _segment(self, piece: Piece, span: Span) -> Segment:
        settings, connection, provider = self._job.settings, self._connection, self._connection.provider
        asked = (settings.optimize, settings.options, settings.shapes, settings.batch, self._precision)
        key = cache.key_of(piece.digest, self._identity, *asked)
        source, recipe = self._build(piece, span, key)
        lifted = [math.prod(shape) * np.dtype(dtype).itemsize for _, dtype, shape, _ in recipe.lifted]
        weights = sum(lifted) or sum(map(bytes_of, tensors_in(piece.model.graph)))
        feed = self._on_device(self._probe.feed(span.inputs))
        trim_heap()
        heap, resident, used = status_bytes("RssAnon"), resident_bytes(), provider.used_bytes()
        with closing(_Watched(connection, source, recipe, settings, THREAD_HEAP_BYTES)) as model:
            model.folder = self._scratch
            with peak_growth() as opening:
                model.load()
            self._on_cpu += model.nodes_on_cpu()
            outputs = self._outputs(model, span)
            scratch, passing = self._run(model, span, feed)
            trim_heap()
            fixed = max(0, status_bytes("RssAnon") - heap) + _SESSION_BYTES
            if used is not None:  # A session's arena stays until it closes.
                weights = max(weights, (provider.used_bytes() or 0) - used)
        self._host_bytes += max(0, resident_bytes() - resident - fixed)
        return Segment(
            key,
            span.inputs,
            span.outputs,
            weight_bytes=weights,
            fixed_bytes=fixed,
            open_bytes=max(passing, 2 * max(lifted, default=0), opening() - weights * connection.device.shares_ram),
            scratch_bytes=scratch,
            carry_bytes=self._probe.carry_bytes,
            cached=isinstance(source, Path),
            recipe=asdict(replace(recipe, outputs=outputs if isinstance(source, Path) else ())),
        )

    def _on_device(self, arrays: Sequence[Array] | None) -> Sequence[Any] | None:
        return (
            list(map(self._connection.upload, arrays)) if arrays and self._connection.provider.memory_kind else arrays
        )

    def _outputs(self, model: DeviceModel, span: Span) -> list[tuple[str, list[int]] | None]:
        """Each one's dtype and shape, if no input can change them."""
        self._types |= zip(span.outputs, map(type_of_output, model.session.get_outputs()), strict=True)
        kinds = (declared_type(onnx.ValueInfoProto(type=self._types[name])) for name in span.outputs)
        return [(k.dtype, list(plain_shape(k))) if k.is_concrete and k.dtype in DTYPES else None for k in kinds]

    def _run(self, model: _Watched, span: Span, feed: Sequence[Any] | None) -> tuple[int, int]:
        """What a run takes on the device, and what the first takes on the host while it compiles kernels."""
        connection = self._connection
        if feed is None:
            return _UNMEASURED_WORK, 0
        try:
            with peak_growth() as first:
                model.run(feed, NoBudgetCaller())
            scratch = model.activation_bytes(all_at_once=connection.provider.runs_later)
            with peak_growth() as second:
                started = time.perf_counter()
                outputs = model.run(feed, NoBudgetCaller())
                seconds = time.perf_counter() - started
            arrays = list(map(connection.download, outputs)) if connection.provider.memory_kind else outputs
        except EngineError as error:
            self._probe.stop(error)
            return _UNMEASURED_WORK, 0
        self._probe.advance(zip(span.outputs, arrays, strict=True), span.alive_after, seconds)
        return max(scratch, second() * connection.device.shares_ram), max(0, first() - second())


def prepare_for_device(job: Job, identity: str, connection: Connection) -> ModelFacts:
    asked = job.settings.precision
    with tempfile.TemporaryDirectory() as name:
        scratch, path = Path(name), job.file.path
        if path and path.suffix == ONNX_TEXT:
            onnx.save(onnx.parser.parse_model(path.read_text()), scratch / "parsed.onnx")
            job = replace(job, file=replace(job.file, path=scratch / "parsed.onnx"))
        notes: list[str] = []
        cuts = [job.segment_bytes, None] if job.segment_bytes and job.file.data is None else [None]
        for precision in _ATTEMPTS.get(asked, (asked,)):
            for segment_bytes in cuts:
                try:
                    facts = _Preparation(job, identity, connection, precision, scratch).facts(segment_bytes)
                except cache.CacheError:
                    raise
                except (EngineError, ValueError) as error:
                    failure = error
                    continue
                if segment_bytes != cuts[0]:
                    notes.append(f"not cut: a segment failed ({failure})")
                return replace(facts, notes=(*notes, *facts.notes))
            notes.append(f"{asked} fell back to the original precision: {failure}")
    raise EngineError(str(failure))
