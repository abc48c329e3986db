"""Runs .hbm files. Keep to Python 3.7.

hbm_runtime owns the device's buffers, so it pads the inputs and flushes the caches. Its outputs are views of padded
buffers, which go when the views do.
"""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.runtime.backends.worker.driver import Description, Driver, DriverError, Footprint, Port, Session, Spec

_KINDS = {"S": "int", "U": "uint", "F": "float"}
_ROW_ALIGNMENT = 64  # The largest of any chip's.
_HIGHEST_PRIORITY = 255


def _dtype(kind: Any) -> str:
    name: str = kind.name
    return "bool" if name == "BOOL8" else _KINDS.get(name[0], name[0]) + name[1:]


def _buffer_bytes(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Give a padded buffer's size. Strides are in bytes, and one of -1 is the next axis's extent, aligned."""
    extent = 1
    for axis in reversed(range(len(shape))):
        stride = strides[axis] if strides[axis] > 0 else extent + -extent % _ROW_ALIGNMENT
        extent = stride * max(1, shape[axis])
    return extent


class HorizonDriver(Driver):
    """Loads .hbm files through hbm_runtime."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        try:
            self._library = importlib.import_module("hbm_runtime")
        except (ImportError, RuntimeError) as error:  # The second is how it reports missing native libraries.
            raise DriverError(f"cannot import hbm_runtime ({error}); install the board's hobot-dnn package") from None

    def load(self, spec: Spec) -> Session:
        if spec.path is None:
            raise DriverError("hbm_runtime loads only from files; leave out `cache: false`")
        if spec.path.endswith(".hbm"):
            return _HorizonSession(self._runtime_for(spec.path), spec, self.device_id)
        with tempfile.TemporaryDirectory() as folder:  # It takes no other name.
            link = Path(folder, "model.hbm")
            link.symlink_to(spec.path)
            return _HorizonSession(self._runtime_for(str(link)), spec, self.device_id)

    def _runtime_for(self, path: str) -> Any:
        try:
            return self._library.HB_HBMRuntime(path)
        except (RuntimeError, ValueError) as error:
            raise DriverError(f"HB_HBMRuntime failed to load it: {error}") from None


class _HorizonSession(Session):
    def __init__(self, runtime: Any, spec: Spec, device_id: int) -> None:
        self._runtime = runtime
        self._file_bytes = spec.nbytes
        self._device_id = device_id
        self._entries = list(runtime.model_names)
        self._pinned: set[str] = set()  # The entries that have been given cores.
        self._priority = 0
        self._entry = ""
        if spec.entry or len(self._entries) == 1:
            self.select(spec.entry, spec.options)

    def select(self, entry: str | None, options: Mapping[str, Any]) -> None:
        self._entry = name = entry or self._entries[0]
        if name not in self._entries:
            raise DriverError(f"there is no entry {name!r}; the choices are {', '.join(self._entries)}")
        needed = getattr(self._runtime, "compile_bpu_core_num", {}).get(name, 1)  # Only newer builds say.
        cores = options.get("cores")
        if cores and len(cores) < needed:
            raise DriverError(f"{name} was compiled for {needed} cores, but `cores` gives {len(cores)}")
        if name in self._pinned and not cores:  # "Any core" is only the default, and cannot be set again.
            raise DriverError(f"one model keeps {name} to `cores` and another does not; give `cores` to both")
        self._priority = options.get("priority", 0)
        self._set(priority=self._priority, device_id=self._device_id)
        if cores:
            self._set(bpu_cores=cores)
            self._pinned.add(name)

    def schedule(self, priority: int, number: int) -> None:
        self._set(priority=min(_HIGHEST_PRIORITY, max(0, self._priority + priority)), custom_id=number)

    def _set(self, **values: Any) -> None:
        try:
            self._runtime.set_scheduling_params(**{what: {self._entry: value} for what, value in values.items()})
        except (RuntimeError, ValueError) as error:
            raise DriverError(f"set_scheduling_params failed: {error}") from None

    def _table(self, side: str, what: str) -> Any:
        return getattr(self._runtime, f"{side}_{what}")[self._entry]

    def _port(self, side: str, name: str) -> Port:
        port = Port(_dtype(self._table(side, "dtypes")[name]), list(self._table(side, "shapes")[name]))
        quantization = self._table(side, "quants")[name]
        # A float output can carry parameters that are left over from compiling.
        if side == "input" or quantization.quant_type.name != "SCALE" or "int" not in port.dtype:
            return port
        scale, zero_point = (np.ravel(values).tolist() for values in (quantization.scale, quantization.zero_point))
        return port._replace(scale=scale, zero_point=zero_point, axis=int(quantization.axis))

    def describe(self) -> Description:
        if not self._entry:
            return Description({}, {}, self._entries)
        inputs = {name: self._port("input", name) for name in self._table("input", "names")}
        outputs = {name: self._port("output", name) for name in self._table("output", "names")}
        return Description(inputs, outputs, self._entries)

    def footprint(self) -> Footprint:
        buffers = sum(
            _buffer_bytes(shape, self._table(side, "strides")[name])
            for side in ("input", "output")
            for name, shape in self._table(side, "shapes").items()
        )
        strides = (
            f"{name} {list(steps)}"
            for side in ("input", "output")
            for name, steps in self._table(side, "strides").items()
        )
        note = f"hbm_runtime reports no sizes: it counts as its file's size; strides in bytes: {', '.join(strides)}"
        return Footprint(self._file_bytes, buffers, note=note)

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            outputs: Mapping[str, Any] = self._runtime.run(dict(inputs), model_name=self._entry)[self._entry]
        except (RuntimeError, ValueError) as error:
            raise DriverError(f"HB_HBMRuntime.run failed: {error}") from None
        return outputs

    def close(self) -> None:
        self._runtime = None  # It has no other way to unload.
