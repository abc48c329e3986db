"""onnxruntime on the CPU. Asked for another device, it gives the backend for those."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Device, Inspection, Model
from tightrope.runtime.backends.identity import accelerator_nodes, cpu_identity, package_identity
from tightrope.runtime.backends.ort.cpu import mapping
from tightrope.runtime.backends.ort.cpu.arena import ARENA
from tightrope.runtime.backends.ort.cpu.model import CpuModel, CpuRecipe
from tightrope.runtime.backends.ort.engine import WEBGPU_PACKAGE, warn_if_weights_are_copied
from tightrope.runtime.backends.ort.options import checked
from tightrope.runtime.backends.steps import Steps
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFile, Segment, Settings
from tightrope.schemas.units import KiB


class OrtBackend(Backend):
    """Runs ONNX models on the CPU, with mapped weights and in the capped arena."""

    def __new__(cls, device: str) -> OrtBackend:
        if device == "cpu":
            return super().__new__(cls)
        from tightrope.runtime.backends.ort.device.backend import OrtDeviceBackend

        return super().__new__(OrtDeviceBackend)

    @classmethod
    def devices(cls) -> list[Device]:
        from tightrope.runtime.backends.ort.device.providers import present_devices

        return present_devices()

    @classmethod
    def may_have_accelerators(cls) -> bool:
        is_plain = all(name.startswith("onnxruntime-") for name in package_identity("onnxruntime"))
        has_providers = not is_plain or find_spec(WEBGPU_PACKAGE) is not None
        return has_providers and (sys.platform != "linux" or bool(accelerator_nodes()))

    def check_options(self, options: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
        return checked(options, self.device, folder)

    @classmethod
    def inspect(cls, file: ModelFile) -> Inspection:
        from tightrope.runtime.onnx.inspect import inspect_onnx

        return inspect_onnx(file)

    @classmethod
    def preparation_steps(cls, job: Job) -> Sequence[Steps]:
        from tightrope.runtime.backends.ort.cpu.steps import CpuSteps

        precision = job.settings.precision
        if precision in ("fp16", "bf16", "int8"):
            raise EngineError(f"onnxruntime cannot run {job.file.label} in {precision} on the CPU; use `original`")
        return [CpuSteps(job, cls("cpu").identity())]

    def identity(self) -> str:
        machine = (package_identity("onnxruntime"), cpu_identity(), mapping.can_drop_pages())
        return cache.key_of(*machine)

    def start(self) -> None:
        self.resize_work(KiB)
        warn_if_weights_are_copied()

    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        source = cache.folder_of("segments", segment.key) if file.data is None else file.data
        heap_bytes = segment.open_bytes + (0 if segment.mapped else segment.weight_bytes)
        return CpuModel(source, CpuRecipe(**segment.recipe), threads, settings.options, heap_bytes)

    def resize_work(self, nbytes: int) -> None:
        ARENA.grant(self, nbytes)

    def lend_work(self, nbytes: int) -> bool:
        return ARENA.lend(self, nbytes)

    def release_work(self) -> None:
        ARENA.release()

    def close(self) -> None:
        ARENA.withdraw(self)
