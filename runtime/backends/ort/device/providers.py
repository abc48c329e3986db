"""Device names, as onnxruntime's execution providers: how each is reached, and what it is told."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from tightrope.runtime.backends.base import Device
from tightrope.runtime.backends.ort.device import nvidia
from tightrope.runtime.backends.ort.engine import (
    WEBGPU_PACKAGE,
    can_choose_allocator,
    ort,
    quieten_default_logger,
    release,
)
from tightrope.runtime.backends.ort.options import LIBRARY, TENSORRT, provider_options
from tightrope.schemas.errors import EngineError, did_you_mean

CPU = "CPUExecutionProvider"
_TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_TENSORRT_FIX = "`tensorrt: true` needs onnxruntime-gpu, and the libraries of TensorRT on the loader's path"
_COPIES_ON_DEVICE = (1, 26)  # The first release that copies between CUDA tensors, and shares them through DLPack.
Chain = list[tuple[str, dict[str, str]]]  # Providers with their options, in the order in which they choose nodes.


class Provider:
    """This stands for any provider that is given by name. It takes and gives arrays on the host."""

    memory_kind: str | None = None  # onnxruntime's name for the memory that its tensors stay in.
    has_dlpack = False
    lifts_weights = False  # Whether weights are tensors of ours, bound as inputs.
    has_arenas = False  # Each session keeps the memory that its runs have freed, until it is told to shrink.
    runs_later = False  # It frees only what work that it has finished was using.
    fix = "install a build of onnxruntime that has it, or give its plugin as the option `library`"

    def __init__(self, device: str, name: str, index: int = 0) -> None:
        self.device, self.name, self.index = device, name, index

    def chain(self, options: Mapping[str, Any]) -> Chain:
        """Give the providers that a session is opened with, each with its options."""
        return [(self.name, provider_options(options))]

    def precision_options(self, precision: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
        """Give the options that make the provider compute in this precision by itself, or None if it cannot."""
        return {} if precision in ("original", "fp32") else None

    def notes(self, precision: str, options: Mapping[str, Any]) -> list[str]:
        """Give what a plan should say of a model that runs here."""
        return []

    def plugin_devices(self, options: Mapping[str, Any]) -> list[Any]:
        """List the devices that plugins offer for this provider, first loading any that the options name."""
        if LIBRARY in options:
            self._require_plugin_support()
            _register(options[LIBRARY])
        return [device for device in ort().get_ep_devices() if device.ep_name == self.name and _is_plugin(device)]

    def _require_plugin_support(self) -> None:
        if not can_choose_allocator():
            raise EngineError(
                f"cannot use {self.device}: onnxruntime {ort().__version__} cannot keep tensors on a plugin's device; "
                "run `pip install --upgrade onnxruntime`"
            )

    def describe(self, options: Mapping[str, Any]) -> Device:
        """Describe the device, or raise EngineError if it is missing."""
        if plugins := self.plugin_devices(options)[self.index :]:
            hardware = plugins[0].device
            is_software = hardware.type == ort().OrtHardwareDeviceType.CPU
            description = "a software adapter" if is_software else hardware.metadata.get("Description", hardware.vendor)
            return Device(self.device, description, None, hardware.metadata.get("Discrete") != "1", is_software)
        self._require_built_in(options)
        return Device(self.device, self.name)

    def _require_built_in(self, options: Mapping[str, Any]) -> None:
        for name, _ in self.chain(options):
            if name not in ort().get_available_providers():
                raise self.missing(f"this onnxruntime has no {name}", name)

    def missing(self, cause: str, provider: str = "") -> EngineError:
        """Make the error that says why the device or one of its providers cannot be used, and what would fix that."""
        fix = _TENSORRT_FIX if provider == _TENSORRT_PROVIDER else self.fix
        return EngineError(f"cannot use {self.device}: {cause}; {fix}")

    def used_bytes(self) -> int | None:
        """Give how much of the device's memory is taken, if that can be told."""
        return None

    def session(self, model: str | bytes, session_options: Any, options: Mapping[str, Any]) -> Any:
        """Open a session on the device. It never falls back to the CPU."""
        chain, plugins = self.chain(options), self.plugin_devices(options)[self.index : self.index + 1]
        if plugins and len(chain) == 1:
            session_options.add_provider_for_devices(plugins, chain[0][1])
            session = ort().InferenceSession(model, session_options, enable_fallback=0)
        else:
            self._require_built_in(options)
            session = ort().InferenceSession(model, session_options, providers=chain, enable_fallback=0)
        # A provider whose libraries do not load only earns a warning, and the session runs on the CPU.
        if absent := [name for name, _ in chain if name not in session.get_providers()]:
            raise self.missing(f"{absent[0]} did not start, most likely for want of its libraries", absent[0])
        return session


