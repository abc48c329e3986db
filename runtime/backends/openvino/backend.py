"""OpenVINO on the CPU, for ONNX models and its own."""

from __future__ import annotations

from collections.abc import Sequence

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Device, Inspection, Model
from tightrope.runtime.backends.identity import cpu_identity, package_identity
from tightrope.runtime.backends.openvino.engine import core, require_installed
from tightrope.runtime.backends.openvino.inspect import inspect_ir, is_ir
from tightrope.runtime.backends.openvino.model import CompiledModel, CompileRecipe
from tightrope.runtime.backends.steps import Steps
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Job, ModelFile, Segment, Settings


class OpenVinoBackend(Backend):
    """Runs models through OpenVINO, which is imported only when one is prepared or run."""

    def __init__(self, device: str) -> None:
        require_installed()
        if device != "cpu":
            raise EngineError(f"Tightrope runs OpenVINO only on the CPU, not on {device!r}; use `device: cpu`")
        super().__init__(device)

    @classmethod
    def devices(cls) -> list[Device]:
        require_installed()
        return super().devices()

    @classmethod
    def inspect(cls, file: ModelFile) -> Inspection:
        require_installed()
        if is_ir(file):
            return inspect_ir(file)
        from tightrope.runtime.onnx.inspect import inspect_onnx

        return inspect_onnx(file)

    @classmethod
    def preparation_steps(cls, job: Job) -> Sequence[Steps]:
        from tightrope.runtime.backends.openvino.steps import OpenVinoSteps

        return [OpenVinoSteps(job, cls("cpu").identity())]

    def identity(self) -> str:
        return cache.key_of(package_identity("openvino"), cpu_identity())

    def start(self) -> None:
        core()

    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        source = cache.folder_of("segments", segment.key) if file.data is None else file.data
        heap_bytes = segment.weight_bytes + segment.open_bytes
        return CompiledModel(source, CompileRecipe(**segment.recipe), threads, settings.options, heap_bytes)
