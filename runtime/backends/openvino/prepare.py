"""Prepares a model for OpenVINO, one segment at a time. Each is kept in OpenVINO's own format."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tightrope.runtime import cache
from tightrope.runtime.backends.measuring import ProbeRun
from tightrope.runtime.backends.openvino.engine import cause_of, core, has_bf16, ov
from tightrope.runtime.backends.openvino.inspect import is_ir, names_of
from tightrope.runtime.backends.openvino.measure import footprint
from tightrope.runtime.backends.openvino.model import MODEL_STEM, STREAMS, CompiledModel, Recipe, reshape
from tightrope.runtime.system.memory import THREAD_HEAP_BYTES, resident_bytes, usable_cores
from tightrope.schemas.errors import EngineError, PipelineError, TightropeError
from tightrope.schemas.facts import Job, ModelFacts, Segment
from tightrope.schemas.units import MiB

if TYPE_CHECKING:
    from tightrope.runtime.onnx.pieces import Piece

_UNMEASURED_BYTES = 8 * MiB
_ENGINE_MARGIN_BYTES = 3 * MiB
_ANY_SIZE = [0, -1]

_Shape = list[list[int]] | None


@contextmanager
def _engine_errors() -> Iterator[None]:
    """Each of OpenVINO's readers has exceptions of its own, with no common base."""
    try:
        yield
    except (TightropeError, OSError):
        raise
    except Exception as error:
        raise EngineError(f"OpenVINO cannot read it: {cause_of(error)}") from None


def _bounds(port: Any) -> _Shape:
    shape = port.get_partial_shape()
    return (
        None if shape.rank.is_dynamic else [[axis.get_length()] * 2 if axis.is_static else _ANY_SIZE for axis in shape]
    )


def _table_bytes(model: Any) -> int:
    """Weights that are looked up stay in the file, and a probe touches few of their pages."""
    total = 0
    for node in model.get_ops():
        if node.get_type_name().startswith(("Gather", "Embedding")):
            node = node.input_value(0).get_node()
            while node.get_type_name() in ("Convert", "Multiply", "Subtract"):  # Compressed weights.
                node = node.input_value(0).get_node()
            total += node.get_byte_size() if node.get_type_name() == "Constant" else 0
    return total


