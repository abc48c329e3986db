"""Reads the tensors and gears of an .om. Keep to Python 3.7.

A gear is one of the sizes, of batch or of image, that a model was compiled for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tightrope.runtime.backends.ascend.api import DTYPES, Acl
from tightrope.runtime.backends.worker.driver import Description, DriverError, Port

GEAR_INPUT = "ascend_mbatch_shape_data"  # ATC adds it to a model with gears. It needs a buffer, but is never written.


class Slot(NamedTuple):
    """One of a model's inputs or outputs, as ACL describes it."""

    name: str
    position: int
    code: int  # ACL's number for the type.
    format: int
    dims: Sequence[int]
    nbytes: int  # For the largest gear. 0 if it is not known.

    @property
    def dtype(self) -> str:
        return DTYPES.get(self.code, f"ACL type {self.code}")


def _slots(acl: Acl, desc: int, side: str) -> list[Slot]:
    def read(what: str, index: int) -> int:
        return int(getattr(acl.raw.mdl, f"get_{side}_{what}")(desc, index))

    indexes = range(getattr(acl.raw.mdl, f"get_num_{side}s")(desc))
    names = [getattr(acl.raw.mdl, f"get_{side}_name_by_index")(desc, index) for index in indexes]
    short = [name.rpartition(":")[2] for name in names]
    if side == "output" and all(name.count(":") == 2 for name in names) and len(set(short)) == len(names):
        names = short  # ATC writes node:index:name, where the last is the name in the source model.
    # With static AIPP, only the second version gives an input's shape as its buffer has it: 1.5 times as high for YUV.
    get_dims = "mdl.get_input_dims_v2" if side == "input" else "mdl.get_output_dims"
    dims = [list(acl.call(get_dims, desc, index)["dims"]) for index in indexes]
    return [
        Slot(names[i], i, read("data_type", i), read("format", i), dims[i], read("size_by_index", i)) for i in indexes
    ]


class Layout:
    """The inputs, outputs and gears of one model."""

    def __init__(self, acl: Acl, desc: int) -> None:
        self.inputs, self.outputs = _slots(acl, desc, "input"), _slots(acl, desc, "output")
        self.gear_input = next((slot for slot in self.inputs if slot.name == GEAR_INPUT), None)
        self.batches: list[int] = []
        self.sizes: list[tuple[int, ...]] = []
        if self.gear_input:
            batches, sizes = acl.call("mdl.get_dynamic_batch", desc), acl.call("mdl.get_dynamic_hw", desc, -1)
            self.batches = sorted(batches["batch"][: batches["batchCount"]])
            self.sizes = [tuple(size) for size in sizes["hw"][: sizes["hwCount"]]]
            if not self.batches and not self.sizes:
                raise DriverError("its gears are of --dynamic_dims; use --dynamic_batch_size or --dynamic_image_size")
        self.is_free = not self.gear_input and any(size < 0 for slot in self.inputs for size in slot.dims)
        """Whether its shapes are told to it on each run."""

    def describe(self) -> Description:
        def output_dims(slot: Slot) -> list[int]:
            # With gears, outputs are declared at the largest.
            if self.batches:
                return [-1 if axis == 0 and size == self.batches[-1] else size for axis, size in enumerate(slot.dims)]
            return [-1 if self.sizes and axis else size for axis, size in enumerate(slot.dims)]

        inputs = {slot.name: Port(slot.dtype, slot.dims) for slot in self.inputs if slot is not self.gear_input}
        return Description(inputs, {slot.name: Port(slot.dtype, output_dims(slot)) for slot in self.outputs})

    def free_sizes(self, shapes: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
        """Give the sizes that the inputs have along the axes that the gears decide."""
        found = {
            tuple(shapes[slot.name][axis] for axis, size in enumerate(slot.dims) if size < 0)
            for slot in self.inputs
            if slot is not self.gear_input
        } - {()}
        if len(found) != 1:
            raise DriverError(f"its inputs must all be of one gear, not {sorted(found)}")
        return found.pop()

    def gear_for(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Choose the gear for these sizes. A batch can be padded, but a padded image would give another answer."""
        if self.batches:
            if sizes[0] > self.batches[-1]:
                raise DriverError(f"a batch of {sizes[0]} is beyond the model's gears, {self.batches}")
            return (next(gear for gear in self.batches if gear >= sizes[0]),)
        if sizes not in self.sizes:
            gears = ", ".join("x".join(map(str, gear)) for gear in self.sizes)
            raise DriverError(f"{'x'.join(map(str, sizes))} is not one of the model's gears; resize to one of {gears}")
        return sizes
