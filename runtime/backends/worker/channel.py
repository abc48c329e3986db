"""Messages between a worker and its parent. Keep to Python 3.7.

Arrays travel in shared memory and the rest is pickled, so the two sides may have different versions of numpy.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
from typing import IO, Any

import numpy as np

_PROTOCOL = 4  # The newest that Python 3.7 reads.
_ALIGNMENT = 64


class Channel:
    """One end of the link. Arrays that are received are views, good until the next request is sent."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], shared: int) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._shared = shared
        self._mapping: mmap.mmap | None = None
        self._end = 0
        self._pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": self._put})
        self._unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": self._view})

    def send(self, message: Any, *, is_reply: bool) -> None:
        # A reply goes after its request, since an output may be a view of an input.
        self._end = self._end if is_reply else 0
        whole = io.BytesIO()  # So that a message that cannot be pickled is not half sent.
        self._pickler(whole, _PROTOCOL).dump(message)
        self._outgoing.write(whole.getbuffer())
        self._outgoing.flush()

    def receive(self) -> Any:
        self._end = 0
        return self._unpickler(self._incoming).load()

    def _put(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return None
        if value.dtype.kind not in "biuf":
            raise TypeError(f"a tensor of {value.dtype} cannot pass to or from a worker")
        where = (self._end + -self._end % _ALIGNMENT, value.dtype.name, value.shape, value.nbytes)
        self._view(where)[...] = value
        return where

    def _view(self, where: tuple[int, str, tuple[int, ...], int]) -> Any:
        offset, dtype, shape, nbytes = where
        self._end = offset + nbytes
        if self._mapping is None or len(self._mapping) < self._end:
            size = max(os.fstat(self._shared).st_size, 2 * self._end, mmap.PAGESIZE)  # Untouched pages cost nothing.
            os.ftruncate(self._shared, size)
            self._mapping = mmap.mmap(self._shared, size)
        return np.ndarray(shape, dtype, self._mapping, offset)

    def release_pages(self) -> None:
        """Free the shared pages, on both sides."""
        size = os.fstat(self._shared).st_size
        os.ftruncate(self._shared, 0)
        os.ftruncate(self._shared, size)