class _Preparation:
    def __init__(self, job: Job, identity: str, started_bytes: int) -> None:
        self._job = job
        self._identity = identity
        self._started_bytes = started_bytes
        self._streams = int(job.settings.options.get(STREAMS) or usable_cores())
        self._probe = ProbeRun(job.probes)
        # Kernels for known sizes are faster. Bounds are left out, since OpenVINO would allocate for the largest.
        self._shapes: dict[str, _Shape] = {
            name: [[axis, axis] if isinstance(axis, int) else _ANY_SIZE for axis in shape]
            for name, shape in job.settings.shapes.items()
        }
        self._segments: list[Segment] = []
        self._notes = ["not mapped, so unloading closes it: OpenVINO copies its weights"]

    def of_ir(self, note: str) -> ModelFacts:
        path = self._job.file.path
        assert path
        model = core().read_model(path)
        inputs, outputs = names_of(model.inputs, "input"), names_of(model.outputs, "output")
        digest = cache.key_of(*(cache.digest_of(each) for each in (path, path.with_suffix(".bin")) if each.is_file()))
        self._add(digest, lambda _: core().read_model(path), inputs, outputs, frozenset(outputs))
        if self._job.segment_bytes:
            self._notes.append("not cut: only ONNX models can be")
        return self._facts(note)

    def of_onnx(self, segment_bytes: int | None, note: str) -> ModelFacts:
        from onnx import helper

        from tightrope.runtime.onnx.pieces import Cutter

        cutter = Cutter(self._job.file, segment_bytes)
        types = dict(cutter.input_types)
        for span in cutter.spans() if self._job.file.data is None else [cutter.as_given()]:
            piece = cutter.piece(span, types)
            made = self._add(piece.digest, _reader(piece), span.inputs, span.outputs, span.alive_after)
            for name, dtype in zip(span.outputs, made, strict=True):
                shape = self._shapes[name]
                sizes = None if shape is None else [low if low == high else None for low, high in shape]
                types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), sizes)
        return self._facts(note)

    def _facts(self, note: str) -> ModelFacts:
        engine_bytes = max(0, resident_bytes() - self._started_bytes) + _ENGINE_MARGIN_BYTES
        notes, precision = (note, *self._notes), _obtained(self._job)
        return self._probe.facts(self._segments, notes, work_bytes=0, engine_bytes=engine_bytes, precision=precision)

    def _add(
        self,
        digest: str,
        read: Callable[[Path], Any],
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        alive_after: frozenset[str],
    ) -> Sequence[Any]:
        """Gives the dtypes of its outputs."""
        file, settings = self._job.file, self._job.settings
        shapes = [self._shapes.get(name) for name in inputs]
        precision = "bf16" if settings.precision == "bf16" else "f32"
        key = cache.key_of(digest, self._identity, shapes, precision, settings.options)
        source = cache.folder_of("segments", key) if file.data is None else file.data
        if isinstance(source, Path):
            with cache.building("segments", key, f"{file.label} for OpenVINO") as draft:
                if draft:
                    _save(read, shapes, draft)
        graph = core().read_model(source if isinstance(source, bytes) else source / f"{MODEL_STEM}.xml")
        reshape(graph, shapes)
        self._shapes.update(zip(outputs, map(_bounds, graph.outputs), strict=True))
        dtypes, varies = [port.get_element_type().to_dtype() for port in graph.outputs], graph.is_dynamic()
        table_bytes = _table_bytes(graph)
        del graph

        feed = self._probe.feed(inputs)
        fed_bytes = sum(each.nbytes for each in feed or ())
        recipe = Recipe(precision, self._streams, shapes)
        size = footprint(CompiledModel(source, recipe, 1, settings.options, THREAD_HEAP_BYTES), feed, self._streams)
        if size.failure:
            self._probe.stop(size.failure)
        elif size.outputs is not None:
            self._probe.advance(zip(outputs, size.outputs, strict=True), alive_after, size.seconds)
        # A run has its own copies of the inputs and outputs. Where shapes vary, its buffers grow with them.
        scratch = fed_bytes + sum(each.nbytes for each in size.outputs or ())
        scratch += 3 * size.run_bytes // (2 * self._streams) if varies else 0
        segment = Segment(
            key,
            inputs,
            outputs,
            weight_bytes=size.loaded_bytes + table_bytes + (0 if size.outputs else _UNMEASURED_BYTES * self._streams),
            open_bytes=size.open_bytes,
            scratch_bytes=scratch,
            carry_bytes=self._probe.carry_bytes,
            cached=isinstance(source, Path),
            recipe=asdict(replace(recipe, usual_bytes=fed_bytes if varies else None)),
        )
        self._segments.append(segment)
        return dtypes


def _reader(piece: Piece) -> Callable[[Path], Any]:
    return lambda scratch: core().read_model(piece.write(scratch))


def _save(read: Callable[[Path], Any], shapes: Sequence[_Shape], folder: Path) -> None:
    (scratch := folder / "source").mkdir()
    model = read(scratch)
    reshape(model, shapes)
    ov().save_model(model, folder / f"{MODEL_STEM}.xml", compress_to_fp16=False)
    del model
    shutil.rmtree(scratch)


def _obtained(job: Job) -> str:
    wanted = job.settings.precision.removeprefix("prefer_")
    return wanted if wanted in ("bf16", "fp32") else "original"


def prepare(job: Job, identity: str) -> ModelFacts:
    label, precision = job.file.label, job.settings.precision
    if precision in ("fp16", "int8"):
        raise EngineError(f"OpenVINO cannot run {label} in {precision} on the CPU; use `original` or `bf16`")
    if precision == "bf16" and not has_bf16():
        raise EngineError(f"{label} cannot run in bf16, since this CPU has no bf16 instructions; use `fastest`")
    if not is_ir(job.file):
        import tightrope.runtime.onnx.pieces  # noqa: F401 (the parent never imports it, so it must not count)
    core()
    started_bytes = resident_bytes()
    note = f"{precision} fell back to the original precision" if precision in ("prefer_fp16", "fastest") else ""
    if job.segment_bytes and job.file.data is None and not is_ir(job.file):
        try:
            with _engine_errors():
                return _Preparation(job, identity, started_bytes).of_onnx(job.segment_bytes, note)
        except cache.CacheError:
            raise
        except EngineError as error:
            note = "; ".join(filter(None, (note, f"not cut: a segment failed ({error})")))
    try:
        with _engine_errors():
            whole = _Preparation(job, identity, started_bytes)
            return whole.of_ir(note) if is_ir(job.file) else whole.of_onnx(None, note)
    except cache.CacheError:
        raise
    except EngineError as error:
        raise PipelineError(f"{label}: {error}") from error
