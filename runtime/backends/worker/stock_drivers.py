"""Drivers for onnxruntime and OpenVINO. Keep to Python 3.7."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from tightrope.runtime.backends.worker.driver import Description, Driver, Port, Session, Spec

_ORT_DTYPES = {"float": "float32", "double": "float64"}


class _OrtSession(Session):
    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def describe(self) -> Description:
        def port(value: Any) -> Port:
            dtype = value.type[len("tensor(") : -1] if value.type.startswith("tensor(") else value.type
            # An unknown rank is spelled like a scalar, so neither is declared.
            shape = [size if isinstance(size, int) else -1 for size in value.shape] or None
            return Port(_ORT_DTYPES.get(dtype, dtype), shape)

        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        return Description(
            {value.name: port(value) for value in inputs}, {value.name: port(value) for value in outputs}
        )

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        arrays = self._session.run(self._outputs, inputs)
        return {name: arrays[index] for index, name in enumerate(self._outputs)}


class OrtDriver(Driver):
    """Runs whole ONNX models on the CPU, with no memory kept between runs."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._ort = importlib.import_module("onnxruntime")

    def load(self, spec: Spec) -> Session:
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = spec.threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # Both keep memory between runs.
        for key, value in {"session.force_spinning_stop": 1, **spec.options}.items():
            options.add_session_config_entry(key, str(int(value) if isinstance(value, bool) else value))
        providers = ["CPUExecutionProvider"]
        return _OrtSession(self._ort.InferenceSession(spec.path or spec.data, options, providers=providers))


class _OpenVinoSession(Session):
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._request = compiled.create_infer_request()

    def describe(self) -> Description:
        def port(value: Any) -> Port:
            axes = value.get_partial_shape()
            shape = None
            if not axes.rank.is_dynamic:
                shape = [axis.get_length() if axis.is_static else -1 for axis in axes]
            return Port(value.get_element_type().to_dtype().name, shape)

        inputs, outputs = self._compiled.inputs, self._compiled.outputs
        return Description(
            {value.any_name: port(value) for value in inputs}, {value.any_name: port(value) for value in outputs}
        )

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        results = self._request.infer(dict(inputs))
        return {output.any_name: results[output] for output in self._compiled.outputs}


class OpenVinoDriver(Driver):
    """Runs whole models on the CPU, in 32 bits."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        # Importing openvino also imports its converter where it can, and that reports usage over the network.
        sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
        self._core = importlib.import_module("openvino").Core()

    def load(self, spec: Spec) -> Session:
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": spec.threads, **spec.options}
        model = self._core.read_model(spec.path or spec.data)
        return _OpenVinoSession(self._core.compile_model(model, "CPU", settings))
