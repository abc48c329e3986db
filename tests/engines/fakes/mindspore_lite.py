"""A strict stand-in for the parts of MindSpore Lite 2.7 that 2.0 lacks or that need a device.

It computes through onnxruntime. A .mindir is a line feed, then ONNX. The files that are named here are in
mindspore-ai/mindspore-lite.
"""

import configparser
import json
import re
import weakref
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime

__version__ = "2.7.0"
ModelType = Enum("ModelType", "MINDIR MINDIR_LITE")
FmkType = Enum("FmkType", "ONNX")
DataType = Enum("DataType", "FLOAT32 INT32 INT8 UINT8")
ModelGroupFlag = Enum("ModelGroupFlag", "SHARE_WEIGHT SHARE_WORKSPACE SHARE_WEIGHT_WORKSPACE")
_HALF_MODES = ("enforce_fp32", "preferred_fp16")
# python/api/context.py
_ASCEND_MODES = ("enforce_fp32", "preferred_fp32", "enforce_fp16", "enforce_origin", "preferred_optimal")

seen = SimpleNamespace(builds=[], groups=[], reads=0, models=weakref.WeakSet(), tensors=weakref.WeakSet())


class _Checked:
    def __init__(self, **rules):
        vars(self).update(dict.fromkeys(rules), rules=rules)

    def __setattr__(self, name, value):
        rule = self.rules[name]
        if not (type(value) is rule if isinstance(rule, type) else value in rule):
            raise ValueError(f"{name} cannot be {value!r}")
        vars(self)[name] = value


class Context:
    __slots__ = ("ascend", "cpu", "gpu", "target")

    def __init__(self):
        self.target = ["cpu"]
        self.cpu = _Checked(
            precision_mode=_HALF_MODES,
            thread_num=int,
            inter_op_parallel_num=int,
            thread_affinity_mode=range(3),
            thread_affinity_core_list=list,
        )
        self.gpu = _Checked(precision_mode=_HALF_MODES, device_id=int)
        self.ascend = _Checked(precision_mode=_ASCEND_MODES, device_id=int, rank_id=int, provider=str)


class Tensor:
    def __init__(self, tensor=None, shape=None, dtype=None, device=None):
        if device is not None and not device.startswith("ascend"):  # python/api/tensor.py
            raise TypeError("only ascend has device tensors")
        self._data = np.array(tensor) if tensor is not None else np.full(shape, 99, dtype.name.lower())
        self.shape, self.dtype = list(self._data.shape), DataType[self._data.dtype.name.upper()]
        self.name, self.device = "", device
        if device:
            seen.tensors.add(self)

    def set_data_from_numpy(self, array):
        if array.dtype != self.dtype.name.lower() or array.size != np.prod(self.shape) or not array.flags.c_contiguous:
            raise RuntimeError("data type or size not equal")
        self._data = array.reshape(self.shape).copy()

    def get_data_to_numpy(self):
        seen.reads += bool(self.device)
        return self._data.copy() if self.device else self._data


def _declared(value):
    tensor = Tensor(shape=[], dtype=DataType[value.type[7:-1].replace("float", "float32").upper()])
    tensor.name, tensor.shape = value.name, [size if isinstance(size, int) else -1 for size in value.shape]
    return tensor


def _config(path):
    config = configparser.RawConfigParser()
    config.optionxform = str
    config.read(path)
    sections = {name: dict(config[name]) for name in config.sections()}
    for name in ("gpu_context", "ascend_context"):
        if "dynamic_dims" in sections.get(name, {}):
            _check_profiles(sections[name], on_ascend=name == "ascend_context")
    return sections


def _need(condition, why):
    if not condition:
        raise RuntimeError(why)


