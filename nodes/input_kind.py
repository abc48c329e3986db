"""The base class of every kind of input. The kinds themselves are in inputs/, one a file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Self

from tightrope.nodes.base import Contract, Op
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN, Type
from tightrope.schemas.values import size_of, type_of


class WireForm(Enum):
    """How a client sends an input to the server, and so what the input's `run` is given there."""

    FILE = auto()  # The bytes of a file, in binary or base64. `run` gets bytes.
    TEXT = auto()  # UTF-8. `run` gets a str.
    TENSOR = auto()  # One of the protocol's tensors, or a .npy file. `run` gets an array.


@dataclass(frozen=True, slots=True, eq=False)
class Excerpt:
    """One item out of a recording, such as a frame of a video."""

    number: int  # From 0, counting those that were skipped or damaged too.
    time: float  # Seconds from the start.
    value: Any


class InputKind(Op):
    """All that Tightrope knows about one kind of input. It is also the op that turns what a caller gave into a value.

    Its fields are the keys that the input takes in a pipeline file, besides `type`. A new kind needs `suffixes`,
    `declared_type` and `run`; the other members have defaults that suit a small file. `run` is given a path by the
    command line and by calibration, the `wire_form` by the server, and whatever the caller passed by Python.
    """

    suffixes: ClassVar[tuple[str, ...]]
    """What a folder is searched for, in lower case. A file that is named directly may have any suffix."""
    wire_form: ClassVar[WireForm] = WireForm.FILE
    arguments_are_paths: ClassVar[bool] = True
    """False where a command-line argument, or a line in a list of inputs, may be the value itself."""

    # Types.

    def declared_type(self) -> Type:
        """Give what is known of every value of this input. The pipeline is checked against it."""
        raise NotImplementedError

    def example_type(self) -> Type:
        """Give the type of a typical value, which plans are made for."""
        return self.declared_type()

    def narrowed_to(self, needed: Type) -> Self:
        """Give the same input, restricted to the type that checking found its readers to need."""
        return self

    def accepts(self, given: Type) -> bool:
        """Say whether an including pipeline may wire a value of this type to the input."""
        return given in (UNKNOWN, self.declared_type())

    def describe(self) -> str:
        """Give what the input takes, as a phrase for messages."""
        return str(self.declared_type())

    def wire_type(self) -> Type:
        """Give the tensor that a client of the server sends, or an unknown type where it sends bytes."""
        return self.declared_type() if self.wire_form is WireForm.TENSOR else UNKNOWN

    # One item.

    def peek(self, given: Any) -> Type:
        """Give the type that `run` would give. Override it to read only a header, where the value can be large."""
        return type_of(self.run(given))

    def contract(self, given: Type) -> Contract:
        """`given` is the type from `example_type` or `peek`."""
        return Contract(given)

    def cost(self, given: Any) -> int:
        """Give the bytes that `run` will allocate. By default that is a file's content, and a value as large again."""
        if isinstance(given, str | os.PathLike) and os.path.isfile(given):  # noqa: PTH113 (it never raises)
            return 2 * Path(given).stat().st_size
        return size_of(given)

    def advice_for_large(self, header: Type) -> str:
        """Give what would make an item of this type need less memory, as a clause; or nothing."""
        return ""

    # Files and arguments.

    def describe_files(self) -> str:
        """Give the files that `suffixes` stands for, in the plural, for a message about a folder that has none."""
        return f"{' or '.join(self.suffixes)} files"

    def has_suffix(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)

    def from_argument(self, argument: str) -> Any:
        """Give what to give the pipeline for a command-line argument, or for a file that was found in a folder."""
        return argument

    # Recordings: files that hold many items.

    recording_noun: ClassVar[str] = ""
    """What this kind's recordings are called, in the plural, if it has any."""

    def is_recording(self, path: str) -> bool:
        return False

    def excerpts(self, path: str, every: int) -> Iterator[Excerpt]:
        """Give items 0, `every`, 2 * `every` ... of a recording. After the last good one, damage raises InputError."""
        raise NotImplementedError

    def decoder_bytes(self, path: str) -> int:
        """Give the most memory that `excerpts` holds for this recording."""
        raise NotImplementedError


def file_content(given: Any) -> bytes:
    """Give the content of a file, from its path or its bytes. It is for the `run` of a kind with small files."""
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"needs a path or a file's bytes, not {type(given).__name__}")
    try:
        return Path(given).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(given)}: {error.strerror}") from error
