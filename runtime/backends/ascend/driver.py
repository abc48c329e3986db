"""Runs .om models in blocks of our own. Keep to Python 3.7."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tightrope.runtime.backends.ascend.api import AclError, the_acl
from tightrope.runtime.backends.ascend.layout import Layout, Slot
from tightrope.runtime.backends.ascend.memory import POLICIES, SPARE_BYTES, Block, Memory, padded
from tightrope.runtime.backends.worker.driver import (
    Description,
    DeviceTensor,
    Driver,
    DriverError,
    Footprint,
    Session,
    Spec,
)


class AscendDriver(Driver):
    """Each thread has a current context of its own, so every way in begins with `enter`."""

    keeps_tensors = True

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.acl = acl = the_acl()
        self.sessions: list[_AscendSession] = []
        self._work: Block | None = None
        self._work_bytes = 0
        with ExitStack() as undo:
            acl.count_users(1)
            undo.callback(acl.count_users, -1)
            acl.call("rt.set_device", self.device_id)
            undo.callback(acl.call, "rt.reset_device", self.device_id)
            self._context = acl.call("rt.create_context", self.device_id)
            undo.callback(acl.call, "rt.destroy_context", self._context)
            self._stream = acl.call("rt.create_stream")
            undo.callback(acl.call, "rt.destroy_stream", self._stream)
            self.memory = Memory(acl)
            self.shares_ram = self.memory.is_all_device
            self._free_at_start = self.memory.free_on_device()
            undo.callback(self.memory.close)
            undo.callback(self._drop_work)
            self._undo = undo.pop_all()

    @classmethod
    def count_devices(cls) -> int:
        return int(the_acl().call("rt.get_device_count"))

    def enter(self) -> None:
        """Make the device's context the calling thread's current one."""
        self.acl.call("rt.set_context", self._context)

    def memory_bytes(self) -> int:
        return self._free_at_start

    def grant(self, nbytes: int, specs: Sequence[Spec], footprints: Sequence[Footprint]) -> None:
        self.enter()
        policy = next((spec.options["allocation"] for spec in specs if "allocation" in spec.options), "huge_first")
        # ACL's own allocations for a model could not use the slab's free part, and both together might not fit.
        self.memory.grant(nbytes if all(footprint.is_fixed for footprint in footprints) else 0, POLICIES[policy])

    def resize_work(self, nbytes: int) -> None:
        self.enter()
        self._drop_work()
        self._work_bytes = nbytes - SPARE_BYTES

    def work_block(self, nbytes: int) -> Block:
        """Give the block of work memory that all models share, replacing it if it is smaller than `nbytes`."""
        if self._work is None or self._work.nbytes < nbytes:
            self._drop_work()
            self._work = self.memory.take(max(nbytes, self._work_bytes), self._vacate_work)
        return self._work

    def _vacate_work(self) -> None:
        for session in self.sessions:
            if session.sizes:
                session.unbind()

    def _drop_work(self) -> None:
        if self._work:
            self._vacate_work()
            work, self._work = self._work, None
            self.memory.release(work)

    def load(self, spec: Spec) -> Session:
        self.enter()
        return _AscendSession(self, spec)

    def describe(self, spec: Spec) -> Description:
        if spec.path is None or not hasattr(self.acl.raw.mdl, "get_desc_from_file"):  # Older releases lack it.
            return super().describe(spec)
        self.enter()
        desc = self.acl.make("mdl.create_desc")
        try:
            self.acl.call("mdl.get_desc_from_file", desc, spec.path)
            return Layout(self.acl, desc).describe()
        finally:
            self.acl.call("mdl.destroy_desc", desc)

    def execute(self, model: int, feed: int, results: int) -> None:
        """Run a model and wait for it. Unlike `mdl.execute`, waiting for a stream lets Python's other threads run."""
        self.acl.call("mdl.execute_async", model, feed, results, self._stream)
        self.acl.call("rt.synchronize_stream", self._stream)

    def upload(self, array: Any) -> DeviceTensor:
        self.enter()
        with ExitStack() as undo:
            tensor = _AscendTensor(self, self.memory.take(array.nbytes), array.dtype.name, array.shape)
            undo.callback(tensor.free)
            self.memory.write(tensor.block, array)
            undo.pop_all()
        return tensor

    def close(self) -> None:
        with self._undo:
            self.enter()


