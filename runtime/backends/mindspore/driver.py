"""Runs models through MindSpore Lite, from 2.0 on. Newer features are used where they are found. Keep to Python 3.7."""

from __future__ import annotations

import importlib
import inspect
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.runtime.backends.mindspore.config import write_config
from tightrope.runtime.backends.worker.driver import (
    Description,
    DeviceTensor,
    Driver,
    DriverError,
    Footprint,
    Port,
    Session,
    Spec,
)

_TARGETS = {"cpu": "cpu", "cuda": "gpu", "ascend": "ascend"}
_AFFINITIES = {"none": 0, "big_cores": 1, "little_cores": 2}
_SHARING = {"workspace": "SHARE_WORKSPACE", "weights": "SHARE_WEIGHT", "both": "SHARE_WEIGHT_WORKSPACE"}
_MS_MARK = b"MSL2"  # Bytes 4 to 8 of a .ms file.
_RAM_FOLDER = "/dev/shm"
_TRIAL_SIZES = ((1, 64), (2, 96))  # For axis 0 and for the others, in the two runs that show which outputs vary.


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype.name.lower())


def _ports(tensors: Sequence[Any]) -> dict[str, Port]:
    return {tensor.name: Port(_dtype(tensor), list(tensor.shape)) for tensor in tensors}


