"""The engines that have backends of their own, as they are under another interpreter: whole models, on the CPU."""

from __future__ import annotations

from collections.abc import Mapping

from tightrope.runtime.backends.worker.backend import DriverBackend

_DRIVERS = "tightrope.runtime.backends.worker.stock_drivers"


class _Stock(DriverBackend):
    def precisions(self) -> Mapping[str, str | None]:
        return dict.fromkeys(("original", "fp32", "prefer_fp32"))


class OrtInWorker(_Stock):
    """Runs onnxruntime under another interpreter."""

    driver = f"{_DRIVERS}:OrtDriver"
    library = "onnxruntime"


class OpenVinoInWorker(_Stock):
    """Runs OpenVINO under another interpreter."""

    driver = f"{_DRIVERS}:OpenVinoDriver"
    library = "openvino"
