"""onnxruntime on any device but the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Device, Model
from tightrope.runtime.backends.identity import package_identity
from tightrope.runtime.backends.ort.backend import OrtBackend
from tightrope.runtime.backends.ort.device.connection import DeviceConnection, OrtTensor, connect, is_connected
from tightrope.runtime.backends.ort.device.model import DeviceModel, DeviceRecipe
from tightrope.runtime.backends.ort.device.providers import provider_for
from tightrope.runtime.backends.ort.engine import WEBGPU_PACKAGE
from tightrope.runtime.backends.steps import Steps
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import HOST, Job, ModelFacts, ModelFile, Segment, Settings
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Array


class OrtDeviceBackend(OrtBackend):
    """Runs ONNX models through one of onnxruntime's execution providers."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._provider = provider_for(device)
        self._options: Mapping[str, Any] | None = None  # The first model's, with which the device is reached.

    @cached_property
    def connection(self) -> DeviceConnection:
        return connect(self._provider, self._options or {})

    @property
    def tensor_place(self) -> str:
        return self.place if self._provider.memory_kind else HOST

    @property
    def runs_onnx_text(self) -> bool:
        return self.tensor_place != HOST

    def expect(self, settings: Settings) -> None:
        self._options = settings.options if self._options is None else self._options

    @classmethod
    def preparation_steps(cls, job: Job) -> Sequence[Steps]:
        from tightrope.runtime.backends.ort.device.steps import ways_for_device

        backend = cls(job.settings.device)
        backend.expect(job.settings)
        try:
            return ways_for_device(job, backend.identity(), backend.connection)
        except EngineError as error:
            raise EngineError(f"{job.file.label}: {error}") from None

    def identity(self) -> str:
        plugin = package_identity(WEBGPU_PACKAGE) if find_spec(WEBGPU_PACKAGE) else None
        return cache.key_of(super().identity(), self.device, plugin)

    def start(self) -> None:
        self.connection.synchronise()

    def describe(self) -> Device:
        return self.connection.device

    def used_bytes(self) -> int | None:
        return self._provider.used_bytes()

    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        source = cache.folder_of("segments", segment.key) if file.data is None else file.data
        return DeviceModel(self.connection, source, DeviceRecipe(**segment.recipe), settings, segment.open_bytes)

    def host_bytes(self, facts: ModelFacts) -> int:
        reaching = 0 if is_connected(self._provider) else DeviceRecipe(**facts.segments[0].recipe).reaching_bytes
        return super().host_bytes(facts) + reaching

    def resize_work(self, nbytes: int) -> None:
        """Each session has its own work memory, so the work block is only the room for tensors that await reuse."""
        if self.connection.pool:
            self.connection.pool.grant(self, nbytes)

    def release_work(self) -> None:
        self.connection.synchronise()
        if self.connection.pool:
            self.connection.pool.empty()

    def close(self) -> None:
        if is_connected(self._provider):
            self.resize_work(0)

    def upload(self, array: Array) -> OrtTensor:
        return self.connection.upload(array)

    def download(self, tensor: OrtTensor) -> Array:
        return self.connection.download(tensor)

    def empty(self, kind: TensorType) -> OrtTensor:
        return self.connection.empty(kind)

    def copy(self, source: OrtTensor, target: OrtTensor) -> None:
        self.connection.copy(source, target)

    def borrow(self, foreign: Any) -> OrtTensor | None:
        return self.connection.borrow(foreign)

    def lend(self, tensor: OrtTensor) -> Any:
        return tensor.lend() if self._provider.has_dlpack else None
