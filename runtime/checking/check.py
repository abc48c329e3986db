"""From a document to a graph, or to every problem in it at once.

A node at fault gets an unknown type, which agrees with everything, so that it causes no false problems downstream.

Nothing here reads a file or starts anything. What the document names comes in as `Resources`, and each op goes out as a
`BindRequest`, which is why the functions on the way to an op are generators. build_graph.py does the reading.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tightrope.nodes.control_ops import Choose
from tightrope.nodes.ops.generate import Generate
from tightrope.nodes.ops.infer import Infer as InferOp
from tightrope.nodes.stateful import StatefulOp
from tightrope.runtime.checking.builder import Builder, descended
from tightrope.runtime.checking.calls import call, infer, wires_of
from tightrope.runtime.checking.generating import generate, part_name, uses_of
from tightrope.runtime.checking.names import check_partial, flat_names
from tightrope.runtime.checking.op_state import call_with_state
from tightrope.runtime.checking.order import in_order, names_in, names_read
from tightrope.runtime.checking.repeats import carried_value, close_carry, initial_values
from tightrope.runtime.checking.resources import Checking, Resources
from tightrope.runtime.checking.scope import Binding, Fault, Fields, Scope, Value
from tightrope.runtime.checking.states import OpenState, close_state, open_state
from tightrope.runtime.checking.wiring import Wire, as_image, by_port
from tightrope.runtime.graph.ports import ports_of
from tightrope.runtime.graph.steps import Call, Graph, Loop, ModelUse, Repeat, State, Step
from tightrope.schemas.document import Document
from tightrope.schemas.errors import KeyPath, PipelineError, did_you_mean, nearest
from tightrope.schemas.generative import DECODER, GenerativeSource
from tightrope.schemas.spec import InitialModel, NodeSpec, Reference
from tightrope.schemas.types import UNKNOWN, ListType, NumberType, PhotoType, TensorType, Type, either

# The keys that only blocks have, by the name of their field in NodeSpec.
_BLOCK_KEYS = {"element": "as", "nodes": "nodes", "outputs": "outputs"}
_LOOP_KEYS = {"for_each": "for_each", "keep": "keep", **_BLOCK_KEYS}
_REPEAT_KEYS = {"repeat": "repeat", "carry": "carry", "until": "until", **_BLOCK_KEYS}


@dataclass(frozen=True, slots=True)
class CheckedGraph:
    """A graph, and the files that its ops and states were read from, in the order of its steps."""

    graph: Graph
    files: tuple[Path, ...]


def check_document(document: Document, resources: Resources) -> Checking[CheckedGraph]:
    """Check the wiring, types and order of a whole pipeline. Raises PipelineError with every problem found."""
    return _Checker().graph(document, resources)


class _Checker:
    def __init__(self) -> None:
        self._builder = Builder()
        self._states: list[State] = []

    def graph(self, document: Document, resources: Resources) -> Checking[CheckedGraph]:
        builder = self._builder
        steps: list[Step] = []
        scope = Scope(document, resources, ChainMap(), steps, {})
        kinds = resources.inputs
        input_values = {}
        for name in document.spec.inputs:
            value = builder.slot(kinds[name].declared_type() if name in kinds else UNKNOWN)
            input_values[name] = replace(value, where=document.locate(("inputs", name)))
            builder.open_tensors.add(value.read.slot)
        names: dict[str, Binding] = dict(input_values)  # The nodes and states are added to it.
        results = yield from self._pipeline(scope, names)
        values = {name: builder.whole(scope, name, binding) for name, binding in results.fields.items()}
        outputs = {name: value.read for name, value in values.items()}
        for name in document.spec.partial:
            with builder.reporting(document, ("partial",)):
                check_partial(name, values)
        if builder.problems:
            raise PipelineError(*builder.problems)

        # The steps that take the inputs come first, but only now is it known what their readers need.
        inputs, input_steps = {}, []
        for name, value in input_values.items():
            given = builder.slot()
            kind = kinds[name].narrowed_to(builder.types[value.read.slot])
            inputs[name] = given.read.slot
            input_steps.append(Call(name=name, op=kind, args=(given.read,), output=value.read.slot, takes_null=True))
        all_steps, states = (*input_steps, *steps), tuple(self._states)
        graph = Graph(all_steps, inputs, outputs, builder.constants, states, builder.types, builder.models)
        partial = tuple(dict.fromkeys(document.spec.partial))
        graph = replace(graph, names=dict(flat_names(names)), partial=partial, request=builder.request_slot)
        return CheckedGraph(graph, tuple(builder.files))

    def _models(self, scope: Scope) -> dict[str, str | None]:
        """Add the document's models to the graph, and return the name that each has there; None for one at fault."""
        builder, document = self._builder, scope.document
        names: dict[str, str | None] = dict.fromkeys(document.spec.models)
        for name, attempt in scope.resources.models.items():
            with builder.reporting(document, ("models", name)):
                spec, source = document.spec.models[name], builder.use(attempt)
                if isinstance(source, GenerativeSource):
                    parts = uses_of(spec, source, document.folder)
                    use = parts[DECODER]
                else:
                    use = ModelUse(spec, source, ports_of(spec, source.signature), folder=document.folder)
                key = name if builder.models.get(name, use) == use else scope.prefix + name
                builder.models[key] = use
                names[name] = key
                if isinstance(source, GenerativeSource):
                    builder.generative[key] = source
                    builder.models |= {part_name(key, part): own for part, own in parts.items()}
        return names

    def _pipeline(self, outer: Scope, inputs: dict[str, Binding]) -> Checking[Fields]:
        """Check the top document or an included one, given what its inputs stand for. Returns its outputs."""
        builder, document = self._builder, outer.document
        spec = document.spec
        builder.problems.update(dict.fromkeys(document.problems))
        sole_input = next(iter(inputs)) if len(inputs) == 1 else None
        scope = replace(outer, names=ChainMap(inputs), models=self._models(outer))
        clashes = [("state", name) for name in spec.state if name in spec.inputs]
        clashes += [("nodes", name) for name in spec.nodes if name in spec.inputs or name in spec.state]
        for path in clashes:
            builder.report(document, path, f"the name {path[1]!r} is taken by an input or a state; choose another")
        opened = yield from self._block(scope, spec.nodes, ("nodes",), sole_input, spec.state)
        for name, state in opened.items():
            with builder.reporting(document, ("state", name)):
                self._states.append(close_state(builder, scope, name, state))
        last = next(reversed(spec.nodes))
        return self._fields(scope, spec.outputs or {last: last}, ("outputs",))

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
        states: Collection[str] = (),
    ) -> Checking[dict[str, OpenState]]:
        """Check nodes and open states, each after those that it reads. The first node's default `in` is given."""
        builder, document = self._builder, scope.document
        above = dict(zip(nodes, [first_above, *nodes], strict=False))
        reads = {name: _names_read_by_state(document, name) for name in states}
        for name, node in nodes.items():
            reads[name] = names_read(node)
            if node.wiring is None and not node.is_block:
                reads[name] |= names_in(above[name])
        order, cycles = in_order(reads)
        paths = {name: (*path, name) if name in nodes else ("state", name) for name in reads}
        for cycle in cycles:
            hint = "a node without `in` reads the one above it, and a value for the next item belongs in `state`"
            chain = " -> ".join([*cycle, cycle[0]])
            builder.report(document, paths[cycle[0]], f"these read each other in a cycle: {chain}; {hint}")
        for name in reads:  # So that a name at fault, or in a cycle, still resolves.
            scope.names.maps[0].setdefault(name, builder.slot())

        opened = {}
        for name in order:
            if paths[name] in document.broken:
                continue
            with builder.reporting(document, paths[name]):
                if name in nodes:
                    made = yield from self._node(scope, nodes[name], paths[name], above[name])
                else:
                    opened[name] = open_state(builder, scope, name)
                    made = opened[name].current
                scope.names[name] = _located(made, document.locate(paths[name]))
        return opened

    def _node(self, scope: Scope, node: NodeSpec, path: KeyPath, above: str | None) -> Checking[Binding]:
        """Check a node together with its `when` and `else`."""
        builder, name = self._builder, f"{scope.prefix}{path[-1]}"
        if node.when is None:
            if node.otherwise is not None:
                raise Fault("`else` needs a `when`", "else")
            return (yield from self._body(scope, name, node, path, above))
        condition = builder.slot()
        with builder.reporting(scope.document, path):
            condition = builder.condition(scope, name, node.when, "when")
        guarded = replace(scope, guards=(*scope.guards, condition.read.slot))
        made = yield from self._body(guarded, name, node, path, above)
        if node.otherwise is None:
            return made
        first = builder.whole(scope, name, made)
        second = builder.value(scope, name, node.otherwise, "else")
        kind = either(first.type, second.type)
        chosen = builder.call(scope, name, Choose(), [condition, first, second], takes_null=True, gives=kind)
        return replace(chosen, model=descended(chosen, [first, second]).model)

    def _body(self, scope: Scope, name: str, node: NodeSpec, path: KeyPath, above: str | None) -> Checking[Binding]:
        """Check what a node does: a loop, an included pipeline, a model or an op."""
        if node.for_each is not None:
            return (yield from self._loop(scope, name, node, path))
        if node.repeat is not None:
            return (yield from self._repeat(scope, name, node, path))
        if node.op is None:
            is_misspelt = any(nearest(key, ("op", "for_each", "repeat")) for key in node.parameters)
            hint = "; check the spelling" if is_misspelt else ""
            raise Fault(f"a node needs `op` or `for_each` or `repeat`{hint}")
        for field, key in {"keep": "keep", **_BLOCK_KEYS}.items():
            if field in node.model_fields_set:
                raise Fault(f"`{key}` belongs to a `for_each` block, not to an op", key)
        builder = self._builder
        wires = wires_of(builder, scope, above if node.wiring is None else node.wiring, path)
        if path in scope.document.includes:
            return (yield from self._include(scope, name, path, wires))
        op = builder.use(scope.resources.ops[path])
        if isinstance(op, InferOp):
            return infer(builder, scope, name, op.model, wires, implicit=node.wiring is None)
        if node.wiring is None and above is None:
            raise Fault("the pipeline has several inputs, so its first node needs `in`")
        if isinstance(op, Generate):
            return generate(builder, scope, name, op, wires)
        if isinstance(op, StatefulOp):
            return (yield from call_with_state(builder, scope, name, op, wires, self._states))
        return (yield from call(builder, scope, name, op, wires))

    def _include(self, scope: Scope, name: str, path: KeyPath, wires: list[Wire]) -> Checking[Fields]:
        builder, document = self._builder, scope.document.includes[path]
        inner = replace(scope, document=document, resources=scope.resources.includes[path], prefix=f"{name}/")
        inputs: dict[str, Binding] = {}
        for port, wire in by_port(wires, document.spec.inputs).items():
            value = builder.whole(scope, name, wire.binding)
            kind = inner.resources.inputs.get(port)
            if kind and value.type == UNKNOWN and isinstance(kind.declared_type(), PhotoType):
                value = as_image(builder, scope, name, value)
            if kind and not kind.accepts(value.type):
                raise Fault(f"{wire.gives(value)}, but input {port!r} of {document.name} needs {kind.describe()}")
            inputs[port] = value
        return (yield from self._pipeline(inner, inputs))

    def _loop(self, scope: Scope, name: str, node: NodeSpec, path: KeyPath) -> Checking[Value]:
        builder, document = self._builder, scope.document
        self._report_unknown_keys(document, path, node, "for_each", _LOOP_KEYS)
        over = builder.whole(scope, name, builder.binding_at(scope, node.for_each or "", (*path, "for_each")))
        listed = _as_list(over.type)
        if listed is None:
            message = f"`for_each` needs a list, but {node.for_each} gives {over.type}"
            builder.report(document, (*path, "for_each"), message)
            listed = ListType()
        element = descended(builder.slot(listed.element), [over])
        names = scope.names.new_child({node.element: element})
        inner = replace(scope, names=names, steps=[], prefix=f"{name}/", guards=(), in_loop=True)
        if node.element in node.nodes:
            raise Fault(f"the name {node.element!r} is taken by the element; choose another", "nodes", node.element)
        yield from self._block(inner, node.nodes, (*path, "nodes"), node.element)
        keep = None if node.keep is None else builder.condition(inner, name, node.keep, "keep").read.slot
        result = self._result(inner, name, node, path, node.element)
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

    def _repeat(self, scope: Scope, name: str, node: NodeSpec, path: KeyPath) -> Checking[Value]:
        builder, document = self._builder, scope.document
        self._report_unknown_keys(document, path, node, "repeat", _REPEAT_KEYS)
        if not node.nodes:
            raise Fault("a `repeat` block needs `nodes`")
        for section, keys in (("carry", node.carry), ("nodes", node.nodes)):
            if node.counter in keys:
                raise Fault(f"the name {node.counter!r} is taken by the turn; choose another", section, node.counter)
        if taken := [key for key in node.nodes if key in node.carry]:
            raise Fault(f"the name {taken[0]!r} is taken by a carried value; choose another", "nodes", taken[0])
        initial = initial_values(builder, scope, name, node, path)
        current = {key: carried_value(builder, value) for key, value in initial.items()}
        turn = builder.slot(NumberType())
        names = scope.names.new_child({node.counter: turn, **current})
        inner = replace(scope, names=names, steps=[], prefix=f"{name}/", guards=(), in_loop=True)
        first_input = next(iter(node.carry), node.counter)
        yield from self._block(inner, node.nodes, (*path, "nodes"), first_input)
        carries = []
        for key, carry in node.carry.items():
            with builder.reporting(document, (*path, "carry", key)):
                carries.append(close_carry(builder, inner, name, key, carry.next, initial[key], current[key]))
        until = None if node.until is None else builder.condition(inner, name, node.until, "until").read
        result = self._result(inner, name, node, path, first_input)
        made = builder.slot(result.type)
        scope.steps.append(
            Repeat(
                name=name,
                guards=scope.guards,
                most_turns=node.repeat,
                turn=turn.read.slot,
                carries=tuple(carries),
                steps=tuple(inner.steps),
                until=until,
                result=result.read,
                output=made.read.slot,
            )
        )
        # Only an image from outside the block is still there afterwards.
        return descended(replace(made, model=result.model), list(initial.values()))

    def _result(self, inner: Scope, name: str, node: NodeSpec, path: KeyPath, if_empty: str) -> Value:
        """Give the value of one pass through a block: its `outputs`, or else its last node."""
        last = inner.names[next(reversed(node.nodes), if_empty)]
        gathered = self._fields(inner, node.outputs, (*path, "outputs")) if node.outputs else last
        return self._builder.whole(inner, name, gathered)

    def _report_unknown_keys(
        self, document: Document, path: KeyPath, node: NodeSpec, kind: str, known: Mapping[str, str]
    ) -> None:
        others = {"op": "op", "wiring": "in", **_LOOP_KEYS, **_REPEAT_KEYS}
        misplaced = [key for field, key in others.items() if field not in known and getattr(node, field)]
        for key in (*node.parameters, *misplaced):
            hint = did_you_mean(key, ("when", "else", *known.values()))
            self._builder.report(document, (*path, key), f"a `{kind}` block has no key {key!r}{hint}")


def _names_read_by_state(document: Document, name: str) -> set[str]:
    initial = document.spec.state[name].initial
    return names_in(initial.wiring) if isinstance(initial, InitialModel) else set()


def _as_list(given: Type) -> ListType | None:
    """Give the type as `for_each` sees it, or None if it has no elements. A tensor is a list of its rows."""
    if isinstance(given, ListType):
        return given
    if given == UNKNOWN:
        return ListType()
    if not isinstance(given, TensorType) or given.shape == ():
        return None
    if given.shape is None:
        return ListType(TensorType(given.dtype))
    return ListType(TensorType(given.dtype, given.shape[1:]), given.shape[0])


def _located(binding: Binding, where: str) -> Binding:
    """Give the binding, marked with the file and line of the node that makes it."""
    if isinstance(binding, Fields):
        return replace(binding, fields={name: _located(field, where) for name, field in binding.fields.items()})
    return replace(binding, where=where)
