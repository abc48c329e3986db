"""Makes an int8 copy of an ONNX model with onnxruntime's quantiser, a segment at a time. It runs in a child process."""

from __future__ import annotations

import importlib
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, version_converter

from tightrope.runtime import cache
from tightrope.runtime.backends.ort.engine import UNPACKED, cpu_session, ort, saving_options, session_options
from tightrope.runtime.onnx.flow import opset_of
from tightrope.runtime.onnx.inspect import type_of_output
from tightrope.runtime.onnx.pieces import Cutter, Span
from tightrope.runtime.preparing.precision import layers, spool
from tightrope.runtime.preparing.precision.processor import sums_can_overflow
from tightrope.runtime.preparing.precision.ranges import Range, watch, widen
from tightrope.runtime.preparing.precision.stitching import WEIGHTS_FILE, Stitcher
from tightrope.runtime.system.child import is_out_of_memory
from tightrope.runtime.system.libraries import drop_library_pages
from tightrope.runtime.system.memory import trim_heap, usable_cores
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.units import MiB

_PER_CHANNEL_OPSET = 13
_FREED_BYTES = 32 * MiB
_KEPT_APART = {"MatMulAddFusion"}  # The quantiser takes a MatMul in more cases than it does a Gemm.


def _release_memory() -> None:
    """Give back the last step's heap, and the code that only it ran. Each step uses other parts of the libraries."""
    trim_heap(_FREED_BYTES)
    drop_library_pages()


class _Quantiser:
    """Each stage takes the segment from one file and leaves it there, so that no two hold its weights at once."""

    def __init__(self, cutter: Cutter, spans: Sequence[Span], samples: Sequence[Path], scratch: Path) -> None:
        self._cutter = cutter
        self._types = dict(cutter.input_types)
        self._samples = samples
        self._scratch = scratch
        self._path = scratch / "segment.onnx"
        self._inner = layers.before_a_layer([node for span in spans for node in span.nodes])
        self._ranges_at_cuts: dict[str, Range] = {}  # The tensors that earlier segments left in 8 bits.
        self._tools: Any = importlib.import_module("onnxruntime.quantization")

    def segment(self, span: Span, *, calibrate: bool) -> onnx.ModelProto:
        """Quantise one span. Its matrix products find their ranges as they run; its convolutions need `calibrate`."""
        self._simplify(span)
        _release_memory()
        if calibrate and self._samples:
            self._quantise_convolutions(span)
            _release_memory()
        self._tools.quantize_dynamic(
            self._path,
            self._path,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=sums_can_overflow(),
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )
        _release_memory()
        return onnx.load(self._path)

    def _simplify(self, span: Span) -> None:
        """Fold constants, and fold normalisations into their convolutions."""
        piece = self._cutter.piece(span, self._types)
        source = piece.write(self._scratch)
        if 0 < opset_of(piece.model) < _PER_CHANNEL_OPSET:
            old = onnx.load(source, load_external_data=False)
            onnx.save(version_converter.convert_version(old, _PER_CHANNEL_OPSET), source)
        options = saving_options("basic", UNPACKED, self._path, "segment.bin")
        session = ort().InferenceSession(
            str(source), options, providers=["CPUExecutionProvider"], disabled_optimizers=_KEPT_APART
        )
        self._types |= zip(span.outputs, map(type_of_output, session.get_outputs()), strict=True)

    def _quantise_convolutions(self, span: Span) -> None:
        model = onnx.load(self._path, load_external_data=False)
        graph = model.graph
        for index, node in enumerate(graph.node):
            node.name = f"n{index}"
        onnx.save(model, self._path)
        inputs = {value.name: name for value, name in zip(graph.input, span.inputs, strict=True)}
        outputs = {value.name: name for value, name in zip(graph.output, span.outputs, strict=True)}
        given = {own: self._ranges_at_cuts[name] for own, name in inputs.items() if name in self._ranges_at_cuts}
        inner = layers.before_a_layer(graph.node, (own for own, name in outputs.items() if name in self._inner))
        chosen = layers.calibrated(graph, given, inner)
        watched = list(dict.fromkeys(name for node in chosen for name in (*layers.operands(node), node.output[0])))
        ranges = {**self._measure(model, inputs, span, watched), **given}
        for node in chosen:
            if node.op_type in layers.SAME_SCALE:
                ranges[node.output[0]] = ranges[node.input[0]]
            if node.output[0] in outputs:
                self._ranges_at_cuts[outputs[node.output[0]]] = ranges[node.output[0]]
        _release_memory()
        if chosen:
            self._fix_ranges([node.name for node in chosen], ranges)

    def _measure(
        self, model: onnx.ModelProto, inputs: Mapping[str, str], span: Span, watched: Sequence[str]
    ) -> Mapping[str, Range]:
        """Give the range of each watched tensor over the samples, and take the samples on to the next segment."""
        ranges: dict[str, Range] = {}
        watching = onnx.ModelProto.FromString(model.SerializeToString())
        watch(watching.graph, watched)
        path = self._scratch / "watching.onnx"
        onnx.save(watching, path)
        options = session_options("none", usable_cores(), UNPACKED)
        options.execution_order = ort().ExecutionOrder.PRIORITY_BASED  # As written, so that tensors die early.
        session = cpu_session(str(path), options)

        def step(tensors: spool.Tensors) -> spool.Tensors:
            made = session.run(None, {own: tensors[name] for own, name in inputs.items()})
            widen(ranges, watched, made[len(span.outputs) :])
            return dict(zip(span.outputs, made, strict=False))

        self._samples = spool.advance(self._samples, self._scratch, step, span.alive_after)
        return ranges

    def _fix_ranges(self, nodes: Sequence[str], ranges: Mapping[str, Range]) -> None:
        tools = self._tools
        quantiser = tools.QDQQuantizer(
            tools.quant_utils.load_model_with_shape_infer(self._path),
            per_channel=True,
            reduce_range=sums_can_overflow(),
            weight_qType=tools.QuantType.QInt8,
            activation_qType=tools.QuantType.QUInt8,
            tensors_range=tools.TensorsData(tools.CalibrationMethod.MinMax, dict(ranges)),
            nodes_to_quantize=nodes,
            nodes_to_exclude=[],
            op_types_to_quantize=["Conv", *layers.BETWEEN_LAYERS],
            extra_options={"ForceQuantizeNoInputCheck": True, "DefaultTensorType": TensorProto.FLOAT},
        )
        onnx.save(quantiser.quantize_model(), self._path)


