"""A device's memory: one slab of the size that the plan grants, and blocks inside it. Keep to Python 3.7."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tightrope.runtime.backends.ascend.api import Acl
from tightrope.runtime.backends.ascend.slab import Slab

_ALIGNMENT = 64
# A block that moves by less than its length goes through a staging area, since copies may not overlap.
_STAGING_BYTES = 64 * 1024
SPARE_BYTES = 4 * _STAGING_BYTES  # Claimed as work memory: for staging, and padding a thousand tensors.
POLICIES = {"huge_first": 0, "huge_only": 1, "normal_only": 2}
_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3
_RUNS_ON_DEVICE = 0


def padded(nbytes: int) -> int:
    """Give the room that a block takes. Kernels may touch up to 32 bytes beyond a size rounded up to 32."""
    nbytes += -nbytes % 32 + 32
    return nbytes + -nbytes % _ALIGNMENT


class Block:
    """A block that a loaded model points into has a `vacate`, called before it moves. Any other is copied."""

    def __init__(self, nbytes: int, vacate: Callable[[], None] | None) -> None:
        self.nbytes = nbytes
        self.vacate = vacate
        self.address = 0
        self.in_slab = False


class Memory:
    """Hands out blocks of the slab, and allocates by itself any block that the slab cannot hold."""

    def __init__(self, acl: Acl) -> None:
        self._acl = acl
        self.is_all_device = acl.call("rt.get_run_mode") == _RUNS_ON_DEVICE  # As on a board with no separate host.
        self._policy = POLICIES["huge_first"]
        self._granted = 0
        self._base = 0
        self._slab: Slab[Block] = Slab(0, _ALIGNMENT)
        self._residents: dict[Block, None] = {}

    @property
    def _slab_bytes(self) -> int:
        return self._granted - self._granted % _ALIGNMENT - _ALIGNMENT  # Less what `malloc` adds.

    def grant(self, nbytes: int, policy: int) -> None:
        """Set the slab's size. Tensors wait on the host meanwhile, so that the device never holds two slabs."""
        nbytes = nbytes if nbytes >= SPARE_BYTES else 0
        if (nbytes, policy) == (self._granted, self._policy):
            return
        waiting = {}
        for block in self._residents:
            if block.vacate:
                block.vacate()
            waiting[block] = None if block.vacate else self.read(block, "uint8", (block.nbytes,))
        self.close()
        self._granted, self._policy = nbytes, policy
        for block, content in waiting.items():
            self._place(block)
            if content is not None:
                self.write(block, content)

    def take(self, nbytes: int, vacate: Callable[[], None] | None = None) -> Block:
        """Give a new block. Other blocks may move, so read addresses only after the last `take`."""
        block = Block(nbytes, vacate)
        self._place(block)
        return block

    def _place(self, block: Block) -> None:
        if self._granted and not self._base:
            self._base = self._acl.call("rt.malloc", self._slab_bytes, self._policy)
            self._slab = Slab(self._slab_bytes - _STAGING_BYTES, _ALIGNMENT)
        size, is_brief = padded(block.nbytes), block.vacate is None
        offset = self._slab.take(block, size, is_brief=is_brief)
        if offset is None and size <= self._slab.free_bytes:
            for other, target in self._slab.compact():
                self._move(other, self._base + target)
            offset = self._slab.take(block, size, is_brief=is_brief)
        block.in_slab = offset is not None
        if offset is None:  # There is no slab, or the item is larger than the plan's.
            block.address = self._acl.call("rt.malloc", max(1, block.nbytes), self._policy)
        else:
            block.address = self._base + offset
            self._residents[block] = None

    def _move(self, block: Block, target: int) -> None:
        if block.vacate:
            block.vacate()
        elif block.address - target >= block.nbytes:
            self.copy(target, block.address, block.nbytes)
        else:
            staging = self._base + self._slab_bytes - _STAGING_BYTES
            for done in range(0, block.nbytes, _STAGING_BYTES):
                count = min(_STAGING_BYTES, block.nbytes - done)
                self.copy(staging, block.address + done, count)
                self.copy(target + done, staging, count)
        block.address = target

    def shrink(self, block: Block, nbytes: int) -> None:
        """Give back the end of a block, keeping its first `nbytes`."""
        block.nbytes = min(nbytes, block.nbytes)
        if block.in_slab:
            self._slab.shrink(block, padded(block.nbytes))

    def release(self, block: Block) -> None:
        if block.in_slab:
            self._slab.release(block)
            del self._residents[block]
        elif block.address:
            self._acl.call("rt.free", block.address)

    def copy(self, target: int, source: int, nbytes: int, kind: int = _WITHIN_DEVICE) -> None:
        if nbytes:
            self._acl.call("rt.memcpy", target, nbytes, source, nbytes, _WITHIN_DEVICE if self.is_all_device else kind)

    def write(self, block: Block, array: Any) -> None:
        array = np.ascontiguousarray(array)
        self.copy(block.address, array.ctypes.data, array.nbytes, _TO_DEVICE)

    def read(self, block: Block, dtype: str, shape: tuple[int, ...]) -> Any:
        array = np.empty(shape, dtype)
        self.copy(array.ctypes.data, block.address, array.nbytes, _TO_HOST)
        return array

    def free_on_device(self) -> int:
        """Give the bytes that the whole device has free."""
        # A chip has one of the two kinds of memory, and may report nothing for the other.
        return max(int(self._acl.call("rt.get_mem_info", kind)[0]) for kind in (0, 1))

    def close(self) -> None:
        base, self._base = self._base, 0
        self._slab = Slab(0, _ALIGNMENT)
        self._residents = {}
        if base:
            self._acl.call("rt.free", base)
