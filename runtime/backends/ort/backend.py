"""onnxruntime on the CPU."""

from __future__ import annotations

from dataclasses import replace

from tightrope.runtime.backends.base import Backend, Inspection, Model
from tightrope.runtime.backends.identity import cpu_identity, package_identity
from tightrope.runtime.backends.ort import mapping
from tightrope.runtime.backends.ort.arena import ARENA
from tightrope.runtime.backends.ort.model import CpuModel, Recipe
from tightrope.runtime.models import cache
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFacts, ModelFile, Segment, Settings
from tightrope.schemas.units import KiB


class OrtBackend(Backend):
    def __init__(self, device: str) -> None:
        if device != "cpu":
            raise EngineError(f"onnxruntime has no device {device!r} here; use cpu")
        super().__init__(device)

    @classmethod
    def inspect(cls, file: ModelFile) -> Inspection:
        from tightrope.runtime.models.onnx.inspect import inspect_onnx

        return inspect_onnx(file)

    @classmethod
    def prepare(cls, job: Job) -> ModelFacts:
        from tightrope.runtime.backends.ort.prepare import prepare_for_cpu

        precision = job.settings.precision
        if precision in ("fp16", "bf16", "int8"):
            raise EngineError(f"onnxruntime cannot run {job.file.label} in {precision} on the CPU; use `original`")
        facts = prepare_for_cpu(job, cls("cpu").identity())
        if precision in ("prefer_fp16", "fastest"):
            return replace(facts, notes=(*facts.notes, f"{precision} fell back to the original precision"))
        return facts

    def identity(self) -> str:
        return cache.key_of(package_identity("onnxruntime"), cpu_identity(), mapping.can_drop_pages())

    def start(self) -> None:
        self.resize_work(KiB)

    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        source = cache.folder_of("segments", segment.key) if file.data is None else file.data
        heap_bytes = segment.open_bytes + (0 if segment.mapped else segment.weight_bytes)
        return CpuModel(source, Recipe(**segment.recipe), threads, settings.options, heap_bytes)

    def resize_work(self, nbytes: int) -> None:
        ARENA.grant(self, nbytes)

    def release_work(self) -> None:
        ARENA.release()

    def close(self) -> None:
        ARENA.withdraw(self)
