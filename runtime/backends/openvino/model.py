"""One compiled segment. OpenVINO copies weights into its heap, so unloading closes it."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tightrope.runtime.backends.base import Caller, Model
from tightrope.runtime.backends.openvino.engine import cause_of, core, ov
from tightrope.runtime.system.memory import LINUX, trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

MODEL_STEM = "model"
STREAMS = "NUM_STREAMS"
_KERNELS_KEPT = 256  # OpenVINO keeps kernels for every shape seen, by default thousands.
_HEAPS_PER_CORE = 8  # glibc's limit.


@dataclass(frozen=True, slots=True)
class CompileRecipe:
    """How a prepared segment is opened."""

    precision: str  # As OpenVINO spells it.
    streams: int  # How many runs of one thread may overlap.
    shapes: list[list[list[int]] | None] = field(default_factory=list)  # For each input, each axis's bounds.
    usual_bytes: int | None = None  # If shapes vary: the size of the inputs that its buffers were measured with.


def reshape(model: Any, shapes: Sequence[Sequence[Sequence[int]] | None]) -> None:
    """Bound the axes of the model's inputs. An input whose shape is None is left as it is."""
    wanted = {
        port: ov().PartialShape([ov().Dimension(*bounds) for bounds in shape])
        for port, shape in zip(model.inputs, shapes, strict=True)
        if shape is not None
    }
    if changed := {port: shape for port, shape in wanted.items() if shape != port.get_partial_shape()}:
        model.reshape(changed)


def _sweep_heaps(count: int, freed_bytes: int) -> None:
    """The weights were in the heaps of OpenVINO's threads, and a heap can be trimmed only from inside.

    glibc gives a new thread the heap of one that has ended, or else the next in turn, so these visit them all.
    """
    all_have_one = threading.Barrier(count)

    def sweep() -> None:
        trim_heap(freed_bytes)
        with suppress(threading.BrokenBarrierError):
            all_have_one.wait()

    threads = [threading.Thread(target=sweep, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
    except RuntimeError:  # The interpreter is closing down.
        all_have_one.abort()
        return
    for thread in threads:
        thread.join()


class CompiledModel(Model):
    """A segment that OpenVINO compiles each time it is loaded. Lanes share it, each in a stream of its own."""

    def __init__(
        self, source: Path | bytes, recipe: CompileRecipe, threads: int, options: Mapping[str, Any], heap_bytes: int
    ) -> None:
        streams = max(1, recipe.streams // threads)
        self._source = source
        self._recipe = recipe
        self._heap_bytes = heap_bytes
        self._config = {
            "INFERENCE_PRECISION_HINT": recipe.precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # It would change the answers of models with compressed weights.
            "INFERENCE_NUM_THREADS": streams * threads,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
            "CPU_RUNTIME_CACHE_CAPACITY": _KERNELS_KEPT,
            **options,
            STREAMS: streams,
        }
        self._changed = threading.Condition(threading.Lock())
        self._running = 0
        self._must_shrink = False
        self._compiled: Any = None
        self._core: Any = None
        self._weights: mmap.mmap | None = None  # It must outlive the compiled model.
        self.must_open = True

    def _read(self) -> Any:
        if isinstance(self._source, bytes):
            model = core().read_model(self._source)
            reshape(model, self._recipe.shapes)
            return model
        return core().read_model((self._source / f"{MODEL_STEM}.xml").read_bytes(), self._map_weights(self._source))

    def _map_weights(self, folder: Path) -> Any:
        """OpenVINO's own `tensor_from_file` reads the file into the heap, where pages cannot be dropped."""
        path = folder / f"{MODEL_STEM}.bin"
        if not path.stat().st_size:
            return ov().Tensor(ov().Type.u8, [0])
        with path.open("rb") as file:  # A shared tensor must be writable, though nothing writes to it.
            self._weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return ov().Tensor(np.frombuffer(self._weights, np.uint8), shared_memory=True)

    def _drop_file_pages(self) -> None:
        if LINUX and self._weights is not None:
            self._weights.madvise(mmap.MADV_DONTNEED)

    def load(self) -> None:
        with self._changed:
            if self._compiled is not None:
                return
            try:
                self._core = ov().Core()  # Its own, so that its threads end when it closes.
                self._compiled = self._core.compile_model(self._read(), "CPU", self._config)
            except Exception as error:
                self._core = self._weights = None
                raise EngineError(f"OpenVINO cannot open it: {cause_of(error)}") from None
            self.must_open = False
            self._drop_file_pages()
            trim_heap(self._heap_bytes)

    def run(self, inputs: Sequence[Array], caller: Caller) -> list[Array]:
        if self.must_open:
            self.load()
        usual = self._recipe.usual_bytes
        with self._changed:
            self._changed.wait_for(lambda: not self._must_shrink)
            self._running += 1
            self._must_shrink = usual is not None and sum(array.nbytes for array in inputs) > usual
        try:
            return self._infer(inputs, caller)
        finally:
            self._end_run()

    def _infer(self, inputs: Sequence[Array], caller: Caller) -> list[Array]:
        # The caller may keep `stop`, which must not keep the request, and with it the whole model.
        requests = [self._compiled.create_infer_request()]

        def stop() -> None:
            for request in list(requests):
                request.cancel()

        try:
            try:
                requests[0].start_async(dict(enumerate(inputs)), share_inputs=True)
                caller.on_cancel(stop)
                requests[0].wait()
            except Exception as error:
                raise EngineError(f"OpenVINO failed: {cause_of(error) or 'the run was stopped'}") from None
            return caller.copy_out([tensor.data for tensor in requests[0].output_tensors])
        finally:
            stop()
            requests.clear()

    def _end_run(self) -> None:
        """Buffers only grow, so those of an unusually large input go as soon as nothing runs."""
        with self._changed:
            self._running -= 1
            if self._must_shrink and not self._running:
                try:
                    self._compiled.release_memory()
                    self._sweep()
                finally:
                    self._must_shrink = False
                    self._changed.notify_all()

    def _sweep(self) -> None:
        if LINUX and self._heap_bytes >= MiB:
            threads = psutil.Process().num_threads() + self._recipe.streams + 1
            _sweep_heaps(min(threads, _HEAPS_PER_CORE * (os.cpu_count() or 1)), self._heap_bytes)

    def unload(self) -> None:
        with self._changed:
            if self._compiled is not None:
                self.must_open = True
                self._compiled = self._core = self._weights = None
                self._sweep()
