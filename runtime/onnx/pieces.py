"""A model as self-contained ONNX pieces, named by their content, so that equal pieces of two models are one."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, inliner

from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.cuts import choose_cuts
from tightrope.runtime.onnx.flow import Dependencies, Flow, is_random, opset_of, reads_of, rename
from tightrope.runtime.onnx.skeleton import (
    Skeleton,
    all_nodes,
    append_weight,
    bytes_of,
    is_external,
    refer,
    subgraphs,
    tensors_in_model,
    tensors_in_node,
)
from tightrope.runtime.onnx.splitting import split_large_layers
from tightrope.runtime.onnx.strips.edits import nodes_for_strips, split_instance_norms
from tightrope.runtime.onnx.strips.stretches import Stretch, find_stretches
from tightrope.runtime.onnx.strips.tensors import Sample, Tensors
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile
from tightrope.schemas.strips import Strips
from tightrope.schemas.units import MiB

_LEAST_PART_BYTES = MiB
_INITIALIZERS_NEED_NO_INPUTS = 4  # The first IR version in which that is so.


@dataclass(frozen=True, slots=True)
class Span:
    """A span is the run of nodes between two cuts, with the model's own names for what it takes and gives."""

    nodes: tuple[NodeProto, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    alive_after: frozenset[str]  # What later spans read, and the model's outputs.
    strips: Strips | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    """A piece is a span made into a model of its own, from which an engine prepares a segment.

    Its inputs and outputs have other names than the span's, but the same order. Its weights are still in the source.
    """

    model: ModelProto
    digest: str
    weights: Mapping[str, int]  # Sizes of the large weights, by digest.
    skeleton: Skeleton

    @property
    def is_random(self) -> bool:
        """Whether two runs on the same inputs may differ."""
        return any(map(is_random, all_nodes(self.model)))

    def write(self, folder: Path) -> Path:
        """Write the model and its weights into `folder`, and give the model's path."""
        model = ModelProto()
        model.CopyFrom(self.model)
        with (folder / WEIGHTS_FILE).open("wb") as weights:
            for tensor in filter(is_external, tensors_in_model(model)):
                append_weight(tensor, weights, WEIGHTS_FILE, self.skeleton.read(tensor))
        path = folder / MODEL_FILE
        path.write_bytes(model.SerializeToString())
        return path


class Cutter:
    """A cutter divides a model into spans with about `segment_bytes` of weights, or leaves it whole if that is None.

    If `outputs` are given, the model's other outputs are left out.
    """

    def __init__(self, file: ModelFile, segment_bytes: int | None, outputs: Sequence[str] | None = None) -> None:
        self._segment_bytes = segment_bytes
        self.skeleton = Skeleton(file)
        self.skeleton.inline_constants()
        if segment_bytes and _hides_weights_in_functions(self.skeleton.model, segment_bytes):
            self.skeleton.model = _with_functions_inlined(self.skeleton.model)
        graph = self.skeleton.model.graph
        _lift_constants(graph)
        for index in reversed(range(len(graph.output))):
            if outputs and graph.output[index].name not in outputs:
                del graph.output[index]
        if segment_bytes:
            split_large_layers(self.skeleton.model, max(segment_bytes, _LEAST_PART_BYTES))
        self._flow = Flow(graph)
        self._stretches: dict[range, Stretch] = {}  # By their places in the flow's line.
        self.outputs = self._flow.outputs
        self.input_types = {value.name: value.type for value in graph.input if value.name in self._flow.inputs}
        self._declared_outputs = {value.name: value.type.tensor_type.elem_type for value in graph.output}

    def split_norms(self, sample: Sample) -> None:
        """Spell out the large normalisations that would end a stretch."""
        if split_instance_norms(self.skeleton.model, sample):
            self._flow = Flow(self.skeleton.model.graph)

    def use_strips(self, samples: Sequence[Sample]) -> None:
        """Find the stretches that can run in strips, given the tensors' shapes. Each will be a span."""
        model, flow = self.skeleton.model, self._flow
        # Engines fuse these with their neighbours, and a cut between them would change how a layer rounds.
        if not samples or not self._segment_bytes or any(node.op_type == "QuantizeLinear" for node in flow.line):
            return
        line: list[NodeProto] = []
        for entry in find_stretches(flow, Tensors(flow, samples), opset_of(model), self._segment_bytes):
            if isinstance(entry, Stretch):
                start = len(line)
                line += nodes_for_strips(model.graph, entry, samples[0])
                self._stretches[range(start, len(line))] = entry
            else:
                line.append(entry)
        self._flow = Flow(model.graph)  # The edits have added constants.
        self._flow.line = line

    def as_given(self) -> Span:
        """Give the whole model as a span, with its own inputs and outputs, for running the file itself."""
        flow = self._flow
        return Span(tuple(flow.line), flow.inputs, flow.outputs, frozenset(flow.outputs))

    def spans(self) -> list[Span]:
        """Give the spans in the order in which they run."""
        flow, cuts = self._flow, []
        if self._segment_bytes and flow.line:
            cuts = choose_cuts(self.skeleton.model, flow, self._segment_bytes, list(self._stretches))
        in_line = {name for node in flow.line for name in node.output}
        passed_on = [name for name in flow.outputs if name not in in_line]
        if passed_on and any(place.stop == len(flow.line) for place in self._stretches):
            cuts.append(len(flow.line))
        spans: list[Span] = []
        wanted = set(flow.outputs)
        for start, stop in reversed(list(itertools.pairwise([0, *cuts, len(flow.line)]))):
            nodes = flow.line[start:stop]
            made = [name for node in nodes for name in node.output]
            if not spans:  # The last also gives the outputs that no working node makes.
                made += passed_on
            outputs = tuple(name for name in made if name in wanted)
            inner = {name for node in nodes for name in node.output}
            inputs = tuple(name for name in self._dependencies(nodes, outputs).tensors if name not in inner)
            stretch = self._stretches.get(range(start, stop))
            strips = stretch.strips_for(inputs) if stretch else None
            spans.append(Span(tuple(nodes), inputs, outputs, frozenset(wanted), strips))
            wanted = wanted.difference(outputs).union(inputs)
        return spans[::-1]

    def _dependencies(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> Dependencies:
        reads = [name for node in nodes for name in reads_of(node)]
        return self._flow.dependencies([*reads, *outputs])

    def piece(self, span: Span, types: Mapping[str, TypeProto]) -> Piece:
        """Make a span into a model. `types` must cover the span's inputs.

        The outputs' shapes are left for the engine to infer, since declared ones can be wrong.
        """
        source = self.skeleton.model
        model = ModelProto(
            ir_version=max(source.ir_version, _INITIALIZERS_NEED_NO_INPUTS),
            opset_import=source.opset_import,
            functions=source.functions,
        )
        graph = model.graph
        graph.name = "segment"
        needed = self._dependencies(span.nodes, span.outputs)
        graph.node.extend(_in_order(span.nodes, needed.nodes, span.outputs))
        graph.initializer.extend(self._flow.weights[name] for name in needed.weights)
        graph.sparse_initializer.extend(self._flow.sparse_weights[name] for name in needed.sparse_weights)
        for name in span.inputs:
            if name not in types:
                raise PipelineError(f"the model reads a tensor {name!r} that nothing in it makes; export it again")
            graph.input.add(name=name, type=types[name])
        if span.strips:
            _free_divided_axes(graph, span.strips, span.outputs[0])
        for name in span.outputs:
            output = graph.output.add(name=name)
            if element := self._declared_outputs.get(name):
                output.type.tensor_type.elem_type = element
        if not any(list(subgraphs(node)) for node in graph.node):
            names = {"": ""}
            rename(graph, lambda name: names.setdefault(name, f"t{len(names)}"))
        return self._identified(model)

    def _identified(self, model: ModelProto) -> Piece:
        """Name a piece by its graph and by its weights' contents, wherever those lie."""
        content = ModelProto()
        content.CopyFrom(model)
        weights = {}
        for tensor in filter(is_external, tensors_in_model(content)):
            digest = self.skeleton.digest(tensor)
            weights[digest] = bytes_of(tensor)
            refer(tensor, digest, 0, 0)
        return Piece(model, hashlib.sha256(content.SerializeToString()).hexdigest(), weights, self.skeleton)


def _free_divided_axes(graph: GraphProto, strips: Strips, segment_name: str) -> None:
    """Let the inputs take any length where they are divided. Equal names would promise the engine equal lengths."""
    for value, axis in zip(graph.input, strips.inputs, strict=True):
        axes = value.type.tensor_type.shape.dim
        if axis and axes:
            axes[axis.index].dim_param = f"strip of {value.name} for {segment_name}"


def _hides_weights_in_functions(model: ModelProto, segment_bytes: int) -> bool:
    """Say whether functions must be inlined, since a call is one node and no cut can fall inside it."""
    if not model.functions:
        return False
    bodies = [node for function in model.functions for node in function.node]
    if any(is_external(tensor) for node in bodies for tensor in tensors_in_node(node)):
        return True
    flow = Flow(model.graph)
    names = {(function.domain, function.name) for function in model.functions}
    return any(flow.weight_bytes(node) > segment_bytes for node in flow.line if (node.domain, node.op_type) in names)


def _with_functions_inlined(model: ModelProto) -> ModelProto:
    """ONNX's inliner ignores the defaults of a function's attributes, so each call is first made to state them."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    for node in all_nodes(model):
        function = functions.get((node.domain, node.op_type, node.overload))
        if function is None:
            continue
        stated = {attribute.name: attribute for attribute in node.attribute}
        for default in function.attribute_proto:
            if default.name not in stated:
                node.attribute.append(default)
            elif stated[default.name].ref_attr_name:
                return model  # Whether the default applies depends on who calls the caller. The engine can tell.
    return inliner.inline_local_functions(model)


def _lift_constants(graph: GraphProto) -> None:
    """Turn the weights in Constant nodes into initializers, which engines can map."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _in_order(working: Sequence[NodeProto], repeated: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Give the working nodes, with each repeated node just before its first reader."""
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