def quantise(file: ModelFile, key: str, samples: Sequence[Path], segment_bytes: int, scratch: Path) -> None:
    """Build the cache entry `key`, with the int8 model. Convolutions are quantised only if there are samples."""
    ort()
    logging.disable(logging.WARNING)  # The quantiser gives advice on the root logger.
    cutter = Cutter(file, segment_bytes)
    spans = cutter.spans()
    with_convolutions = (at for at, span in enumerate(spans) if any(node.op_type == "Conv" for node in span.nodes))
    last_convolution = max(with_convolutions, default=-1)
    tempfile.tempdir = tempfile.mkdtemp(dir=scratch)  # For the quantiser's own files too.
    with cache.building("int8", key, f"{file.label} in int8") as draft:
        if not draft:
            return
        quantiser = _Quantiser(cutter, spans, samples, Path(tempfile.tempdir))
        drop_library_pages()
        with (draft / WEIGHTS_FILE).open("wb") as weights:
            stitcher = Stitcher(cutter.skeleton.model, weights)
            for index, span in enumerate(spans):
                try:
                    stitcher.add(quantiser.segment(span, calibrate=index <= last_convolution), span)
                except Exception as error:
                    if isinstance(error, OSError) or is_out_of_memory(error):
                        raise
                    raise PipelineError(f"onnxruntime cannot quantise it ({type(error).__name__}: {error})") from None
        model = stitcher.finished()
        if not layers.is_quantised(model.graph):
            raise PipelineError("it has no layer that can be quantised")
        (draft / "model.onnx").write_bytes(model.SerializeToString())
