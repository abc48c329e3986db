"""A segment on a device. Unloading closes its session, or only drops its weights where those are tensors of ours."""

from __future__ import annotations

import math
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tightrope.runtime.backends.base import Caller, Model
from tightrope.runtime.backends.ort.device.connection import DeviceConnection, OrtTensor
from tightrope.runtime.backends.ort.device.pool import shrinking
from tightrope.runtime.backends.ort.engine import run_options, session_options
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.dtypes import FROM_ONNX
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Settings
from tightrope.schemas.types import TensorType


@dataclass(frozen=True, slots=True)
class DeviceRecipe:
    """How a prepared segment is opened on a device."""

    options: Mapping[str, Any] = field(default_factory=dict)  # For the precision and shapes. The user's own prevail.
    lifted: Sequence[tuple[str, str, Sequence[int], int]] = ()  # Name, dtype, shape, and offset in the weights file.
    outputs: Sequence[tuple[str, Sequence[int]] | None] = ()  # Dtype and shape, where no input can change them.
    keeps_session: bool = False
    # Its weights' size includes what its arena keeps after a run on inputs of these shapes. None is for measuring.
    measured_shapes: Sequence[Sequence[int]] | None = None
    reaching_bytes: int = 0  # What reaching the device takes on the host.


class DeviceModel(Model):
    """One segment's session on a device, with the weights that are bound to it as inputs."""

    def __init__(
        self,
        connection: DeviceConnection,
        source: Path | bytes,
        recipe: DeviceRecipe,
        settings: Settings,
        heap_bytes: int,
    ) -> None:
        self._connection = connection
        self._source = source
        self._recipe = recipe
        self._optimize = settings.optimize
        self._options = {**recipe.options, **settings.options}
        self._heap_bytes = heap_bytes
        self._lock = threading.Lock()
        self._running = threading.Lock()
        self._arena_shapes: list[list[int]] | None = None  # The inputs' shapes in the runs that filled the arena.
        self._weights: dict[str, OrtTensor] = {}
        self._input_names: list[str] = []
        self._output_names: list[str] = []
        self._outputs = [TensorType(fixed[0], tuple(fixed[1])) if fixed else None for fixed in recipe.outputs]
        self.session: Any = None
        self.must_open = True

    def session_options(self) -> Any:
        """Give the options that its session is opened with."""
        return session_options(self._optimize, 1, self._options)

    def load(self) -> None:
        connection, source = self._connection, self._source
        with self._lock, connection.doing("load it"):
            if not self.must_open:
                return
            if self.session is None:
                model = str(source / MODEL_FILE) if isinstance(source, Path) else source
                self.session = connection.provider.session(model, self.session_options(), self._options)
            self._weights = {name: self._lift(*rest) for name, *rest in self._recipe.lifted}  # type: ignore[arg-type]
            self._input_names = [value.name for value in self.session.get_inputs() if value.name not in self._weights]
            self._output_names = [value.name for value in self.session.get_outputs()]
            connection.synchronise()
            self.must_open = False
        trim_heap(self._heap_bytes)

    def _lift(self, dtype: str, shape: Sequence[int], offset: int) -> OrtTensor:
        assert isinstance(self._source, Path)
        array = np.fromfile(self._source / WEIGHTS_FILE, dtype, math.prod(shape), offset=offset)
        return self._connection.upload(array.reshape(shape))

    def run(self, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        fed = dict(zip(self._input_names, inputs, strict=True))
        if not self._connection.provider.has_arenas:
            return self._run(fed, caller)
        with self._running:  # Runs that overlapped would leave the arena larger than it was measured.
            shapes = [
                tensor.value.shape() if isinstance(tensor, OrtTensor) else list(tensor.shape) for tensor in inputs
            ]
            may_keep_arena = False
            try:
                outputs = self._run(fed, caller)
                may_keep_arena = self._arena_shapes in (None, shapes) and self._is_within_measure(shapes)
                return outputs
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold tensors in the arena.
                raise
            finally:
                self._arena_shapes = shapes if may_keep_arena else None
                if not may_keep_arena:
                    self._shrink_arena(fed)

    def _is_within_measure(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Say whether no axis of any input is longer than it was when the segment was measured."""
        measured = self._recipe.measured_shapes
        if measured is None:
            return True
        if list(map(len, shapes)) != list(map(len, measured)):
            return False
        return all(size <= most for size, most in zip(chain(*shapes), chain(*measured), strict=True))

    def _shrink_arena(self, fed: Mapping[str, Any]) -> None:
        """Only the end of a run shrinks an arena, and then its outputs are still there. So this is a cancelled run."""
        options = shrinking(self._connection.provider)
        options.terminate = True
        with suppress(Exception):
            if self._connection.provider.memory_kind:
                self._run_bound(fed, None, options)
            else:
                self.session.run(self._output_names, fed, options)

    def _run(self, fed: Mapping[str, Any], caller: Caller) -> Sequence[Any]:
        options, connection = run_options(), self._connection
        caller.on_cancel(partial(setattr, options, "terminate", True))
        if connection.provider.memory_kind is None:
            with connection.doing("run it"):
                arrays = self.session.run(self._output_names, fed, options)
            return caller.copy_out(arrays)
        if self._outputs and all(self._outputs):
            caller.allow(sum(kind.nbytes for kind in self._outputs if kind))
            outputs = [connection.empty(kind) for kind in self._outputs if kind]
            self._run_bound(fed, outputs, options)
            return outputs
        # What a session allocates keeps that session's memory alive, so it is copied, on the device.
        made = self._run_bound(fed, None, options)
        caller.allow(sum(tensor.type.nbytes for tensor in made))
        outputs = [connection.empty(tensor.type) for tensor in made]
        for source, target in zip(made, outputs, strict=True):
            connection.copy(source, target)
        return outputs

    def _run_bound(
        self, fed: Mapping[str, OrtTensor], outputs: Sequence[OrtTensor] | None, options: Any
    ) -> list[OrtTensor]:
        connection, provider = self._connection, self._connection.provider
        with connection.doing("run it"):
            binding = self.session.io_binding()
            try:
                for name, tensor in (*fed.items(), *self._weights.items()):
                    binding.bind_ortvalue_input(name, tensor.value)
                for index, name in enumerate(self._output_names):
                    if outputs:
                        binding.bind_ortvalue_output(name, outputs[index].value)
                    else:
                        binding.bind_output(name, provider.memory_kind, provider.index)
                if not provider.runs_later:
                    binding.synchronize_inputs()
                self.session.run_with_iobinding(binding, options)
                connection.synchronise()  # So that the run's memory is free, and its failure is this item's.
                if outputs:
                    return []
                if not all(value.is_tensor() and value.element_type() in FROM_ONNX for value in binding.get_outputs()):
                    raise EngineError("it gave an output that is not a tensor of numbers")
                return [OrtTensor(value, connection.turn) for value in binding.get_outputs()]
            finally:
                del binding  # While it is still our turn.

    def unload(self) -> None:
        self._drop(session=not self._recipe.keeps_session)

    def close(self) -> None:
        self._drop(session=True)

    def _drop(self, *, session: bool) -> None:
        with self._lock, self._connection.turn:
            self._weights, self.must_open = {}, True
            if session:
                self.session = self._arena_shapes = None
            self._connection.synchronise()
        trim_heap(self._heap_bytes)
