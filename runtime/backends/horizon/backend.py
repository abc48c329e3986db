"""The backend for .hbm files."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

from tightrope.runtime.backends.worker.backend import DriverBackend


class _HorizonOptions(BaseModel, extra="forbid"):
    priority: Annotated[int, Field(ge=0, le=255)] | None = None
    cores: Annotated[list[Annotated[int, Field(ge=0, le=3)]], Field(min_length=1)] | None = None


class HorizonBackend(DriverBackend):
    """Runs compiled models on a Horizon BPU. One file may pack several models."""

    driver = "tightrope.runtime.backends.horizon.driver:HorizonDriver"
    library = "hbm_runtime"
    install = "install the board's hobot-dnn package"
    device_kinds = ("bpu",)
    options = _HorizonOptions
    packs_models = True
    needs_worker = True  # When the BPU refuses a task, hbm_runtime aborts the process.
