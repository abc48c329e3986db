"""A strict stand-in for Horizon's hbm_runtime. It computes through onnxruntime.

Rules marked "manual" are from D-Robotics/rdk_s_doc, docs/04_Algorithm_Application/02_Python_API.md. Those marked
"binding" are behaviour of the binding's HB_HBMRuntime class that the manual leaves out.

An .hbm is a zip of ONNX models and their quantisation (see `support.vendors.hbm`). Outputs are views of padded buffers.
It runs in a worker, so tests speak to it through FAKE_BPU_LOG, FAKE_BPU_CAPACITY and FAKE_BPU_FAULT.
"""

import json
import os
import weakref
import zipfile
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime

hbDNNDataType = Enum("hbDNNDataType", "S4 U4 S8 U8 F16 S16 U16 F32 S32 U32 F64 S64 U64 BOOL8")
hbDNNQuantiType = Enum("hbDNNQuantiType", "NONE SCALE")
_TYPES = {"float": ("F32", "float32"), "int8": ("S8", "int8"), "uint8": ("U8", "uint8"), "int32": ("S32", "int32")}
_CORES = range(4)  # Manual: the cores are 0 to 3, and -1 is only what is read back while none has been set.

_loaded = weakref.WeakSet()


def _log(*event):
    if path := os.environ.get("FAKE_BPU_LOG"):
        with Path(path).open("a") as log:
            print(json.dumps(event), file=log)


def _strides(shape, itemsize):
    strides, extent = [], itemsize
    for depth, size in enumerate(reversed(shape)):
        strides.insert(0, extent + -extent % 32 if depth == 1 else extent)
        extent = strides[0] * size
    return strides


def _quantization(given):
    kind = hbDNNQuantiType.SCALE if given else hbDNNQuantiType.NONE
    scale, zero_point = np.array(given.get("scale", []), np.float32), np.array(given.get("zero_point", []), np.int32)
    return SimpleNamespace(quant_type=kind, scale=scale, zero_point=zero_point, axis=given.get("axis", 0))


class HB_HBMRuntime:
    def __init__(self, model_file):
        if not isinstance(model_file, str):
            raise TypeError("incompatible constructor arguments")
        if not model_file.endswith(".hbm"):  # Binding.
            raise RuntimeError("the name must end in .hbm")
        if not zipfile.is_zipfile(model_file):
            raise RuntimeError("hbDNNInitializeFromFiles failed, error code: -6000002")
        self._nbytes = Path(model_file).stat().st_size
        if self._nbytes + sum(each._nbytes for each in _loaded) > int(os.environ.get("FAKE_BPU_CAPACITY", 1 << 30)):
            raise RuntimeError("hbDNNInitializeFromFiles failed: out of memory")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        with zipfile.ZipFile(model_file) as packed:
            notes = json.loads(packed.read("notes"))
            self._sessions = {name: onnxruntime.InferenceSession(packed.read(name), options) for name in notes}
        self.model_names, self.model_count = list(notes), len(notes)
        self.compile_bpu_core_num = {name: each.get("cores", 1) for name, each in notes.items()}
        self._schedule = {name: {"priority": 0, "bpu_cores": [-1], "custom_id": 0, "device_id": 0} for name in notes}
        for side in ("input", "output"):
            tensors = {name: getattr(session, f"get_{side}s")() for name, session in self._sessions.items()}
            setattr(self, f"{side}_names", {name: [each.name for each in tensors[name]] for name in notes})
            tables = {
                "shapes": lambda _, each: each.shape,
                "dtypes": lambda _, each: hbDNNDataType[_TYPES[each.type[7:-1]][0]],
                "quants": lambda name, each: _quantization(notes[name].get(each.name, {})),
                "strides": lambda _, each: _strides(each.shape, np.dtype(_TYPES[each.type[7:-1]][1]).itemsize),
            }
            for what, read in tables.items():
                setattr(self, f"{side}_{what}", {n: {each.name: read(n, each) for each in tensors[n]} for n in notes})
        for name, shapes in self.input_shapes.items():
            for tensor, shape in shapes.items():
                if self.input_dtypes[name][tensor].name == "U8" and len(shape) == 4:
                    self.input_strides[name][tensor] = [-1, -1, shape[3], 1]
        _loaded.add(self)
        _log("load")

    def set_scheduling_params(self, priority=None, bpu_cores=None, custom_id=None, device_id=None):
        checks = {
            "priority": (priority, lambda value: 0 <= value <= 255),  # Manual.
            "bpu_cores": (bpu_cores, lambda value: all(core in _CORES for core in value)),
            "custom_id": (custom_id, lambda value: type(value) is int),
            "device_id": (device_id, lambda value: value in (0, 1)),
        }
        for what, (given, is_valid) in checks.items():
            for name, value in (given or {}).items():
                if name not in self._schedule or not is_valid(value):
                    raise RuntimeError(f"invalid {what} {value} for {name}")
                self._schedule[name][what] = value

    def run(self, input_tensors, model_name=None):
        if model_name is None and self.model_count > 1:  # Manual.
            raise ValueError("model_name is required when several models are loaded")
        name = model_name or self.model_names[0]
        session = self._sessions[name]
        if set(input_tensors) != set(self.input_names[name]):  # Manual, as are the dtype and shape.
            raise ValueError("wrong input names")
        for each in session.get_inputs():
            given = input_tensors[each.name]
            if list(given.shape) != each.shape or given.dtype != _TYPES[each.type[7:-1]][1]:
                raise ValueError(f"wrong dtype or shape for {each.name}")
        fault = Path(os.environ.get("FAKE_BPU_FAULT", ""))
        if fault.is_file():  # Binding: a task that cannot be submitted ends the process.
            fault.unlink()
            os.abort()
        outputs = {}
        for tensor, result in zip(self.output_names[name], session.run(None, input_tensors), strict=True):
            strides = self.output_strides[name][tensor]
            buffer = np.full(strides[0] * result.shape[0], 0x7F, np.uint8)
            outputs[tensor] = np.ndarray(result.shape, result.dtype, buffer, strides=strides)
            outputs[tensor][...] = result
        _log("run", name, self._schedule[name])
        return {name: outputs}
