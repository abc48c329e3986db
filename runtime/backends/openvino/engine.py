"""The openvino module, imported without its telemetry."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from tightrope.runtime.system.child import allow_reservations
from tightrope.schemas.errors import EngineError

_CONVERTER = "openvino.tools.ovc"
_FIX = "run `pip install 'tightrope[openvino]'`"


def require_installed() -> None:
    """Raise EngineError if OpenVINO is missing, without importing it."""
    if find_spec("openvino") is None:
        raise EngineError(f"OpenVINO is not installed; {_FIX}")


def _converter_on_demand(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


@cache
def ov() -> Any:
    """Import OpenVINO without its converter, which reports its use over the network."""
    require_installed()
    allow_reservations()
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        module = importlib.import_module("openvino")
    except ImportError as error:
        raise EngineError(f"cannot import OpenVINO ({error}); {_FIX}") from error
    finally:
        del sys.modules[_CONVERTER]
    vars(module).setdefault("__getattr__", _converter_on_demand)  # The host program may still want it.
    return module


@cache
def core() -> Any:
    """Give the core that reads models. It also keeps the CPU plugin loaded while other cores come and go."""
    made = ov().Core()
    ov().Type.f32.to_dtype()  # The first call lets go of the GIL inside a C++ lock, so two lanes would deadlock on it.
    try:
        made.get_versions("CPU")
    except RuntimeError as error:
        raise EngineError(f"OpenVINO cannot use this CPU: {cause_of(error)}") from None
    return made


def has_bf16() -> bool:
    """Say whether this CPU computes in bf16."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def cause_of(error: Exception) -> str:
    """Give an error's message without the trail of C++ source lines that comes first."""
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith("Exception from"))