class MindSporeDriver(Driver):
    """Builds and converts models for the CPU, a GPU or an Ascend NPU."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        try:
            self.lite = importlib.import_module("mindspore_lite")
        except ImportError as error:
            raise DriverError(f"cannot import mindspore_lite ({error}); run `pip install mindspore-lite`") from None
        self._target = _TARGETS[device.partition(":")[0]]
        self.keeps_tensors = self._target == "ascend" and "device" in inspect.signature(self.lite.Tensor).parameters
        self._specs: Sequence[Spec] = ()
        self._groups: dict[str, Any] = {}

    def _too_old(self, feature: str) -> DriverError:
        return DriverError(f"mindspore_lite {self.lite.__version__} has no {feature}; that needs a newer release")

    def _context(self, spec: Spec) -> Any:
        context, options = self.lite.Context(), spec.options
        context.target = [self._target]
        context.cpu.thread_num = spec.threads
        if "parallel_operators" in options:
            context.cpu.inter_op_parallel_num = options["parallel_operators"]
        if "affinity" in options:
            context.cpu.thread_affinity_mode = _AFFINITIES[options["affinity"]]
        if spec.cores:
            context.cpu.thread_affinity_core_list = list(spec.cores)
        target = getattr(context, self._target)
        target.precision_mode = spec.precision
        if self._target != "cpu":
            target.device_id = self.device_id
        if self._target == "ascend":
            for name in sorted(options.keys() & {"provider", "rank_id"}):
                if not hasattr(target, name):
                    raise self._too_old(f"`{name}`")
                setattr(target, name, options[name])
        return context

    def grant(self, nbytes: int, specs: Sequence[Spec], footprints: Sequence[Footprint]) -> None:
        self._specs = specs

    def _join_group(self, model: Any, spec: Spec, kind: Any, context: Any) -> None:
        """Add a model to its group before it is built. Weights are shared by objects, and a workspace by files."""
        name, share = spec.options["group"], spec.options.get("share", "workspace")
        flag = getattr(getattr(self.lite, "ModelGroupFlag", None), _SHARING[share], None)
        if flag is None:
            raise self._too_old(f"model groups that share {share}")
        members = [member for member in self._specs if member.options.get("group") == name] or [spec]
        if any(member.options.get("share", "workspace") != share for member in members):
            raise DriverError(f"the models of group {name!r} must all have the same `share`")
        if share == "weights" and spec.options.get("provider") != "ge":
            raise DriverError("`share: weights` needs ascend:N with `provider: ge`")
        group = self._groups.get(name) or self.lite.ModelGroup(flag)
        if share == "weights":
            group.add_model([model])
        elif name not in self._groups:
            if not all(member.path for member in members):
                raise DriverError("a shared workspace is sized from files; leave out `cache: false`")
            group.add_model(list(dict.fromkeys(member.path for member in members)))
            group.cal_max_size_of_workspace(kind, context)
        self._groups[name] = group

    def load(self, spec: Spec) -> Session:
        context, model = self._context(spec), self.lite.Model()
        with tempfile.TemporaryDirectory(dir=None if spec.data is None else _RAM_FOLDER) as folder:
            path = Path(spec.path or Path(folder, "model"))
            if spec.data is not None:  # The Python API builds only from files.
                path.write_bytes(spec.data)
            with path.open("rb") as stream:
                is_lite = stream.read(8)[4:] == _MS_MARK
            kind = self.lite.ModelType.MINDIR_LITE if is_lite else self.lite.ModelType.MINDIR
            if "group" in spec.options:
                self._join_group(model, spec, kind, context)
            try:
                model.build_from_file(str(path), kind, context, write_config(spec, self._target, folder))
            except RuntimeError as error:
                raise DriverError(f"MindSpore Lite cannot build it for {self.device}: {error}") from None
        return _MindSporeSession(self, model, spec._replace(data=None), spec.nbytes)

    def convert(self, spec: Spec, path: str) -> None:
        """Convert an ONNX model into a .mindir file at `path`."""
        if not hasattr(self.lite, "Converter"):
            raise DriverError("this build of mindspore_lite has no converter; convert the model with converter_lite")
        converter = self.lite.Converter()
        converter.save_type = self.lite.ModelType.MINDIR
        if self._target != "cpu":
            converter.optimize = f"{self._target}_oriented"
        with tempfile.TemporaryDirectory() as folder:
            config = write_config(spec, self._target, folder, for_converter=True)
            try:
                converter.convert(self.lite.FmkType.ONNX, spec.path, str(Path(path).with_suffix("")), "", config)
            except RuntimeError as error:
                raise DriverError(f"MindSpore Lite cannot convert it: {error}") from None

    def upload(self, array: Any) -> DeviceTensor:
        return _MindSporeTensor(self.lite.Tensor(np.require(array, requirements="C"), device=self.device))


class _MindSporeTensor(DeviceTensor):
    def __init__(self, native: Any) -> None:
        super().__init__(_dtype(native), native.shape)
        self.native = native

    def download(self) -> Any:
        return self.native.get_data_to_numpy()

    def free(self) -> None:
        self.native = None


class _MindSporeSession(Session):
    def __init__(self, driver: MindSporeDriver, model: Any, spec: Spec, file_bytes: int) -> None:
        self._driver = driver
        self._model = model
        self._spec = spec
        self._file_bytes = file_bytes
        self._inputs = _ports(model.get_inputs())

    def _trial(self, which: int) -> dict[str, Port]:
        """Run the model on ones, at the first or the second trial size, and describe its outputs."""

        def size(name: str, axis: int) -> int:
            axes = self._spec.shapes.get(name, ())
            return axes[axis][-which] if axis < len(axes) else _TRIAL_SIZES[which][min(axis, 1)]

        feed = {
            name: np.ones([dim if dim > 0 else size(name, i) for i, dim in enumerate(port.shape or ())], port.dtype)
            for name, port in self._inputs.items()
        }
        return _ports(self._model.predict(self._filled(feed)))

    def describe(self) -> Description:
        is_static = all(size > 0 for port in self._inputs.values() for size in port.shape or ())
        if is_static and hasattr(self._model, "get_outputs"):
            return Description(self._inputs, _ports(self._model.get_outputs()))
        first = self._trial(0)  # Only a run tells.
        second = first if is_static else self._trial(1)
        outputs = {}
        for name, port in first.items():
            one, other = port.shape or (), second[name].shape or ()
            agreed = None
            if len(one) == len(other):
                agreed = [size if size == other[axis] else -1 for axis, size in enumerate(one)]
            outputs[name] = Port(port.dtype, agreed)
        return Description(self._inputs, outputs)

    def footprint(self) -> Footprint | None:
        stated = self._spec.options.get("device_memory")
        note = "MindSpore Lite reports no device memory, so it counts as its file's size; state `device_memory`"
        return Footprint(stated) if stated else Footprint(self._file_bytes, note=note)

    def _resized(self, inputs: Mapping[str, Any]) -> Any:
        """Give the input tensors in the shapes of `inputs`. The engine checks only that the bytes add up."""
        tensors = self._model.get_inputs()
        shapes = [[int(size) for size in inputs[tensor.name].shape] for tensor in tensors]
        if shapes != [list(tensor.shape) for tensor in tensors]:
            self._model.resize(tensors, shapes)
        return self._model.get_inputs()

    def _filled(self, inputs: Mapping[str, Any]) -> Any:
        tensors = self._resized(inputs)
        for tensor in tensors:
            # In any other order it would log an error, and give a wrong answer.
            tensor.set_data_from_numpy(np.require(inputs[tensor.name], requirements="C"))
        return tensors

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            if self._driver.keeps_tensors:
                return self._run_on_device(inputs)
            return {tensor.name: tensor.get_data_to_numpy() for tensor in self._model.predict(self._filled(inputs))}
        except RuntimeError as error:
            raise DriverError(f"MindSpore Lite failed: {error}") from None

    def _run_on_device(self, inputs: Mapping[str, _MindSporeTensor]) -> dict[str, DeviceTensor]:
        driver, model = self._driver, self._model
        given = [inputs[tensor.name].native for tensor in self._resized(inputs)]
        declared = model.get_outputs()
        if any(size < 0 for tensor in declared for size in tensor.shape):  # Nothing can be allocated for it beforehand.
            return {tensor.name: driver.upload(tensor.get_data_to_numpy()) for tensor in model.predict(given)}
        made = [
            driver.lite.Tensor(shape=list(tensor.shape), dtype=tensor.dtype, device=driver.device)
            for tensor in declared
        ]
        model.predict(given, made)
        return {tensor.name: _MindSporeTensor(made[index]) for index, tensor in enumerate(declared)}

    def close(self) -> None:
        self._model = None  # It has no other way to unload.
