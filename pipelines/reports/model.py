"""One model, described for a person."""

from __future__ import annotations

from collections.abc import Iterator

from tightrope.reports.plan import PlanReport
from tightrope.schemas.facts import Source
from tightrope.schemas.units import format_size

_LABELS_SHOWN = 3


def declared(source: Source) -> Iterator[str]:
    """What the file says, which needs no run."""
    signature = source.signature
    width = max(map(len, (*signature.inputs, *signature.outputs)), default=0)
    for heading, tensors in (("inputs", signature.inputs), ("outputs", signature.outputs)):
        yield f"{heading}:"
        yield from (
            f"  {name:{width}}  {kind}{', quantised' * bool(kind.quantization)}" for name, kind in tensors.items()
        )
    if labels := signature.labels:
        more = "; ..." if len(labels) > _LABELS_SHOWN else ""
        yield f"labels: {len(labels)} ({'; '.join(labels[:_LABELS_SHOWN])}{more})"
    yield f"file: {source.file.path}"
    yield f"engine: {source.engine}"
    yield f"weights: {format_size(signature.weight_bytes)}"
    yield from (f"  in {file}" for file in source.weight_files)


def measured(plan: PlanReport) -> Iterator[str]:
    """From the plan of a pipeline that holds only this model."""
    for model in plan.models.values():
        yield f"work memory: {format_size(model.work_bytes)} for one run on {model.device}"
        yield from (f"  {note}" for note in model.notes)
    for place, smallest in plan.smallest_bytes.items():
        yield f"smallest budget on {place}: {format_size(smallest)}, for the pipeline that `tightrope init` writes"