class _AscendTensor(DeviceTensor):
    def __init__(self, driver: AscendDriver, block: Block, dtype: str, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self._driver = driver
        self.block = block

    def download(self) -> Any:
        self._driver.enter()
        return self._driver.memory.read(self.block, self.dtype, self.shape)

    def free(self) -> None:
        self._driver.enter()
        self._driver.memory.release(self.block)


class _AscendSession(Session):
    """It keeps its block of weights. ACL's model is unbound when that or the work block moves, and bound again."""

    def __init__(self, driver: AscendDriver, spec: Spec) -> None:
        self._driver = driver
        self._acl = driver.acl
        self._memory = driver.memory
        self._spec = spec
        self._bound: ExitStack | None = None
        self._weights: Block | None = None
        self.sizes = self._query_sizes()
        self._free_before = 0 if self.sizes else self._memory.free_on_device()
        with ExitStack() as undo:
            if self.sizes:
                driver.work_block(self.sizes[0])  # First, so that it lies below all weights and seldom moves.
                self._weights = self._memory.take(self.sizes[1], self.unbind)
                undo.callback(self._memory.release, self._weights)
            undo.callback(self.unbind)
            self._bind()
            self._layout = Layout(self._acl, self._desc)
            driver.sessions.append(self)
            undo.callback(driver.sessions.remove, self)
            self._undo = undo.pop_all()

    @contextmanager
    def _source(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Give the word that ACL's calls have in their names for this kind of source, and their first arguments."""
        data = self._spec.data
        if data is None:
            yield "file", (self._spec.path,)
            return
        address = self._acl.call("rt.malloc_host", len(data))  # Where there is no separate host, it is the device's.
        try:
            ctypes.memmove(address, data, len(data))
            yield "mem", (address, len(data))
        finally:
            self._acl.call("rt.free_host", address)

    def _query_sizes(self) -> tuple[int, int] | None:
        """Give the bytes of work and of weights, or None if ACL cannot tell. A bad file fails again, in loading."""
        with self._source() as (kind, source):
            try:
                query = "mdl.query_size_from_mem" if kind == "mem" else "mdl.query_size"
                work, weights = self._acl.call(query, *source)
            except AclError:
                return None
        return (work, weights) if work else None

    def _bind(self) -> None:
        if self._bound:
            return
        acl = self._acl
        with self._source() as (kind, source), ExitStack() as undo:
            if self.sizes and self._weights:
                work = self._driver.work_block(self.sizes[0])
                blocks = (work.address, work.nbytes, self._weights.address, self._weights.nbytes)
                self._id = acl.call(f"mdl.load_from_{kind}_with_mem", *source, *blocks)
            else:
                self._id = acl.call(f"mdl.load_from_{kind}", *source)
            with ExitStack() as on_failure:
                on_failure.callback(acl.call, "mdl.unload", self._id)
                self._desc = acl.make("mdl.create_desc")
                on_failure.pop_all()
            undo.callback(acl.call, "mdl.destroy_desc", self._desc)
            undo.callback(acl.call, "mdl.unload", self._id)
            acl.call("mdl.get_desc", self._desc, self._id)
            self._bound = undo.pop_all()

    def unbind(self) -> None:
        """Unload ACL's model, but keep its block of weights. The next run binds it again."""
        bound, self._bound = self._bound, None
        if bound:
            bound.close()

    def describe(self) -> Description:
        return self._layout.describe()

    def footprint(self) -> Footprint:
        self._driver.enter()
        layout = self._layout
        staging = sum(padded(slot.nbytes) for slot in (*layout.inputs, *layout.outputs)) if layout.gear_input else 0
        if self.sizes and not layout.is_free:
            return Footprint(padded(self.sizes[1]), padded(self.sizes[0]) + SPARE_BYTES, staging)
        taken = max(self._spec.nbytes, self._free_before - self._memory.free_on_device())
        note = "ACL manages its memory, since its sizes cannot be queried; the device gets no slab"
        return Footprint(taken + SPARE_BYTES, 0, staging, is_fixed=False, note=note)

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        self._driver.enter()
        layout, acl = self._layout, self._acl
        sizes = layout.free_sizes({name: tensor.shape for name, tensor in inputs.items()}) if layout.gear_input else ()
        gear = layout.gear_for(sizes) if sizes else ()
        with ExitStack() as on_failure:
            with ExitStack() as after_run:
                given = [self._input_block(slot, inputs.get(slot.name), after_run) for slot in layout.inputs]
                made = []
                for slot in layout.outputs:
                    made.append(self._memory.take(slot.nbytes) if slot.nbytes else Block(0, None))
                    on_failure.callback(self._memory.release, made[-1])
                self._bind()
                feed, _ = self._dataset(given, after_run)
                results, buffers = self._dataset(made, after_run)
                if layout.gear_input:
                    setter = "mdl.set_dynamic_batch_size" if layout.batches else "mdl.set_dynamic_hw_size"
                    acl.call(setter, self._id, feed, layout.gear_input.position, *gear)
                if layout.is_free:
                    self._state_shapes(feed, inputs, after_run)
                if self.sizes:
                    self._driver.execute(self._id, feed, results)
                else:  # ACL may have to allocate outputs, whose shapes only the run tells.
                    acl.call("mdl.execute", self._id, feed, results)
                for index, block in enumerate(made):
                    if not block.address:  # Given an empty buffer, ACL allocates the output itself.
                        block.address = acl.raw.get_data_buffer_addr(buffers[index])
                        block.nbytes = acl.raw.get_data_buffer_size(buffers[index])
                outputs = {}
                for slot in layout.outputs:
                    shape = self._shape_of(slot, results)
                    if layout.batches and shape[:1] == list(gear):
                        shape[0] = sizes[0]
                    tensor = outputs[slot.name] = _AscendTensor(self._driver, made[slot.position], slot.dtype, shape)
                    self._memory.shrink(tensor.block, tensor.nbytes)
            on_failure.pop_all()
        return outputs

    def _state_shapes(self, feed: int, inputs: Mapping[str, Any], after_run: ExitStack) -> None:
        acl = self._acl
        for slot in self._layout.inputs:
            desc = acl.make("create_tensor_desc", slot.code, list(inputs[slot.name].shape), slot.format)
            after_run.callback(acl.raw.destroy_tensor_desc, desc)
            acl.call("mdl.set_dataset_tensor_desc", feed, desc, slot.position)

    def _input_block(self, slot: Slot, tensor: _AscendTensor | None, after_run: ExitStack) -> Block:
        if tensor and (self._layout.is_free or tensor.nbytes == slot.nbytes):
            return tensor.block
        if tensor and (tensor.nbytes > slot.nbytes or not self._layout.gear_input):
            raise DriverError(f"input {slot.name!r} takes {slot.nbytes:,} bytes, not {tensor.nbytes:,}")
        block = self._memory.take(slot.nbytes)  # Buffers must suit the largest gear.
        after_run.callback(self._memory.release, block)
        if tensor:
            self._acl.call("rt.memset", block.address, block.nbytes, 0, block.nbytes)
            self._memory.copy(block.address, tensor.block.address, tensor.nbytes)
        return block

    def _dataset(self, blocks: Sequence[Block], after_run: ExitStack) -> tuple[int, list[int]]:
        acl, buffers = self._acl, []
        dataset = acl.make("mdl.create_dataset")
        after_run.callback(acl.call, "mdl.destroy_dataset", dataset)
        for block in blocks:
            buffers.append(acl.make("create_data_buffer", block.address, block.nbytes))
            after_run.callback(acl.call, "destroy_data_buffer", buffers[-1])
            acl.call("mdl.add_dataset_buffer", dataset, buffers[-1])
        return dataset, buffers

    def _shape_of(self, slot: Slot, results: int) -> list[int]:
        acl = self._acl
        if self._layout.gear_input:
            return list(acl.call("mdl.get_cur_output_dims", self._desc, slot.position)["dims"])
        if not self._layout.is_free and all(size >= 0 for size in slot.dims):
            return list(slot.dims)
        desc = acl.make("mdl.get_dataset_tensor_desc", results, slot.position)
        return [acl.call("get_tensor_desc_dim_v2", desc, i) for i in range(acl.raw.get_tensor_desc_num_dims(desc))]

    def close(self) -> None:
        with self._undo:
            self._driver.enter()
