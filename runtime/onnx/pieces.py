"""A model as self-contained ONNX pieces, named by their content, so that equal pieces of two models are one."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TypeProto

from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.cuts import choose_cuts
from tightrope.runtime.onnx.flow import RANDOM_OPS, Flow, reads_of, rename
from tightrope.runtime.onnx.skeleton import (
    Skeleton,
    append_weight,
    bytes_of,
    is_external,
    refer,
    subgraphs,
    tensors_in,
)
from tightrope.runtime.onnx.splitting import split_large_layers
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.units import MiB

_LEAST_PART_BYTES = MiB
_INITIALIZERS_NEED_NO_INPUTS = 4  # The first IR version in which that is so.


@dataclass(frozen=True, slots=True)
class Span:
    """A run of nodes, with the model's own names for the tensors that it takes and gives."""

    nodes: tuple[NodeProto, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    alive_after: frozenset[str]


@dataclass(frozen=True, slots=True)
class Piece:
    """A span as a model. Its tensors have other names but the same order, and its weights are still in the source."""

    model: ModelProto
    digest: str
    weights: Mapping[str, int]  # Sizes of the large weights, by digest.
    skeleton: Skeleton

    @property
    def is_random(self) -> bool:
        return any(node.op_type.startswith(RANDOM_OPS) for node in self.model.graph.node)

    def write(self, folder: Path) -> Path:
        model = ModelProto()
        model.CopyFrom(self.model)
        with (folder / WEIGHTS_FILE).open("wb") as weights:
            for tensor in filter(is_external, tensors_in(model.graph)):
                append_weight(tensor, weights, WEIGHTS_FILE, self.skeleton.read(tensor))
        path = folder / MODEL_FILE
        path.write_bytes(model.SerializeToString())
        return path


class Cutter:
    def __init__(self, file: ModelFile, segment_bytes: int | None) -> None:
        self._segment_bytes = segment_bytes
        self.skeleton = Skeleton(file)
        self.skeleton.inline_small_constants()
        graph = self.skeleton.model.graph
        _lift_constants(graph)
        if segment_bytes:
            split_large_layers(self.skeleton.model, max(segment_bytes, _LEAST_PART_BYTES))
        self._flow = Flow(graph)
        self.outputs = self._flow.outputs
        self.input_types = {value.name: value.type for value in graph.input if value.name in self._flow.inputs}
        self._declared_outputs = {value.name: value.type.tensor_type.elem_type for value in graph.output}

    def as_given(self) -> Span:
        """The whole model, with its own inputs and outputs, for running the file itself."""
        flow = self._flow
        return Span(tuple(flow.line), flow.inputs, flow.outputs, frozenset(flow.outputs))

    def spans(self) -> list[Span]:
        flow, segment_bytes = self._flow, self._segment_bytes
        cuts = choose_cuts(self.skeleton.model, flow, segment_bytes) if segment_bytes and flow.line else []
        spans: list[Span] = []
        wanted = set(flow.outputs)
        for start, stop in reversed(list(itertools.pairwise([0, *cuts, len(flow.line)]))):
            nodes = flow.line[start:stop]
            made = [name for node in nodes for name in node.output]
            if not spans:  # The last also gives the outputs that no working node makes.
                in_line = {name for node in flow.line for name in node.output}
                made += [name for name in flow.outputs if name not in in_line]
            outputs = tuple(name for name in made if name in wanted)
            inner = {name for node in nodes for name in node.output}
            reads = flow.needs([*(name for node in nodes for name in reads_of(node)), *outputs]).tensors
            inputs = tuple(name for name in reads if name not in inner)
            spans.append(Span(tuple(nodes), inputs, outputs, frozenset(wanted)))
            wanted = wanted.difference(outputs).union(inputs)
        return spans[::-1]

    def piece(self, span: Span, types: Mapping[str, TypeProto]) -> Piece:
        """`types` covers the span's inputs. Output shapes are left for the engine to infer: declared ones can lie."""
        source = self.skeleton.model
        model = ModelProto(
            ir_version=max(source.ir_version, _INITIALIZERS_NEED_NO_INPUTS),
            opset_import=source.opset_import,
            functions=source.functions,
        )
        graph = model.graph
        graph.name = "segment"
        graph.sparse_initializer.extend(source.graph.sparse_initializer)
        needs = self._flow.needs([*(name for node in span.nodes for name in reads_of(node)), *span.outputs])
        graph.node.extend(_in_order(span.nodes, needs.nodes, span.outputs))
        graph.initializer.extend(self._flow.weights[name] for name in needs.weights)
        sparse = {each.values.name for each in graph.sparse_initializer}
        for name in span.inputs:
            if name in types:
                graph.input.add(name=name, type=types[name])
            elif name not in sparse:
                raise PipelineError(f"the model reads a tensor {name!r} that nothing in it makes; export it again")
        for name in span.outputs:
            output = graph.output.add(name=name)
            if element := self._declared_outputs.get(name):
                output.type.tensor_type.elem_type = element
        if not sparse and not any(True for node in graph.node for _ in subgraphs(node)):
            names = {"": ""}
            rename(graph, lambda name: names.setdefault(name, f"t{len(names)}"))
        return self._identified(model)

    def _identified(self, model: ModelProto) -> Piece:
        content = ModelProto()
        content.CopyFrom(model)
        weights = {}
        for tensor in filter(is_external, tensors_in(content.graph)):
            digest = self.skeleton.digest(tensor)
            weights[digest] = bytes_of(tensor)
            refer(tensor, digest, 0, 0)
        return Piece(model, hashlib.sha256(content.SerializeToString()).hexdigest(), weights, self.skeleton)


def _lift_constants(graph: GraphProto) -> None:
    """Weights in Constant nodes become initializers, which engines can map."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _in_order(working: Sequence[NodeProto], repeated: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Each repeated node just before its first reader."""
    waiting = {name: node for node in repeated for name in node.output}
    ordered: list[NodeProto] = []

    def add_makers(names: Sequence[str]) -> None:
        for name in names:
            if node := waiting.get(name):
                for made in node.output:
                    waiting.pop(made, None)
                add(node)

    def add(node: NodeProto) -> None:
        add_makers(list(reads_of(node)))
        ordered.append(node)

    for node in working:
        add(node)
    add_makers(outputs)
    return ordered
