"""The onnxruntime module, imported with its telemetry off, and sessions on it."""

from __future__ import annotations

import inspect
import logging
import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tightrope.runtime.backends.ort.options import CUSTOM_OPS, PARALLEL_OPS, session_entries
from tightrope.runtime.system.cpu import arm_features
from tightrope.schemas.errors import EngineError

WEBGPU_PACKAGE = "onnxruntime_ep_webgpu"
UNPACKED = {"session.disable_prepacking": 1}
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_WARNINGS, _ERRORS, _FATAL_ONLY = 2, 3, 4
_OLDEST = (1, 23)  # Before it, an allocator could not be registered twice.
_CAN_DISABLE_KLEIDIAI = (1, 25)
# y = Neg(x), as ONNX.
TRIVIAL_MODEL = bytes.fromhex(
    "08083a2a0a0b0a017812017922034e65671201675a0b0a017812060a0408011200620b0a017912060a040801120042040a00100d"
)


@cache
def ort() -> Any:
    """Import onnxruntime, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise EngineError(f"cannot import onnxruntime ({error}); run `pip install onnxruntime`") from error
    if (0, 0) < release() < _OLDEST:
        raise EngineError(f"onnxruntime {onnxruntime.__version__} is too old; install 1.23 or later")
    return onnxruntime


@cache
def release() -> tuple[int, int]:
    """Give onnxruntime's major and minor version without importing it, or zeros if it is missing.

    Its package says that truly, even where several wheels have been installed over each other.
    """
    spec = find_spec("onnxruntime")
    source = Path(spec.origin).read_bytes() if spec and spec.origin else b""
    found = re.search(rb'__version__ = "(\d+)\.(\d+)', source)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def can_choose_allocator() -> bool:
    """Say whether this release can make a tensor with a given allocator, such as a plugin's or the shared arena."""
    return "memory_info" in inspect.signature(ort().OrtValue.ortvalue_from_shape_and_type).parameters


def quieten_default_logger() -> None:
    """Keep onnxruntime from printing warnings that belong to no session. This holds for the whole process."""
    if _severity() != _WARNINGS:
        ort().set_default_logger_severity(_ERRORS)


def warn_if_weights_are_copied() -> None:
    """Warn where KleidiAI would run and cannot be turned off."""
    if "SME" in arm_features() and release() < _CAN_DISABLE_KLEIDIAI:
        logging.getLogger("tightrope").warning(
            "on this CPU, onnxruntime %s keeps copies of convolutions' weights, which can pass the budget; "
            "install 1.25 or later",
            ort().__version__,
        )


def _severity() -> int:
    # Errors arrive as exceptions too, and some are expected.
    return _WARNINGS if logging.getLogger("tightrope").isEnabledFor(logging.DEBUG) else _FATAL_ONLY


def session_options(optimize: str, threads: int, entries: Mapping[str, Any]) -> Any:
    """Give options for a session that keeps no memory between runs. `entries` are a model's `options`."""
    options = ort().SessionOptions()
    options.graph_optimization_level = getattr(ort().GraphOptimizationLevel, _LEVELS[optimize])
    options.intra_op_num_threads = threads
    options.log_severity_level = _severity()
    options.enable_mem_pattern = False  # It keeps a block for every shape seen.
    options.enable_cpu_mem_arena = False
    defaults = {
        "session.force_spinning_stop": 1,  # Or the threads of one segment would spin against those of the next.
        "session.use_device_allocator_for_initializers": 1,
    }
    if "SME" in arm_features():
        defaults["mlas.disable_kleidiai"] = 1  # Its convolutions copy their weights when they run, and keep the copies.
    for key, value in session_entries(defaults | dict(entries)).items():
        options.add_session_config_entry(key, value)
    if entries.get(PARALLEL_OPS, 1) > 1:
        options.execution_mode, options.inter_op_num_threads = ort().ExecutionMode.ORT_PARALLEL, entries[PARALLEL_OPS]
    for library in entries.get(CUSTOM_OPS, ()):
        try:
            options.register_custom_ops_library(library)
        except Exception as error:
            raise EngineError(f"onnxruntime cannot load the operators in {library}: {error}") from None
    return options


def saving_options(optimize: str, entries: Mapping[str, Any], model_file: Path, weights_name: str) -> Any:
    """Give options for a session that writes its optimised graph to `model_file`, and the weights beside that."""
    beside = {"session.optimized_model_external_initializers_file_name": weights_name}
    options = session_options(optimize, 1, {**entries, **beside})
    options.optimized_model_filepath = str(model_file)
    return options


def cpu_session(model: str | bytes, options: Any) -> Any:
    """Open a session on the CPU, from a path or from bytes."""
    return ort().InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def run_options() -> Any:
    """Give options for a run that logs nothing, since its errors arrive as exceptions."""
    options = ort().RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options
