"""A list of names in little memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import overload

MOST_INDEX = 1_000_000  # For a name that follows a gap. It bounds what a short file can make us allocate.
BYTES_PER_NAME = 9  # Its offset, and again in a copy without the blank names; and its terminator.

NameEntry = tuple[int | None, str]  # A class's index and its name. Without an index, it follows the one before.


class LayoutError(ValueError):
    """What is wrong with a file of names, as the rest of a sentence that starts with the file's name."""


class Names(Sequence[str]):
    """Names by class index, packed as UTF-8. As Python strings they would take several times their file's size.

    A class that has no name is "".
    """

    def __init__(self, packed: bytearray, starts: array[int], source: str | None) -> None:
        self._packed = packed  # Each name ends with a zero byte. It starts with "" and "background".
        self._starts = starts
        self.source = source  # What to call them in a message; None if they are the model's own.

    @classmethod
    def of(cls, names: Iterable[str], source: str | None = None) -> Names:
        return cls.from_entries(((None, name) for name in names), source)

    @classmethod
    def from_entries(cls, entries: Iterable[NameEntry], source: str | None = None) -> Names:
        """Put each name at its index. Raises LayoutError for an index that is repeated or far too large."""
        packed, starts = bytearray(b"\0background\0"), array("I")
        for index, name in entries:
            start = len(packed) if name else 0
            if name:
                packed += name.replace("\0", "\udc00").encode(errors="surrogatepass") + b"\0"
            if index is None or index == len(starts):
                starts.append(start)
                continue
            if not 0 <= index < MOST_INDEX:
                raise LayoutError(
                    f"has the index {index}; as in a config's id2label, they must run from 0 to below {MOST_INDEX:,}"
                )
            if index > len(starts):
                starts.frombytes(bytes(starts.itemsize * (index + 1 - len(starts))))
            if starts[index]:
                raise LayoutError(f"gives two names for class {index}")
            starts[index] = start
        return cls(packed, starts, source)

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> Names: ...

    def __getitem__(self, index: int | slice) -> str | Names:
        if isinstance(index, slice):
            return Names(self._packed, self._starts[index], self.source)
        start = self._starts[index]
        name = self._packed[start : self._packed.index(0, start)].decode(errors="surrogatepass")
        return name.replace("\udc00", "\0")

    @cached_property
    def without_blanks(self) -> Names:
        return Names(self._packed, array("I", filter(None, self._starts)), self.source)

    def after_background(self) -> Names:
        """Give the same names for the classes from 1 up, with "background" as class 0."""
        return Names(self._packed, array("I", [1]) + self._starts, self.source)
