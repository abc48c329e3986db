"""Runs a prepared model over samples, a segment at a time. It is called in a child process."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from tightrope.runtime.backends.base import Backend, Model, WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.preparing.precision import spool
from tightrope.runtime.system.libraries import drop_library_pages
from tightrope.schemas.facts import HOST, Job, ModelFacts, Segment
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import MiB
from tightrope.schemas.values import dtype_name

_LEAST_RUNS = 5
_LEAST_WORK_BYTES = MiB


class _SampleRunner:
    def __init__(self, backend: Backend, work_bytes: int, repeats: int) -> None:
        self._backend = backend
        self._work_bytes = work_bytes
        self._repeats = repeats
        self.seconds = 0.0
        backend.resize_work(work_bytes)

    def run_segment(
        self, model: Model, segment: Segment, paths: Sequence[Path], folder: Path, keep: frozenset[str]
    ) -> list[Path]:
        """Take every sample through one segment, and add its median time to `seconds`."""
        times = []

        def step(tensors: spool.Tensors) -> spool.Tensors:
            for _ in range(self._repeats):
                # Time on the processor, which other programs hardly disturb.
                started = time.process_time()
                outputs = self._run(model, segment, tensors)
                times.append(time.process_time() - started)
            return outputs

        paths = spool.advance(paths, folder, step, keep)
        self.seconds += statistics.median(times)
        return paths

    def _run(self, model: Model, segment: Segment, tensors: spool.Tensors) -> spool.Tensors:
        backend, on_host = self._backend, self._backend.tensor_place == HOST
        inputs = [tensors[name] if on_host else backend.upload(tensors[name]) for name in segment.inputs]
        while True:
            try:
                outputs = zip(segment.outputs, model.run(inputs, NoBudgetCaller()), strict=True)
                return {name: made if on_host else backend.download(made) for name, made in outputs}
            except WorkExceeded:
                self._work_bytes += self._work_bytes // 2
                backend.resize_work(self._work_bytes)
                model.load()


def run_samples(
    engine: type[Backend], job: Job, facts: ModelFacts, outputs: Sequence[str], paths: Sequence[Path], folder: Path
) -> float:
    """Leave each sample's outputs in `folder` under its own name, and give one core's seconds for a sample."""
    with closing(engine(job.settings.device)) as backend:
        backend.start()
        if engine.needs_child:
            drop_library_pages()
        first_types = {name: TensorType(dtype_name(value), value.shape) for name, value in spool.read(paths[0]).items()}
        work_bytes = max(facts.sizes_for(first_types).work_bytes, _LEAST_WORK_BYTES)
        backend.grant(facts.weight_bytes + 2 * work_bytes)
        runner = _SampleRunner(backend, work_bytes, repeats=math.ceil(_LEAST_RUNS / len(paths)))
        for index, segment in enumerate(facts.segments):
            keep = frozenset(outputs).union(*(later.inputs for later in facts.segments[index + 1 :]))
            with closing(backend.open(job.file, segment, job.settings, 1)) as model:
                model.load()
                paths = runner.run_segment(model, segment, paths, folder, keep)
        return runner.seconds
