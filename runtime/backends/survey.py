"""Which devices an engine has, found without importing it here: this process shares its budget with the child."""

from __future__ import annotations

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Device
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.child import call_in_child

_NODES = ("nvidia[0-9]*", "dri/renderD*", "dxg", "davinci[0-9]*", "accel/*", "bpu*", "nvhost-gpu", "nvgpu")


@dataclass(frozen=True, slots=True)
class _Found:
    devices: tuple[Device, ...]


def accelerator_nodes() -> list[str]:
    """Linux's device files for GPUs and NPUs."""
    return sorted(str(each) for pattern in _NODES for each in Path("/dev").glob(pattern))


def _find(engine: type[Backend]) -> _Found:
    return _Found(tuple(engine.devices()))


def devices_of(engine: type[Backend], *, remember: bool = False) -> tuple[Device, ...]:
    """Raises EngineError if the engine is missing."""
    if not engine.needs_child:
        return _find(engine).devices
    if not remember:
        return call_in_child("looking for devices", _find, engine).devices
    variables = {key: value for key, value in os.environ.items() if "VISIBLE_DEVICES" in key or key.startswith("VK_")}
    installed = [cache.stamp_of(Path(each)) for each in sys.path if each.endswith("-packages") and Path(each).is_dir()]
    key = cache.key_of(repr(engine), platform.node(), accelerator_nodes(), variables, installed)
    memo = Memo("devices", key, engine.__name__, _Found)
    return (memo.read() or memo.compute("looking for devices", _find, engine)).devices
