"""A pipeline as clients see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tightrope.pipeline import Pipeline, view_of
from tightrope.reports.media import file_of
from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.facts import HOST
from tightrope.serving.encoded import content_of, with_base64_files
from tightrope.serving.messages import InferenceRequest
from tightrope.serving.refusal import Refusal
from tightrope.serving.request_memory import Lease
from tightrope.serving.tensors import Output, described, value_of

VERSION = "1"  # The only one, for clients that must name one.


class Served:
    """A pipeline with the names and types that requests are checked against."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.name = name
        self.pipeline = pipeline
        plan = view_of(pipeline).plan
        graph = plan.graph
        self.inputs = graph.input_kinds
        self.outputs = view_of(pipeline).output_types()
        self.answer_bytes = plan.sizes.output_bytes
        self.state_bytes = sum(state.type.nbytes for state in graph.states if graph.place_of(state.slot) == HOST)

    def metadata(self) -> dict[str, Any]:
        """Give the protocol's description of the pipeline as a model."""
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "tightrope",
            "inputs": [described(name, kind.wire_type()) for name, kind in self.inputs.items()],
            "outputs": [described(name, kind) for name, kind in self.outputs.items()],
        }

    def check_inputs(self, names: Sequence[str]) -> None:
        """Raise Refusal unless these names are exactly those of the inputs."""
        self._check_names("input", names, list(self.inputs))
        if missing := [name for name in self.inputs if name not in names]:
            raise Refusal(f"no value was given for the input {missing[0]!r}")

    def check_outputs(self, names: Sequence[str]) -> None:
        self._check_names("output", names, list(self.outputs))

    def has_the_ports_of(self, other: Served) -> bool:
        """Say whether a request that suits one suits the other."""
        return self.metadata() == other.metadata()

    def item_of(self, request: InferenceRequest, raws: Sequence[memoryview | None], lease: Lease) -> dict[str, Any]:
        """Turn a request into an item. `raws` has each input's binary data, or None.

        The request's `data` is dropped, as it can be many times the size of the item.
        """
        self.check_inputs([tensor.name for tensor in request.inputs])
        self.check_outputs([output.name for output in request.outputs or ()])
        for output in request.outputs or ():
            for option in ("classification", "shared_memory_region"):
                if getattr(output.parameters, option, None):
                    raise Refusal(f"the output {output.name!r} asks for `{option}`, which this server does not have")
        item = {}
        for tensor, raw in zip(request.inputs, raws, strict=True):
            item[tensor.name] = value_of(tensor, raw, self.inputs[tensor.name], lease)
            tensor.data = None
        return item

    def outputs_for(self, request: InferenceRequest) -> list[str]:
        """Give the names of the outputs that go in the answer."""
        return [output.name for output in request.outputs or ()] or list(self.outputs)

    def output(self, request: InferenceRequest, name: str, value: Any, lease: Lease) -> Output:
        """Give an output for the answer, with its pictures, masks and sounds as files if the request asks for that."""
        own = next((wanted.parameters for wanted in request.outputs or () if wanted.name == name), None)
        by_default = bool(request.parameters and request.parameters.encode)
        if not (by_default if own is None or own.encode is None else own.encode):
            return Output(name, value)
        if file := file_of(value, self.outputs[name]):
            return Output(name, None, content_of(file, lease))
        return Output(name, with_base64_files(value, self.outputs[name], lease))

    def _check_names(self, kind: str, names: Sequence[str], known: Sequence[str]) -> None:
        for name, count in Counter(names).items():
            if name not in known:
                raise Refusal(f"{self.name} has no {kind} {name!r}{did_you_mean(name, known)}")
            if count > 1:
                raise Refusal(f"the {kind} {name!r} is named {count} times; a request is one item")
