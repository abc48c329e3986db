"""From a document to a graph, or to every problem in it at once.

A node at fault gets an unknown type, which agrees with everything, so that it causes no false problems downstream.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from tightrope.nodes.control_ops import Choose
from tightrope.nodes.intake import Intake, TakeImage, TakeTensor, TakeText
from tightrope.nodes.ops.infer import Infer as InferOp
from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.calls import call, infer, op_of, wires_of
from tightrope.runtime.checking.order import in_order, names_read
from tightrope.runtime.checking.scope import Binding, Fault, Fields, Scope, Value
from tightrope.runtime.checking.states import close_state, open_state
from tightrope.runtime.checking.wiring import Wire, as_image, by_port
from tightrope.runtime.graph.ports import ports_of
from tightrope.runtime.graph.steps import Call, Graph, Loop, ModelUse, State, Step
from tightrope.schemas.document import Document
from tightrope.schemas.errors import KeyPath, PipelineError, did_you_mean
from tightrope.schemas.facts import Source
from tightrope.schemas.spec import InitialModel, InputSpec, ModelSpec, NodeSpec, Reference
from tightrope.schemas.types import (
    UNKNOWN,
    ImageType,
    ListType,
    PhotoType,
    TensorType,
    TextType,
    Type,
    either,
)

_BLOCK_KEYS = {"element": "as", "nodes": "nodes", "keep": "keep", "outputs": "outputs"}


class Outside(Protocol):
    """All the I/O that checking needs."""

    def model(self, name: str, spec: ModelSpec, folder: Path) -> Source: ...

    def file(self, name: str, folder: Path) -> Path: ...


def check(document: Document, outside: Outside) -> Graph:
    return _Checker(outside).graph(document)


def _declared(spec: InputSpec) -> Type:
    return {"image": PhotoType(), "text": TextType()}.get(spec.type) or TensorType(spec.dtype, spec.shape)


def _intake(spec: InputSpec, kind: Type) -> Intake:
    if isinstance(kind, TensorType):
        return TakeTensor(dtype=kind.dtype, shape=kind.shape)
    return TakeImage(max_pixels=spec.max_pixels) if spec.type == "image" else TakeText()


class _Checker:
    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._builder = Builder()
        self._states: list[State] = []

    def graph(self, document: Document) -> Graph:
        builder, steps = self._builder, list[Step]()
        taken = {}
        for name, spec in document.spec.inputs.items():
            value = builder.slot(UNKNOWN if ("inputs", name) in document.broken else _declared(spec))
            taken[name] = replace(value, where=document.locate(("inputs", name)))
            builder.open_tensors.add(value.read.slot)
        scope = Scope(document, ChainMap(), steps, {})
        fields = self._pipeline(scope, dict(taken)).fields
        outputs = {name: builder.whole(scope, name, binding).read for name, binding in fields.items()}
        if builder.problems:
            raise PipelineError(*builder.problems)
        inputs, intakes = {}, []
        for name, value in taken.items():
            given, op = builder.slot(), _intake(document.spec.inputs[name], builder.types[value.read.slot])
            inputs[name] = given.read.slot
            intakes.append(Call(name=name, op=op, args=(given.read,), output=value.read.slot, takes_null=True))
        states = tuple(self._states)
        return Graph((*intakes, *steps), inputs, outputs, builder.constants, states, builder.types, builder.models)

    def _finder(self, document: Document) -> Callable[[str], Path]:
        return lambda name: self._outside.file(name, document.folder)

    def _models(self, scope: Scope) -> dict[str, str | None]:
        builder, document = self._builder, scope.document
        names: dict[str, str | None] = dict.fromkeys(document.spec.models)
        for name, spec in document.spec.models.items():
            if ("models", name) in document.broken:
                continue
            with builder.reporting(document, ("models", name)):
                source = self._outside.model(name, spec, document.folder)
                use = ModelUse(spec, source, ports_of(spec, source.signature), folder=document.folder)
                key = name if builder.models.get(name, use) == use else scope.prefix + name
                builder.models[key] = use
                names[name] = key
        return names

    def _pipeline(self, outer: Scope, inputs: dict[str, Binding]) -> Fields:
        builder, document = self._builder, outer.document
        spec = document.spec
        builder.problems.update(dict.fromkeys(document.problems))
        scope = replace(outer, names=ChainMap(inputs), models=self._models(outer))
        above = next(iter(inputs)) if len(inputs) == 1 else None
        for section, names in (("state", spec.state), ("nodes", spec.nodes)):
            for name in names:
                if name in spec.inputs or (section == "nodes" and name in spec.state):
                    with builder.reporting(document, (section, name)):
                        raise Fault(f"the name {name!r} is taken by an input or a state; choose another")
        opened: dict[str, tuple[Value, Value]] = {}

        def state(name: str) -> Binding:
            label, find = scope.prefix + name, self._finder(document)
            opened[name] = open_state(builder, scope, label, spec.state[name], find, partial(self._initial, label))
            return opened[name][1]

        starts = {name: each.initial for name, each in spec.state.items()}
        others = {
            name: (names_read(NodeSpec(wiring=start.wiring)) if isinstance(start, InitialModel) else set(), state)
            for name, start in starts.items()
        }
        self._block(scope, spec.nodes, ("nodes",), above, others)
        for name, (kept, current) in opened.items():
            with builder.reporting(document, ("state", name)):
                self._states.append(close_state(builder, scope, scope.prefix + name, spec.state[name], kept, current))
        last = next(reversed(spec.nodes))
        return self._fields(scope, spec.outputs or {last: last}, ("outputs",))

    def _initial(self, name: str, scope: Scope, initial: InitialModel) -> Binding:
        wires = wires_of(self._builder, scope, initial.wiring, ("state", name.removeprefix(scope.prefix), "initial"))
        return infer(self._builder, scope, name, initial.model, wires)

    def _fields(self, scope: Scope, outputs: Mapping[str, Reference], path: KeyPath) -> Fields:
        fields = {
            name: self._builder.binding_at(scope, reference, (*path, name)) for name, reference in outputs.items()
        }
        return Fields(fields, scope.guards)

    def _block(
        self,
        scope: Scope,
        nodes: Mapping[str, NodeSpec],
        path: KeyPath,
        first_above: str | None,
        states: Mapping[str, tuple[set[str], Callable[[str], Binding]]] = {},
    ) -> None:
        builder, document = self._builder, scope.document
        above = dict(zip(nodes, [first_above, *nodes], strict=False))
        reads = {name: used for name, (used, _) in states.items()}
        for name, node in nodes.items():
            implicit = above[name] if node.wiring is None and node.for_each is None else None
            reads[name] = names_read(node) | ({implicit} if implicit else set())
        order, cycles = in_order(reads)
        paths = {name: (*path, name) if name in nodes else ("state", name) for name in reads}
        for cycle in cycles:
            with builder.reporting(document, paths[cycle[0]]):
                hint = "a node without `in` reads the one above it, and a value for the next item belongs in `state`"
                raise Fault(f"these read each other in a cycle: {' -> '.join([*cycle, cycle[0]])}; {hint}")
        for name in reads:  # So that a name at fault, or in a cycle, still resolves.
            scope.names.maps[0].setdefault(name, builder.slot())
        for name in order:
            if paths[name] not in document.broken:
                with builder.reporting(document, paths[name]):
                    made = (
                        self._node(scope, nodes[name], paths[name], above[name])
                        if name in nodes
                        else states[name][1](name)
                    )
                    scope.names[name] = _located(made, document.locate(paths[name]))

    def _node(self, scope: Scope, node: NodeSpec, path: KeyPath, above: str | None) -> Binding:
        builder, name = self._builder, f"{scope.prefix}{path[-1]}"
        if node.when is None:
            if node.otherwise is not None:
                raise Fault("`else` needs a `when`", "else")
            return self._body(scope, name, node, path, above)
        condition = builder.slot()
        with builder.reporting(scope.document, path):
            condition = builder.condition(scope, name, node.when, "when")
        made = self._body(replace(scope, guards=(*scope.guards, condition.read.slot)), name, node, path, above)
        if node.otherwise is None:
            return made
        first, second = builder.whole(scope, name, made), builder.value(scope, name, node.otherwise, "else")
        kind = either(first.type, second.type)
        chosen = builder.call(scope, name, Choose(), [condition, first, second], takes_null=True, gives=kind)
        return replace(chosen, model=descended(chosen, [first, second]).model)

    def _body(self, scope: Scope, name: str, node: NodeSpec, path: KeyPath, above: str | None) -> Binding:
        if node.for_each is not None:
            return self._loop(scope, name, node, path)
        if node.op is None:
            hint = "".join(did_you_mean(key, ("op", "for_each")) for key in node.parameters)
            raise Fault(f"a node needs `op` or `for_each`{'; check the spelling' if 'did you' in hint else ''}")
        for field in _BLOCK_KEYS.keys() & node.model_fields_set:
            raise Fault(f"`{_BLOCK_KEYS[field]}` belongs to a `for_each` block, not to an op", _BLOCK_KEYS[field])
        builder = self._builder
        wires = wires_of(builder, scope, above if node.wiring is None else node.wiring, path)
        if isinstance(node.op, str) and node.op == "pipeline":
            return self._include(scope, name, scope.document.includes[path], wires)
        op = op_of(node, find := self._finder(scope.document))
        if isinstance(op, InferOp):
            return infer(builder, scope, name, op.model, wires, implicit=node.wiring is None)
        if node.wiring is None and above is None:
            raise Fault("the pipeline has several inputs, so its first node needs `in`")
        return call(builder, scope, name, node, op, wires, find)

    def _include(self, scope: Scope, name: str, document: Document, wires: list[Wire]) -> Fields:
        builder, inputs = self._builder, dict[str, Binding]()
        for port, wire in by_port(wires, document.spec.inputs).items():
            value = builder.whole(scope, name, wire.binding)
            wanted = UNKNOWN if ("inputs", port) in document.broken else _declared(document.spec.inputs[port])
            if isinstance(wanted, PhotoType):
                value = as_image(builder, scope, name, value) if value.type == UNKNOWN else value
                fits = isinstance(value.type, PhotoType | ImageType)
            elif isinstance(wanted, TensorType) and isinstance(value.type, TensorType):
                fits = value.type.agrees_with(wanted)
            else:
                fits = UNKNOWN in (wanted, value.type) or value.type == wanted
            if not fits:
                needed = "an image" if isinstance(wanted, PhotoType) else wanted
                raise Fault(f"{wire.gives(value)}, but input {port!r} of {document.name} needs {needed}")
            inputs[port] = value
        return self._pipeline(replace(scope, document=document, prefix=f"{name}/"), inputs)

    def _loop(self, scope: Scope, name: str, node: NodeSpec, path: KeyPath) -> Value:
        builder = self._builder
        for key in (*node.parameters, *(["op"] if node.op else []), *(["in"] if node.wiring else [])):
            keys = ("for_each", "when", "else", *_BLOCK_KEYS.values())
            with builder.reporting(scope.document, (*path, key)):
                raise Fault(f"a `for_each` block has no key {key!r}{did_you_mean(key, keys)}")
        over = builder.whole(scope, name, self._builder.binding_at(scope, node.for_each or "", (*path, "for_each")))
        listed = over.type
        if isinstance(listed, TensorType) and listed.shape != ():
            rows = listed.shape[0] if listed.shape else None
            listed = ListType(TensorType(listed.dtype, listed.shape and listed.shape[1:]), rows)
        if not isinstance(listed, ListType):
            with builder.reporting(scope.document, (*path, "for_each")):
                if listed != UNKNOWN:
                    raise Fault(f"`for_each` needs a list, but {node.for_each} gives {listed}")
            listed = ListType()
        element = descended(builder.slot(listed.element), [over])
        names = scope.names.new_child({node.element: element})
        inner = replace(scope, names=names, steps=[], prefix=f"{name}/", guards=(), in_loop=True)
        if node.element in node.nodes:
            raise Fault(f"the name {node.element!r} is taken by the element; choose another", "nodes", node.element)
        self._block(inner, node.nodes, (*path, "nodes"), node.element)
        keep = None if node.keep is None else builder.condition(inner, name, node.keep, "keep").read.slot
        last = names[next(reversed(node.nodes), node.element)]
        gathered = self._fields(inner, node.outputs, (*path, "outputs")) if node.outputs else last
        result = builder.whole(inner, name, gathered)
        made = builder.slot(ListType(result.type, listed.most))
        scope.steps.append(
            Loop(
                name=name,
                guards=scope.guards,
                over=over.read,
                element=element.read.slot,
                steps=tuple(inner.steps),
                result=result.read,
                keep=keep,
                output=made.read.slot,
            )
        )
        return descended(made, [over])


def _located(binding: Binding, where: str) -> Binding:
    if isinstance(binding, Fields):
        return replace(binding, fields={name: _located(each, where) for name, each in binding.fields.items()})
    return replace(binding, where=where)
