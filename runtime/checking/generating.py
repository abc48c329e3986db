"""Turns a `generate` node into steps: those of the encoder, and a repeat around the decoder.

The model's parts become ordinary models, so they are placed, prepared, planned and verified like any other.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tightrope.nodes.base import Mismatch
from tightrope.nodes.generation.turns import Begin, Decoding, NewCache, Pick, TurnInputs, prompt_length
from tightrope.nodes.ops.generate import Generate
from tightrope.runtime.checking.builder import Builder
from tightrope.runtime.checking.scope import Binding, Fault, Scope, Value
from tightrope.runtime.checking.wiring import Wire, by_port, wire_model
from tightrope.runtime.graph.parts import type_at
from tightrope.runtime.graph.ports import ports_of
from tightrope.runtime.graph.steps import CacheUse, Infer, ModelUse, Read, Repeat
from tightrope.schemas.errors import did_you_mean
from tightrope.schemas.generative import CROSS, DECODER, ENCODER, LOGITS, GenerativeSource, source_of
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import RecordType


def part_name(model: str, part: str) -> str:
    """Give the name that a part of a model has in the graph."""
    return model if part == DECODER else f"{model}.{part}"


def uses_of(spec: ModelSpec, source: GenerativeSource, folder: Path) -> dict[str, ModelUse]:
    """Give a model for each part. `shapes` is for the encoder, since `generate` makes the inputs of the others."""
    if spec.shapes and ENCODER not in source.parts:
        raise ValueError("`shapes` does not apply to a decoder; bound it with `max_tokens` on the node")
    uses = {}
    for part, own in source.parts.items():
        own_spec = spec if part == ENCODER else spec.model_copy(update={"shapes": {}})
        uses[part] = ModelUse(own_spec, own, ports_of(own_spec, own.signature), folder=folder)
    return uses


def generate(builder: Builder, scope: Scope, name: str, op: Generate, wires: list[Wire]) -> Value:
    """Add the node's steps, and give its list of tokens."""
    if op.model not in scope.models:
        hint = did_you_mean(op.model, scope.models) or "; list it under `models`"
        raise Fault(f"there is no model {op.model!r}{hint}", "model")
    model = scope.models[op.model]
    if model is None:
        return builder.slot()
    source = builder.generative[model]
    has_encoder = ENCODER in source.parts
    ports = by_port(wires, ("input", "prompt") if has_encoder else ("input",), optional=("prompt",))
    prompts, length = [], 1
    if wire := ports.get("prompt" if has_encoder else "input"):
        prompts.append(builder.whole(scope, name, wire.binding))
        try:
            length = prompt_length(prompts[0].type) or 0
        except Mismatch as error:
            raise Fault(error.sentence(wire.gives(prompts[0]))) from None
    signature = source.parts[DECODER].signature
    decoding = Decoding(name, op, source.layout, signature, length or None, runs_once=not scope.in_loop)

    # It comes first, so that a bad prompt is refused before the encoder runs.
    generation = builder.call(scope, name, Begin(decoding=decoding), [builder.request(), *prompts])
    encoded = _encode(builder, scope, name, model, ports["input"]) if has_encoder else {}
    cache = builder.call(scope, f"{name}/cache", NewCache(decoding=decoding), [generation])

    inner = replace(scope, steps=[], guards=(), in_loop=True)
    fed = builder.call(inner, f"{name}/feed", TurnInputs(decoding=decoding), [generation])
    _infer(builder, inner, f"{name}/{DECODER}", model, encoded | _fields_of(cache) | _fields_of(fed))
    decoder = inner.steps.pop()
    assert isinstance(decoder, Infer)
    use = CacheUse(cache.read.slot, source.layout.present)
    logits = decoder.outputs[LOGITS]
    inner.steps.append(replace(decoder, outputs={LOGITS: logits}, cache=use))
    scores = Value(Read(logits), builder.types[logits])
    picked = _fields_of(builder.call(inner, f"{name}/pick", Pick(decoding=decoding), [generation, scores]))

    tokens = builder.slot(picked["tokens"].type)
    scope.steps.append(
        Repeat(
            name=name,
            guards=scope.guards,
            most_turns=None,
            turn=builder.slot().read.slot,
            steps=tuple(inner.steps),
            until=picked["is_done"].read,
            result=picked["tokens"].read,
            output=tokens.read.slot,
            grows=True,
        )
    )
    return replace(tokens, model=signature)


def _encode(builder: Builder, scope: Scope, name: str, model: str, wire: Wire) -> dict[str, Value]:
    """Add the steps that run once before the decoder, and give all the tensors that it may read from them."""
    encoder = part_name(model, ENCODER)
    made = wire_model(builder, scope, f"{name}/{ENCODER}", encoder, [replace(wire, port=None)])
    step = scope.steps[-1]
    assert isinstance(step, Infer)
    tensors = {port: Value(read, type_at(builder.types[read.slot], read.path)) for port, read in step.inputs.items()}
    tensors = {port: value for port, value in tensors.items() if "mask" in port} | _values_in(made.fields)
    if CROSS in builder.generative[model].parts:
        tensors |= _infer(builder, scope, f"{name}/{CROSS}", part_name(model, CROSS), tensors)
    return {f"encoder_{port}" if port == "attention_mask" else port: value for port, value in tensors.items()}


def _infer(builder: Builder, scope: Scope, name: str, model: str, tensors: dict[str, Value]) -> dict[str, Value]:
    """Add the step that runs a part on those of `tensors` that it takes."""
    wires = []
    for port in builder.models[model].ports:
        source = source_of(port, tensors)
        if source is None:
            raise Fault(f"nothing makes the input {port!r} of model {model!r}", "model")
        wires.append(Wire(port, source, tensors[source]))
    return _values_in(wire_model(builder, scope, name, model, wires).fields)


def _values_in(fields: Mapping[str, Binding]) -> dict[str, Value]:
    return {name: field for name, field in fields.items() if isinstance(field, Value)}


def _fields_of(record: Value) -> dict[str, Value]:
    assert isinstance(record.type, RecordType)
    return {name: Value(Read(record.read.slot, (name,)), kind) for name, kind in record.type.fields.items()}
