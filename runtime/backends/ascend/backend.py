"""The backend for .om files."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from tightrope.runtime.backends.worker.backend import DriverBackend


class _AscendOptions(BaseModel, extra="forbid"):
    allocation: Literal["huge_first", "huge_only", "normal_only"] | None = None


class AscendBackend(DriverBackend):
    """Runs compiled models on an Ascend NPU, where their tensors stay between models."""

    driver = "tightrope.runtime.backends.ascend.driver:AscendDriver"
    library = "acl"
    install = "install the CANN toolkit and source its set_env.sh"
    device_kinds = ("ascend",)
    options = _AscendOptions

    @property
    def tensor_place(self) -> str:
        return self.place