class WebGpu(Provider):
    """The WebGPU plugin runs on any GPU with a Vulkan, Metal or Direct3D 12 driver."""

    memory_kind = "webgpu"
    lifts_weights = True  # The plugin never frees the weights of a session, even once that is closed.
    runs_later = True
    fix = "it needs `pip install tightrope[webgpu]` and a GPU with a Vulkan, Metal or Direct3D 12 driver"

    def chain(self, options: Mapping[str, Any]) -> Chain:
        # By default it keeps every buffer that it has had, which no budget could bound.
        return super().chain({"storageBufferCacheMode": "disabled", **options})

    def plugin_devices(self, options: Mapping[str, Any]) -> list[Any]:
        if found := super().plugin_devices(options):  # The host program may have registered it.
            return found
        if not find_spec(WEBGPU_PACKAGE):
            raise self.missing("its plugin is not installed")
        import onnxruntime_ep_webgpu

        if not (found := super().plugin_devices({LIBRARY: onnxruntime_ep_webgpu.get_library_path()})):
            raise self.missing("onnxruntime found no GPU")
        return found


class Cuda(Provider):
    """This runs on an NVIDIA GPU, with TensorRT first if the options ask for it."""

    has_arenas = True
    fix = (
        "it needs onnxruntime-gpu[cuda,cudnn] in place of onnxruntime, and an NVIDIA driver for that wheel's CUDA, "
        "which is 13 from onnxruntime 1.27 on (see docs/devices.md)"
    )

    def __init__(self, device: str, name: str, index: int = 0) -> None:
        super().__init__(device, name, index)
        if release() >= _COPIES_ON_DEVICE:
            self.memory_kind, self.has_dlpack = "cuda", True

    def chain(self, options: Mapping[str, Any]) -> Chain:
        given, common = provider_options(options), {"device_id": str(self.index)}
        for_tensorrt = {key: given.pop(key) for key in list(given) if key.startswith("trt_")}
        frugal = {"arena_extend_strategy": "kSameAsRequested", "cudnn_conv_use_max_workspace": "0"}
        chain = [(self.name, common | frugal | given)]
        if not options.get(TENSORRT):
            return chain
        # It reads only True and False as flags.
        flags = {key: str(options[key]) for key in for_tensorrt if isinstance(options[key], bool)}
        lean = {"trt_max_workspace_size": str(1 << 30), "trt_context_memory_sharing_enable": "True"}
        return [(_TENSORRT_PROVIDER, common | lean | for_tensorrt | flags), *chain]

    def precision_options(self, precision: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
        if precision in ("original", "fp32"):
            return {"use_tf32": 0}
        return {f"trt_{precision}_enable": True} if options.get(TENSORRT) and precision in ("fp16", "bf16") else None

    def notes(self, precision: str, options: Mapping[str, Any]) -> list[str]:
        notes = []
        if self.memory_kind is None:
            notes.append("its tensors pass through the host; onnxruntime 1.26 or later would keep them on the device")
        if options.get(TENSORRT) and precision in ("original", "fp32"):
            notes.append("TensorRT may compute in TF32, unless NVIDIA_TF32_OVERRIDE=0 is in the environment")
        return notes

    def describe(self, options: Mapping[str, Any]) -> Device:
        if not self.plugin_devices(options):
            self._require_built_in(options)
        if self.index >= len(present := nvidia.devices()):
            raise self.missing(f"the driver sees {len(present)} devices")
        return present[self.index]

    def used_bytes(self) -> int | None:
        return nvidia.used_bytes(self.index)

    def session(self, model: str | bytes, session_options: Any, options: Mapping[str, Any]) -> Any:
        _find_cuda_libraries()
        quieten_default_logger()  # For each session, it would warn that CUDA is not a plugin.
        try:
            return super().session(model, session_options, options)
        except RuntimeError as error:
            if "install TensorRT" in str(error):
                raise self.missing("TensorRT did not load", _TENSORRT_PROVIDER) from None
            raise


@cache
def _find_cuda_libraries() -> None:
    if find_spec("nvidia"):  # Those that pip installs are not on the loader's path.
        ort().preload_dlls()


@cache
def _register(library: str) -> None:
    try:
        ort().register_execution_provider_library(f"tightrope:{library}", library)
    except Exception as error:
        raise EngineError(f"onnxruntime cannot load the plugin {library}: {error}") from None


def _is_plugin(device: Any) -> bool:
    return "library_path" in device.ep_metadata


def provider_for(device: str) -> Provider:
    """Give the provider for a device's name, without importing onnxruntime."""
    kind, _, index = device.partition(":")
    if device == "webgpu":
        return WebGpu(device, "WebGpuExecutionProvider")
    if re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", device):
        return Cuda(device, "CUDAExecutionProvider", int(index))
    if kind == "ascend":
        raise EngineError(
            f"onnxruntime cannot run a model on {device}, since its build for CANN needs numpy 1 and Tightrope needs "
            "numpy 2; compile the model to an .om file with ATC, or give it `engine: mindspore`"
        )
    if re.fullmatch(r"\w+ExecutionProvider", device) and device != CPU:
        return Provider(device, device)
    hint = did_you_mean(re.sub(r"^gpu:?", "cuda:", device.lower()), ("auto", "cpu", "cuda:0", "webgpu"))
    raise EngineError(f"onnxruntime has no device {device!r}{hint} (or a provider's name: CoreMLExecutionProvider)")


def present_devices() -> list[Device]:
    """List the CPU and every device that onnxruntime can reach here."""
    ort()
    names = [device.name for device in nvidia.devices()]
    found = [Device("cpu")]
    for name in (*names, "webgpu"):
        with suppress(EngineError):
            found.append(provider_for(name).describe({}))
    return found
