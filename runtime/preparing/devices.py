"""Finds an engine's devices in a child process, so that this one need not import an engine that it may not use."""

from __future__ import annotations

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Device
from tightrope.runtime.backends.identity import accelerator_nodes
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.child import allow_reservations, call_in_child

_DOING = "looking for devices"


@dataclass(frozen=True, slots=True)
class _DeviceList:
    devices: tuple[Device, ...]


def _list_devices(engine: type[Backend]) -> _DeviceList:
    allow_reservations()
    return _DeviceList(tuple(engine.devices()))


def devices_of(engine: type[Backend], *, remember: bool = False) -> tuple[Device, ...]:
    """Give the devices that `engine` finds, or raise EngineError if it is missing.

    With `remember`, the answer is kept in the cache until the machine's devices or its packages change.
    """
    if not engine.needs_child:
        return tuple(engine.devices())
    if not remember:
        return call_in_child(_DOING, _list_devices, engine).devices
    variables = {key: value for key, value in os.environ.items() if "VISIBLE_DEVICES" in key or key.startswith("VK_")}
    package_folders = [Path(folder) for folder in sys.path if folder.endswith("-packages")]
    installed = [cache.stamp_of(folder) for folder in package_folders if folder.is_dir()]
    key = cache.key_of(repr(engine), platform.node(), accelerator_nodes(), variables, installed)
    memo = Memo("devices", key, engine.__name__, _DeviceList)
    return (memo.read() or memo.compute(_DOING, _list_devices, engine)).devices
