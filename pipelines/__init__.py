"""Run a graph of models inside a memory budget.

Names are imported on first use, so that `import tightrope` costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tightrope import ops as ops
    from tightrope.events import Event as Event
    from tightrope.nodes.base import Contract as Contract
    from tightrope.nodes.base import Lowered as Lowered
    from tightrope.nodes.base import Mismatch as Mismatch
    from tightrope.nodes.base import Op as Op
    from tightrope.pipeline import Pipeline as Pipeline
    from tightrope.runtime.build_graph import signature as signature
    from tightrope.runtime.runtime import Runtime as Runtime
    from tightrope.schemas.device_tensor import DeviceTensor as DeviceTensor
    from tightrope.schemas.errors import BudgetError as BudgetError
    from tightrope.schemas.errors import Busy as Busy
    from tightrope.schemas.errors import EngineError as EngineError
    from tightrope.schemas.errors import InputError as InputError
    from tightrope.schemas.errors import PipelineError as PipelineError
    from tightrope.schemas.errors import TightropeError as TightropeError
    from tightrope.schemas.spec import InputSpec as InputSpec
    from tightrope.schemas.spec import ModelSpec as ModelSpec
    from tightrope.schemas.spec import NodeSpec as NodeSpec
    from tightrope.schemas.spec import PipelineSpec as PipelineSpec
    from tightrope.schemas.types import ImageType as ImageType
    from tightrope.schemas.types import TensorType as TensorType
    from tightrope.schemas.types import Type as Type
    from tightrope.schemas.values import Image as Image
    from tightrope.schemas.values import Mask as Mask
    from tightrope.schemas.values import Record as Record

_MODULES = {
    "runtime.build_graph": ("signature",),
    "runtime.runtime": ("Runtime",),
    "events": ("Event",),
    "pipeline": ("Pipeline",),
    "nodes.base": ("Contract", "Lowered", "Mismatch", "Op"),
    "schemas.device_tensor": ("DeviceTensor",),
    "schemas.errors": ("BudgetError", "Busy", "EngineError", "InputError", "PipelineError", "TightropeError"),
    "schemas.spec": ("InputSpec", "ModelSpec", "NodeSpec", "PipelineSpec"),
    "schemas.types": ("ImageType", "TensorType", "Type"),
    "schemas.values": ("Image", "Mask", "Record"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted([*_HOMES, "ops"])

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return importlib.import_module(f"{__name__}.ops")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
