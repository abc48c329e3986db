"""The callable for `map_batches`, and what an actor that holds a pipeline asks of Ray."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tightrope.json_text import json_pieces, writable
from tightrope.loading import load
from tightrope.pipeline import Pipeline, Spec
from tightrope.runtime.build_graph import documents_in
from tightrope.runtime.runtime import by_place
from tightrope.schemas.document import Document
from tightrope.schemas.errors import InputError, TightropeError
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

# A worker with Ray Data, Arrow and pandas imported. The budget bounds what the pipeline adds to that.
_WORKER_BYTES = 256 * MiB


class PipelineActor:
    """A callable for `Dataset.map_batches` that holds one pipeline. It takes the same arguments as `Pipeline.load`.

    Each row is an item, with a column for each input. Every column is kept, and two are added: `outputs`, as JSON text,
    and `error`. One of the two is null.
    """

    def __init__(self, source: Spec, **options: Any) -> None:
        self._pipeline = Pipeline.load(source, **options)

    @staticmethod
    def arguments(source: Spec, *, threads: int = 1, **options: Any) -> dict[str, Any]:
        """Give the keywords for `map_batches` that hand each actor this pipeline and declare what it needs."""
        document = load(source, options.get("set"))
        budget = document.spec.memory | by_place(options.get("memory"))
        return {
            "fn_constructor_args": (source,),
            "fn_constructor_kwargs": {**options, "threads": threads},
            **resources(document, budget, options.get("device"), threads),
        }

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        names = list(self._pipeline.inputs)
        if missing := [name for name in names if name not in batch]:
            raise InputError(f"the input {missing[0]!r} needs a column of that name; the columns are {list(batch)}")
        if self._pipeline.stateful:
            raise InputError("a pipeline with `state` needs its items in order, which `map_batches` does not keep")
        items = [dict(zip(names, row, strict=True)) for row in zip(*(batch[name] for name in names), strict=True)]
        outputs, errors = np.full(len(items), None), np.full(len(items), None)
        for row, result in enumerate(map(writable, self._pipeline.map(items, errors="return"))):
            if isinstance(result, TightropeError):
                errors[row] = str(result).encode(errors="backslashreplace").decode()  # Arrow takes only UTF-8.
            else:
                outputs[row] = "".join(json_pieces(result))
        return {**batch, "outputs": outputs, "error": errors}


def resources(document: Document, budget: Mapping[str, int], device: str | None, threads: int) -> dict[str, Any]:
    """Give Ray's options for one actor: its cores, its memory and its devices."""
    models = [model for part in documents_in(document) for model in part.spec.models.values()]
    devices = {model.device or device or "" for model in models}
    options: dict[str, Any] = {"num_cpus": threads}
    if HOST in budget:
        options["memory"] = budget[HOST] + _WORKER_BYTES
    if gpus := _count_needed("cuda", devices):
        options["num_gpus"] = gpus
    if npus := _count_needed("ascend", devices):
        options["resources"] = {"NPU": npus}
    return options


def _count_needed(kind: str, devices: Iterable[str]) -> int:
    """Ray shows an actor only its own devices, numbered from 0. So one that names cuda:1 needs two."""
    count = 0
    for device in devices:
        name, _, number = device.partition(":")
        if name == kind:
            count = max(count, int(number) + 1 if number.isdecimal() else 1)
    return count
