"""Estimates the size of every value and call for one item, from the ops' contracts and the models' measurements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tightrope.nodes.input_kind import InputKind
from tightrope.nodes.inputs.image import ImageInput
from tightrope.runtime.graph.parts import NoSuchPart, type_at
from tightrope.runtime.graph.plan import MOST_QUEUED_RESULT_BYTES, Sizes
from tightrope.runtime.graph.steps import Call, Copy, Graph, Infer, Loop, Read, Repeat
from tightrope.runtime.graph.walk import StepVisitor, walk
from tightrope.schemas.errors import InputError
from tightrope.schemas.facts import ModelFacts, Probe
from tightrope.schemas.types import TYPICAL_SIDE, UNKNOWN, ImageType, ListType, PhotoType, TensorType, Type
from tightrope.schemas.values import size_of

Probes = Mapping[str, Probe]  # By the name of a model's input.

_SMALL_PHOTO = PhotoType(TYPICAL_SIDE, TYPICAL_SIDE)
_HUGE_PHOTOS = PhotoType(6_000, 8_000), PhotoType(9_000, 12_000)


def estimate_sizes(graph: Graph, item: Mapping[str, Type] | None = None) -> Sizes:
    """Estimate for the item whose inputs have these types, or else for an ordinary one."""
    if item is None:
        return _Estimator(graph, graph.facts, _ordinary_item(graph)).sizes()
    return _Estimator(graph, graph.facts, item, is_real=True).sizes()


def probes_wanted(graph: Graph, facts: Mapping[str, ModelFacts]) -> dict[str, Probes]:
    """Give the inputs to measure with, for the models that are not in `facts` and whose inputs are known by now.

    A model is left out while the size of its input depends on another that has not been measured. So prepare those
    that this gives and ask again, until it gives none.
    """
    estimator = _Estimator(graph, facts, _ordinary_item(graph))
    return {model: probes for model, probes in estimator.probes.items() if model not in estimator.waiting_models}


def declared_probes(graph: Graph) -> dict[str, Probes]:
    """Give inputs for every model, taking the outputs of earlier models to be as they are declared."""
    return _Estimator(graph, {}, _ordinary_item(graph)).probes


def _ordinary_item(graph: Graph) -> dict[str, Type]:
    """Give the types of the inputs that plans are made for.

    Where nothing limits how much of a photo reaches a model, no size is ordinary, and a large one would shut out a
    pipeline that is only ever given small ones. Such a plan is made for a small photo, and grows for larger ones.
    """
    item = {name: kind.example_type() for name, kind in graph.input_kinds.items()}
    photos = [name for name, kind in graph.input_kinds.items() if _is_photo_of_any_size(kind)]
    if not photos or not graph.models:
        return item
    large, larger = (_Estimator(graph, {}, item | dict.fromkeys(photos, photo)) for photo in _HUGE_PHOTOS)
    if larger.model_input_bytes() > 2 * large.model_input_bytes():
        return item | dict.fromkeys(photos, _SMALL_PHOTO)
    return item


def _is_photo_of_any_size(kind: InputKind) -> bool:
    return isinstance(kind, ImageInput) and kind.max_pixels is None


class _Estimator(StepVisitor):
    """Follows one item's types through the graph. `is_real` says that the item exists, and is not an example."""

    def __init__(
        self, graph: Graph, facts: Mapping[str, ModelFacts], item: Mapping[str, Type], *, is_real: bool = False
    ) -> None:
        self._graph = graph
        self._facts = facts
        self._item = item
        self._is_real = is_real
        self._types = dict(graph.types)
        self._values = {slot: size_of(value) for slot, value in graph.constants.items()}
        self._scratch: dict[int, int] = {}
        self._model_inputs: dict[int, Mapping[str, TensorType]] = {}
        self._lengths: dict[int, int | None] = {}
        self._assumed: dict[str, Type] = {}
        self._open_models: set[str] = set()
        self._loop_depth = 0
        self._waiting_slots: set[int] = set()  # Their sizes depend on a model that has not been measured.
        self.probes: dict[str, Probes] = {}  # For each model that has not been measured.
        self.waiting_models: set[str] = set()  # Their probes read such a slot.
        self._steps_by_model = Counter(step.model for step in walk(graph.steps) if isinstance(step, Infer))
        self._growing_states = {state.current for state in graph.states if state.ranges}
        self.visit_block(graph.steps)

    def sizes(self) -> Sizes:
        outputs = sum(self._values.get(read.slot, 0) for read in self._graph.outputs.values())
        queued, open_models = min(outputs, MOST_QUEUED_RESULT_BYTES), frozenset(self._open_models)
        return Sizes(self._values, self._scratch, self._model_inputs, self._lengths, queued, self._assumed, open_models)

    def model_input_bytes(self) -> int:
        return sum(kind.nbytes for inputs in self._model_inputs.values() for kind in inputs.values())

    def visit_calls(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            if isinstance(call.op, InputKind):
                self._take_in(call, call.op)
            self._pass_on_waiting(call.reads, call.output)
            args = [self._type(read) for read in call.args]
            named = {port: self._type(read) for port, read in call.named.items()}
            try:
                contract = call.op.contract(*args, **named)
            except (ValueError, InputError):  # Only the example is at fault: real items are sized when they come.
                self._set(call.output, self._graph.types[call.output])
                self._scratch[call.output] = 0
            else:
                # A state that grows may start empty, which says nothing of the size that models will see.
                is_growing = call.output in self._growing_states
                self._set(call.output, self._graph.types[call.output] if is_growing else contract.output)
                self._scratch[call.output] = contract.scratch_bytes

    def visit_infer(self, step: Infer) -> None:
        probes = {name: self._probe(step, name) for name in step.inputs}
        inputs = self._model_inputs[step.writes[0]] = {name: probe.type for name, probe in probes.items()}
        if facts := self._facts.get(step.model):
            self._set_measured_outputs(step, facts, inputs)
            return
        if step.model not in self.probes:
            self.probes[step.model] = self._with_allowed_batch(step.model, probes)
            if any(read.slot in self._waiting_slots for read in step.reads):
                self.waiting_models.add(step.model)
        for slot in step.writes:
            declared = self._graph.types[slot]
            self._set(slot, declared)
            if not (isinstance(declared, TensorType) and declared.is_concrete):
                self._waiting_slots.add(slot)

    def visit_copy(self, step: Copy) -> None:
        self._pass_on_waiting(step.reads, step.output)
        self._set(step.output, self._type(step.source))
        self._values[step.output] = max(self._values[step.output], self._size(step.source))

    def visit_loop(self, step: Loop) -> None:
        over, most = self._type(step.over), None
        if isinstance(over, ListType):
            most = over.most
            self._set(step.element, over.element)
        elif isinstance(over, TensorType) and over.shape:
            most = over.shape[0]
            self._set(step.element, TensorType(over.dtype, over.shape[1:]))
        self._pass_on_waiting((step.over,), step.element)
        self._loop_depth += 1
        self.visit_block(step.steps)
        self._loop_depth -= 1
        self._pass_on_waiting((step.over, step.result), step.output)
        self._lengths[step.output] = most
        result = self._type(step.result)
        self._set(step.output, ListType(result, most))
        self._values[step.output] += max(0, self._size(step.result) - result.nbytes) * (most or 1)

    def visit_repeat(self, step: Repeat) -> None:
        """The plan is made for the first turn. A carried value that grows is counted when it does."""
        self._set(step.turn, self._graph.types[step.turn])
        for carry in step.carries:
            self._pass_on_waiting((carry.initial,), carry.slot)
            self._set(carry.slot, self._type(carry.initial))
        self.visit_block(step.steps)
        for carry in step.carries:
            self._values[carry.slot] = max(self._values[carry.slot], self._size(carry.initial), self._size(carry.next))
        self._pass_on_waiting((step.result,), step.output)
        self._set(step.output, self._type(step.result))
        self._values[step.output] = max(self._values[step.output], self._size(step.result))

    def _take_in(self, call: Call, kind: InputKind) -> None:
        given = self._item.get(call.name) or kind.example_type()
        self._types[call.args[0].slot] = given
        if _is_photo_of_any_size(kind):
            self._assumed[call.name] = given

    def _pass_on_waiting(self, reads: tuple[Read, ...], output: int) -> None:
        if self._waiting_slots and any(read.slot in self._waiting_slots for read in reads):
            self._waiting_slots.add(output)

    def _type(self, read: Read, types: Mapping[int, Type] | None = None) -> Type:
        try:
            return type_at((types or self._types)[read.slot], read.path)
        except NoSuchPart:
            return UNKNOWN

    def _size(self, read: Read) -> int:
        return self._type(read).nbytes if read.path else self._values.get(read.slot, 0)

    def _set(self, slot: int, kind: Type) -> None:
        if isinstance(kind, ImageType):
            kind = ImageType(kind.height or TYPICAL_SIDE, kind.width or TYPICAL_SIDE)
        self._types[slot] = kind
        self._values[slot] = kind.nbytes

    def _probe(self, step: Infer, name: str) -> Probe:
        """Give a concrete input for one port of a model, with its value if the pipeline holds that constant."""
        read, port = step.inputs[name], self._graph.models[step.model].ports[name]
        estimated = _as_tensor_type(self._type(read))
        certain = estimated if self._is_real else _as_tensor_type(self._type(read, self._graph.types))
        example = port.example(certain, estimated)
        probe = Probe(example, fixed_axes=self._fixed_axes(step, name, certain))
        if read.path:
            return probe
        self._values[read.slot] = max(self._values.get(read.slot, 0), example.nbytes)
        if not certain.is_concrete and port.bounds is None and not port.type.is_concrete:
            self._assumed.setdefault(f"{step.model}.{name}", example)
            # The size of a loop's element, such as a crop, is only a guess.
            if not estimated.is_concrete or self._loop_depth or _SMALL_PHOTO in self._item.values():
                self._open_models.add(step.model)
        constant = self._graph.constants.get(read.slot)
        if constant is None or constant.size > TYPICAL_SIDE:
            return probe
        return Probe(example, constant.tolist())

    def _fixed_axes(self, step: Infer, name: str, certain: TensorType) -> tuple[int, ...]:
        """Give the axes of an input that have one size in every run. Another step may run the model on other sizes."""
        port = self._graph.models[step.model].ports[name]
        fixed = {axis for axis, size in enumerate(port.type.shape or ()) if size}
        if self._steps_by_model[step.model] == 1:
            fixed |= {axis for axis, size in enumerate(certain.shape or ()) if size}
        return tuple(sorted(fixed - {0} if port.joined else fixed))

    def _with_allowed_batch(self, model: str, probes: Probes) -> Probes:
        """A model that takes only some sizes of batch is measured at the smallest of them."""
        allowed = dict(probes)
        for name, port in self._graph.models[model].ports.items():
            if port.batches:
                kind = probes[name].type
                allowed[name] = Probe(TensorType(kind.dtype, (port.batches[0], *(kind.shape or ())[1:])))
        return allowed

    def _set_measured_outputs(self, step: Infer, facts: ModelFacts, inputs: Mapping[str, TensorType]) -> None:
        is_the_probe = sum(kind.nbytes for kind in inputs.values()) == facts.probe_bytes
        sizes = facts.sizes_for(inputs)
        for name, slot in step.outputs.items():
            declared, measured = self._graph.types[slot], facts.outputs.get(name)
            is_fixed = isinstance(declared, TensorType) and declared.is_concrete
            if measured is None and facts.outputs and step.model in self._graph.facts_in_strips:
                self._values[slot] = 0  # Nothing reads it, so it is not computed.
            elif measured is None or (is_fixed and not is_the_probe):
                self._set(slot, declared)
            else:
                shape = measured.shape if is_the_probe else sizes.output_shapes.get(name, measured.shape)
                self._set(slot, TensorType(measured.dtype, shape))
                self._values[slot] = sizes.output_bytes[name]


def _as_tensor_type(kind: Type) -> TensorType:
    return kind if isinstance(kind, TensorType) else TensorType()
