"""What prepared files depend on, found without importing an engine."""

from __future__ import annotations

import platform
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tightrope.schemas.errors import EngineError


@cache
def package_identity(module: str) -> list[str]:
    """The names of the distributions that hold `module`, with their versions. Several wheels can provide one."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise EngineError(f"{module} is not installed; run `pip install {module}`")
    return sorted(each.name for each in Path(spec.origin).parents[1].glob(f"{module}*.dist-info"))


@cache
def cpu_identity() -> list[str]:
    """Packed weights are laid out for the instructions that the CPU has."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]

    return [platform.machine(), *sorted(name for name, present in __cpu_features__.items() if present)]
