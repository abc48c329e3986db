"""How a job opens its pipeline. Importing this imports no engine, numpy or pydantic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tightrope.schemas.units import MiB

if TYPE_CHECKING:
    from tightrope import Pipeline, Runtime
    from tightrope.schemas.document import Document

# For reading names and writing results. Every command sets it aside, so that a budget that `plan` names suits `run`.
_BUFFER_BYTES = 1 * MiB


@dataclass(frozen=True, slots=True)
class Setup:
    """The settings that a pipeline is loaded and opened with. It pickles, so that a Ray worker can do the same."""

    memory: Mapping[str, int]
    device: str | None
    precision: Any
    threads: int | None
    overrides: Mapping[str, Any]
    calibrate: str | None

    def load(self, source: str) -> Document:
        from tightrope.loading import load

        return load(source, self.overrides)

    def budget(self, document: Document) -> dict[str, int]:
        """Give the budget by place. An option replaces the file's figure for its own place only."""
        return {**document.spec.memory, **self.memory}

    def runtime(self, document: Document, set_aside: int = 0) -> Runtime:
        """Make a runtime whose budget covers the whole process, with `set_aside` bytes for the job's own use."""
        from tightrope import Runtime

        return Runtime(self.budget(document), whole_process=True, set_aside=_BUFFER_BYTES + set_aside)

    @contextmanager
    def open(self, document: Document) -> Iterator[Pipeline]:
        """Open the pipeline on such a runtime of its own."""
        with self.runtime(document) as runtime, self.pipeline(document, runtime=runtime) as pipeline:
            yield pipeline

    def load_together(self, documents: Sequence[Document], runtime: Runtime) -> list[Pipeline]:
        """Open several pipelines at once, so that a refusal names one budget for all of them."""
        from tightrope.pipeline import load_together
        from tightrope.runtime.graph.devices import ModelDefaults

        defaults = ModelDefaults(self.device, self.precision, self.threads)
        return load_together(documents, runtime, defaults, self.calibrate)

    def pipeline(self, document: Document, **budget: Any) -> Pipeline:
        """Open the pipeline with these settings. `budget` is its `memory` or its `runtime`."""
        from tightrope import Pipeline

        defaults = {"device": self.device, "precision": self.precision, "calibrate": self.calibrate}
        return Pipeline(document, threads=self.threads, **defaults, **budget)