def _check_profiles(section, *, on_ascend):
    shapes = [json.loads(entry.rpartition(":")[2]) for entry in section["input_shape"].split(";")]
    for key in ("dynamic_dims",) if on_ascend else ("dynamic_dims", "opt_dims"):  # src/common/config_infos.cc
        entries = [entry.split("],[") for entry in section[key].split(";")]
        _need(len(entries) == len(shapes), f"{key} needs an entry for each input")
        _need(len(set(map(len, entries))) == 1, "each input needs as many profiles as the others")
        for shape, profiles in zip(shapes, entries, strict=True):
            counts = {len(re.findall(r"[\d~]+", profile)) for profile in profiles}
            _need(counts == {shape.count(-1)}, f"{key} needs a size for each axis that varies")
    if on_ascend:  # tools/converter/config_parser/config_file_parser.cc
        dynamic = [shape for shape in shapes if -1 in shape]
        _need(all(len(shape) == 4 for shape in dynamic), "a dynamic input needs four axes")
        kinds = {(shape[0] == -1, shape.count(-1)) for shape in dynamic}
        _need(kinds in ({(True, 1)}, {(False, 2)}), "either the batch or the image's size may vary")


class Model:
    _session = _group = None

    def build_from_file(self, model_path, model_type, context=None, config_path="", config_dict=None):
        content = Path(model_path).read_bytes()
        if model_type is not ModelType.MINDIR or content[:1] != b"\n":
            raise RuntimeError("build_from_file failed! Error is Common error code.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(content[1:], options)
        self._inputs = [_declared(each) for each in self._session.get_inputs()]
        self._device = f"ascend:{context.ascend.device_id}" if context.target == ["ascend"] else None
        self._last = []
        group = self._group or next((e for e in seen.groups if model_path in e.paths and e.is_sized), None)
        compiled = self._session.get_modelmeta().description
        seen.builds.append(
            SimpleNamespace(context=context, config=_config(config_path), group=group, compiled=compiled)
        )
        seen.models.add(self)

    def get_inputs(self):
        return self._inputs

    def get_outputs(self):
        return [_declared(each) for each in self._session.get_outputs()]

    def resize(self, inputs, dims):
        if any(type(size) is not int for shape in dims for size in shape):
            raise TypeError("dims must be ints")
        for tensor, shape in zip(inputs, dims, strict=True):
            tensor.shape = shape

    def predict(self, inputs, outputs=None):
        if any(each.device not in (None, self._device) for each in (*inputs, *(outputs or ()))):
            raise RuntimeError("a tensor is on another device")
        if [each.shape for each in inputs] != [each.shape for each in self._inputs]:
            raise RuntimeError("predict failed!")
        feed = {mine.name: given._data for mine, given in zip(self._inputs, inputs, strict=True)}
        results = self._session.run(None, feed)
        for each in self._last:  # A run overwrites the last one's outputs.
            each._data[...] = 99
        self._last = [] if outputs else [Tensor(each) for each in results]
        for tensor, result, meta in zip(outputs or self._last, results, self.get_outputs(), strict=True):
            tensor._data[...], tensor.name = result, meta.name
        return outputs or self._last


class ModelGroup:
    def __init__(self, flags=ModelGroupFlag.SHARE_WORKSPACE):
        self.flags, self.paths, self.is_sized = flags, [], False
        seen.groups.append(self)

    def add_model(self, models):
        for each in models:
            if isinstance(each, str) == (self.flags is ModelGroupFlag.SHARE_WEIGHT):  # python/api/model.py
                raise RuntimeError("weights are shared among objects, and a workspace among paths")
            if isinstance(each, str):
                self.paths.append(each)
            elif each._session:
                raise RuntimeError("it is built already")
            else:
                each._group = self

    def cal_max_size_of_workspace(self, model_type, context):
        if not self.paths:
            raise RuntimeError("no models were added")
        self.is_sized = True


class Converter:
    __slots__ = ("optimize", "save_type")

    def convert(self, fmk_type, model_file, output_file, weight_file="", config_file=""):
        if getattr(self, "optimize", "general") not in ("general", "gpu_oriented", "ascend_oriented"):
            raise ValueError("no such optimisation")
        mode = _config(config_file).get("ascend_context", {}).get("precision_mode")
        import onnx

        proto = onnx.load(model_file)
        # Only this file sets it (tools/converter/config_parser/config_file_parser.cc), and ATC's default is fp16.
        proto.doc_string = mode or "enforce_fp16"
        Path(f"{output_file}.mindir").write_bytes(b"\n" + proto.SerializeToString())
