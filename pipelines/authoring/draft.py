"""A pipeline with comments, as data and as YAML."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tightrope.loading.yaml_file import parse_value

_PLAIN = re.compile(r"(?:hf://)?[\w/][\w./@-]*", re.ASCII)
_YAML_1_1_BOOLEANS = {"y", "n", "yes", "no", "on", "off"}  # Editors and other tools still read these so.
_COMMENT_WIDTH = 110


@dataclass(frozen=True, slots=True)
class DraftEntry:
    """One input, model or node, with the comment that goes above it."""

    name: str
    value: Any
    note: str = ""
    is_guess: bool = False  # If so, its note says GUESS.


def guess(name: str, node: Mapping[str, Any], what: str) -> DraftEntry:
    """Make an entry whose comment says what was guessed."""
    return DraftEntry(name, node, f"GUESS: {what}", is_guess=True)


@dataclass(slots=True)
class Draft:
    """A pipeline that is being written. Its `str` is the YAML file."""

    heading: list[str] = field(default_factory=list)
    inputs: list[DraftEntry] = field(default_factory=list)
    models: list[DraftEntry] = field(default_factory=list)
    nodes: list[DraftEntry] = field(default_factory=list)

    @property
    def has_guesses(self) -> bool:
        return any(node.is_guess for node in self.nodes)

    def _sections(self) -> dict[str, list[DraftEntry]]:
        return {"inputs": self.inputs, "models": self.models, "nodes": self.nodes}

    def to_dict(self) -> dict[str, Any]:
        return {key: {entry.name: entry.value for entry in entries} for key, entries in self._sections().items()}

    def __str__(self) -> str:
        lines = [line for note in self.heading for line in _comment(note, "")]
        lines += ["version: 1", "# memory: 256MiB    # `tightrope plan` names the smallest budget that works"]
        for key, entries in self._sections().items():
            lines.append(f"{key}:")
            for entry in entries:
                lines += [*_comment(entry.note, "  "), f"  {entry.name}: {inline(entry.value)}"]
        return "\n".join([*lines, f"outputs: [{self.nodes[-1].name}]", ""])


def inline(value: Any) -> str:
    """Give one line of YAML that reads back as `value`, whatever its text holds."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{inline(key)}: {inline(inner)}' for key, inner in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if not isinstance(value, str):
        return repr(value)
    if _PLAIN.fullmatch(value) and value.lower() not in _YAML_1_1_BOOLEANS and parse_value(value) == value:
        return value
    return '"' + _visible(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _visible(text: str) -> str:
    """Escape the characters that cannot be printed. Python's escapes for them are YAML's too."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _comment(note: str, indent: str) -> list[str]:
    wrapped = textwrap.wrap(_visible(note), _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in wrapped]
