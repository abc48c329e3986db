"""A model as it is run once its precision is settled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tightrope.runtime import cache
from tightrope.runtime.graph.devices import ModelDefaults
from tightrope.runtime.graph.parts import NoSuchPart, type_at
from tightrope.runtime.graph.steps import Graph, Infer, ModelUse
from tightrope.runtime.graph.walk import walk
from tightrope.runtime.models import sources
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.types import TensorType

OPENVINO = "openvino"


@dataclass(frozen=True, slots=True)
class Variant:
    engine: str
    precision: str  # original, bf16 or int8.
    int8_key: str | None = None  # The quantised copy, in the cache.
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.precision} on {self.engine}"


def as_variant(graph: Graph, defaults: ModelDefaults, model: str, variant: Variant) -> ModelUse:
    use = graph.models[model]
    source = replace(use.source, engine=variant.engine)
    if variant.int8_key:
        copy = sources.resolve_cached(source.file.label, cache.folder_of("int8", variant.int8_key) / "model.onnx")
        source = replace(
            source,
            file=replace(copy.file, label=f"{source.file.label} in int8"),
            signature=replace(source.signature, weight_bytes=copy.signature.weight_bytes),
            weight_files=copy.weight_files,
            digest=copy.digest,
        )
    # To its engine, a quantised copy is just a model to run as it is.
    spec = use.spec.model_copy(
        update={"device": "cpu", "precision": "bf16" if variant.precision == "bf16" else "original"}
    )
    use = replace(use, spec=spec, source=source, precision=variant.precision, notes=variant.notes)
    return tuned(graph, defaults, model, use)


def tuned(graph: Graph, defaults: ModelDefaults, model: str, use: ModelUse) -> ModelUse:
    """OpenVINO compiles for a number of overlapping runs, and for whatever sizes the pipeline fixes."""
    if use.source.engine != OPENVINO:
        return use
    threads = defaults.stated_threads or usable_cores()
    update: dict[str, Any] = {"options": {"NUM_STREAMS": threads, **use.spec.options}}
    if not use.spec.batch:
        steps = [step for step in walk(graph.steps) if isinstance(step, Infer) and step.model == model]
        fixed = {name: shape for name in use.ports if (shape := _fixed_shape(graph, steps, name)) is not None}
        update["shapes"] = use.spec.shapes | fixed
    return replace(use, spec=use.spec.model_copy(update=update))


def _fixed_shape(graph: Graph, steps: list[Infer], name: str) -> tuple[int | None, ...] | None:
    try:
        kind, *others = {type_at(graph.types[step.inputs[name].slot], step.inputs[name].path) for step in steps}
    except (NoSuchPart, TypeError):
        return None
    return kind.shape if not others and isinstance(kind, TensorType) and kind.is_concrete else None
