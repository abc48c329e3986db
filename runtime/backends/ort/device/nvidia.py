"""What NVIDIA's driver says about its devices. onnxruntime tells neither their memory nor its use."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from tightrope.runtime.backends.base import Device

_IS_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED
_TEXT_BYTES = 256


@cache
def _library(linux: str, windows: str, initialiser: str) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(windows if sys.platform == "win32" else linux)
    except OSError:
        return None
    return None if library[initialiser](0) else library


def _driver() -> ctypes.CDLL | None:
    return _library("libcuda.so.1", "nvcuda.dll", "cuInit")


def _handle(driver: ctypes.CDLL, index: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), index)
    return handle


def devices() -> list[Device]:
    """List the CUDA devices. There are none if the driver is missing."""
    found: list[Device] = []
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuDeviceGetCount(ctypes.byref(count)):
        return found
    for index in range(count.value):
        handle, name = _handle(driver, index), ctypes.create_string_buffer(_TEXT_BYTES)
        memory, integrated = ctypes.c_size_t(), ctypes.c_int()
        driver.cuDeviceGetName(name, _TEXT_BYTES, handle)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        driver.cuDeviceGetAttribute(ctypes.byref(integrated), _IS_INTEGRATED, handle)
        found.append(Device(f"cuda:{index}", name.value.decode(), memory.value or None, bool(integrated.value)))
    return found


def used_bytes(index: int) -> int | None:
    """Give what all processes have taken of a device's memory.

    It is asked of NVML, since CUDA answers only once its context has taken its share.
    """
    driver, nvml = _driver(), _library("libnvidia-ml.so.1", "nvml.dll", "nvmlInitWithFlags")
    bus = ctypes.create_string_buffer(_TEXT_BYTES)
    handle = ctypes.c_void_p()
    total_free_used = (ctypes.c_uint64 * 3)()
    if (
        not (driver and nvml)
        or driver.cuDeviceGetPCIBusId(bus, _TEXT_BYTES, _handle(driver, index))
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(handle))
        or nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used)
    ):
        return None
    return int(total_free_used[2])
