"""The backend for .mindir and .ms files, and for ONNX where MindSpore Lite's converter is there."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache as once
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, PositiveInt

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Device
from tightrope.runtime.backends.worker.backend import DriverBackend
from tightrope.runtime.backends.worker.driver import Spec
from tightrope.runtime.backends.worker.link import WorkerLink
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import HOST, ModelFile, Settings
from tightrope.schemas.units import parse_size

_MODES = {
    **dict.fromkeys(("original", "fp32", "prefer_fp32"), "enforce_fp32"),
    **dict.fromkeys(("prefer_fp16", "fastest"), "preferred_fp16"),
}
_ASCEND_MODES = {
    "original": "enforce_origin",
    "fp32": "enforce_fp32",
    "prefer_fp32": "preferred_fp32",
    "fp16": "enforce_fp16",
    "prefer_fp16": "enforce_fp16",
    "fastest": "preferred_optimal",
}
_ONNX_FIRST_BYTE = b"\x08"  # Its first field is a number, where MindIR's is text.
_CONVERTED = "model.mindir"


class _MindSporeOptions(BaseModel, extra="forbid"):
    affinity: Literal["none", "big_cores", "little_cores"] | None = None
    parallel_operators: PositiveInt | None = None
    provider: str | None = None
    rank_id: NonNegativeInt | None = None
    config_file: Path | None = None
    config: dict[str, dict[str, str | int | float]] | None = None
    weight_path: Path | None = None
    optimal_dims: dict[str, list[PositiveInt]] | None = None
    group: str | None = None
    share: Literal["workspace", "weights", "both"] | None = None
    device_memory: Annotated[int, BeforeValidator(parse_size)] | None = None


class MindSporeBackend(DriverBackend):
    """Runs models through MindSpore Lite, converting ONNX once and keeping the result in the cache."""

    driver = "tightrope.runtime.backends.mindspore.driver:MindSporeDriver"
    library = "mindspore_lite"
    install = "run `pip install mindspore-lite`"
    device_kinds = ("cpu", "cuda", "ascend")
    options = _MindSporeOptions

    @classmethod
    def devices(cls) -> list[Device]:
        """MindSpore Lite lists none. An NPU is known by its driver's file; a GPU must be named."""
        npus = list(Path("/dev").glob("davinci[0-9]*"))
        return [*super().devices(), *(Device(f"ascend:{index}") for index in range(len(npus)))]

    @property
    def _keeps_tensors(self) -> bool:
        return self.device.startswith("ascend") and _has_device_tensors(self.driver, self.python, self.device)

    @property
    def tensor_place(self) -> str:
        return self.place if self._keeps_tensors else HOST

    def precisions(self) -> Mapping[str, str | None]:
        return _ASCEND_MODES if self.device.startswith("ascend") else _MODES

    def spec_of(self, file: ModelFile, settings: Settings) -> Spec:
        spec = super().spec_of(file, settings)
        if not _is_onnx(file):
            return spec
        if file.path is None:
            raise EngineError(f"{file.label} is ONNX, whose conversion needs the cache; leave out `cache: false`")
        key = self.key_of(file, replace(settings, engine="", cores=None))
        with cache.building("converted", key, file.label) as draft:
            if draft:
                with tempfile.TemporaryDirectory(dir=draft) as folder, self.trial_worker() as link:
                    source = call_in_child(f"converting {file.label}", _spelled_out, file.path, Path(folder))
                    link.call("ask_driver", "convert", spec._replace(path=str(source)), str(draft / _CONVERTED))
        return spec._replace(path=str(cache.folder_of("converted", key) / _CONVERTED))


@once
def _has_device_tensors(driver: str, python: str | None, device: str) -> bool:
    with closing(WorkerLink(driver, python)) as link:
        return bool(link.call("start", device))


def _is_onnx(file: ModelFile) -> bool:
    if file.path is None:
        return (file.data or b"").startswith(_ONNX_FIRST_BYTE)
    with file.path.open("rb") as stream:
        return file.path.suffix.lower() not in (".mindir", ".ms") and stream.read(1) == _ONNX_FIRST_BYTE


def _spelled_out(path: Path, folder: Path) -> Path:
    """Write a copy whose convolutions state their defaults, without which the converted file cannot be built."""
    import onnx

    model = onnx.load(path, format="protobuf")
    ranks = {weight.name: len(weight.dims) for weight in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and node.input[1] in ranks:
            missing = {"strides", "dilations"} - {attribute.name for attribute in node.attribute}
            ones = [1] * (ranks[node.input[1]] - 2)
            node.attribute.extend(onnx.helper.make_attribute(name, ones) for name in sorted(missing))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
