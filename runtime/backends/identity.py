"""Describes the packages and hardware that prepared files depend on, without importing an engine."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tightrope.runtime.system.cpu import cpu_identity as cpu_identity
from tightrope.schemas.errors import EngineError

_DEVICE_FILES = ("nvidia[0-9]*", "dri/renderD*", "dxg", "davinci[0-9]*", "accel/*", "bpu*", "nvhost-gpu", "nvgpu")


@cache
def package_identity(module: str) -> list[str]:
    """Give the names and versions of the distributions that hold `module`. Several wheels can provide one."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise EngineError(f"{module} is not installed; run `pip install {module}`")
    return sorted(folder.name for folder in Path(spec.origin).parents[1].glob(f"{module}*.dist-info"))


def accelerator_nodes() -> list[str]:
    """Give the paths of Linux's device files for GPUs and NPUs."""
    return sorted(str(path) for pattern in _DEVICE_FILES for path in Path("/dev").glob(pattern))
