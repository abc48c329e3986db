"""The `text` input."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tightrope.nodes.input_kind import InputKind, WireForm
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import TextType, Type
from tightrope.schemas.units import MiB, format_size
from tightrope.schemas.values import size_of

MOST_TEXT_BYTES = MiB


class TextInput(InputKind):
    """A string. On the command line, an argument that names a file stands for that file's text."""

    suffixes = (".txt", ".md")
    wire_form = WireForm.TEXT
    arguments_are_paths = False

    def declared_type(self) -> Type:
        return TextType()

    def cost(self, given: Any) -> int:
        return size_of(given)

    def run(self, given: Any) -> str:
        if not isinstance(given, str):
            raise InputError(f"needs text, not {type(given).__name__}")
        return given

    def from_argument(self, argument: str) -> str:
        if not os.path.isfile(argument):  # noqa: PTH113 (pathlib raises for text that is too long to be a path)
            return argument
        try:
            if Path(argument).stat().st_size > MOST_TEXT_BYTES:
                raise InputError(f"{argument} is larger than {format_size(MOST_TEXT_BYTES)}, the limit for a text file")
            return Path(argument).read_text(encoding="utf-8-sig").removesuffix("\n")
        except UnicodeDecodeError:
            raise InputError(f"{argument} is not UTF-8 text; save it as UTF-8") from None
        except OSError as error:
            raise InputError(f"cannot read {argument}: {error.strerror}") from error
