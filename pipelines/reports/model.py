"""One model, described for a person."""

from __future__ import annotations

from collections.abc import Iterator

from tightrope.reports.plan import PlanReport
from tightrope.reports.text import table_lines
from tightrope.schemas.facts import Source
from tightrope.schemas.units import format_size

_LABELS_SHOWN = 3


def declared(source: Source) -> Iterator[str]:
    """Describe what a model's file says, which needs no run."""
    signature = source.signature
    for heading, tensors in (("inputs", signature.inputs), ("outputs", signature.outputs)):
        yield f"{heading}:"
        rows = [(name, f"{kind}, quantised" if kind.quantization else str(kind)) for name, kind in tensors.items()]
        yield from (f"  {line}" for line in table_lines(rows))
    if labels := signature.labels:
        more = "; ..." if len(labels) > _LABELS_SHOWN else ""
        yield f"labels: {len(labels)} ({'; '.join(labels[:_LABELS_SHOWN])}{more})"
    yield f"file: {source.file.path}"
    yield f"engine: {source.engine}"
    yield f"weights: {format_size(signature.weight_bytes)}"
    yield from (f"  in {file}" for file in source.weight_files)


def measured(plan: PlanReport) -> Iterator[str]:
    """Describe what a model was measured to need, from the plan of a pipeline that holds only that model."""
    for model in plan.models.values():
        yield f"work memory: {format_size(model.work_bytes)} for one run on {model.device}"
        yield from (f"  {note}" for note in model.notes)
    for place, smallest in plan.smallest_bytes.items():
        yield f"smallest budget on {place}: {format_size(smallest)}, for the pipeline that `tightrope init` writes"
