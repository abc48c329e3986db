"""YAML 1.2 as plain data, with the line of every key.

The data is built from the parser's events, so that a limit stops the parse and no tree of nodes is ever held.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import ReaderError

from tightrope.loading import limits
from tightrope.schemas.errors import KeyPath, PipelineError, Problem, did_you_mean
from tightrope.schemas.units import format_size

_CORE = "tag:yaml.org,2002:"
_TYPED = {f"{_CORE}{name}" for name in ("null", "bool", "int", "float")}
_TAGS = _TYPED | {f"{_CORE}{name}" for name in ("str", "seq", "map")} | {None, "!"}


@dataclass(frozen=True, slots=True)
class YamlFile:
    """A parsed file. Aliases share the objects of their anchor, so `data` must not be changed in place."""

    name: str
    data: Any
    lines: Mapping[KeyPath, int]
    problems: tuple[Problem, ...]

    def locate(self, path: KeyPath) -> str:
        """Give `file:line` for a key, or for the nearest key above it that the file has."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines.get(path, 1)}"


def read_yaml(file: Path) -> YamlFile:
    """Parse a pipeline file, or raise PipelineError with the line and the cause."""
    try:
        with file.open("rb") as stream:
            content = stream.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise PipelineError(Problem(f"cannot be read: {error.strerror}", where=str(file))) from error
    if len(content) > limits.FILE_BYTES:
        message = f"is larger than {format_size(limits.FILE_BYTES)}, the limit for a pipeline file"
        raise PipelineError(Problem(message, where=str(file)))
    return _Builder(str(file)).parse(content)


def parse_value(text: str) -> Any:
    """Parse a value from the command line. Only brackets and quotes are syntax, so a path may hold `#` or `: `."""
    builder = _Builder("")
    if text.startswith(("[", "{")) or (text.startswith(("'", '"')) and text.endswith(text[0])):
        return builder.parse(text.encode(errors="surrogateescape")).data
    return builder.scalar(text)


class _Anchor(NamedTuple):
    """An anchored value, with the count and the depth of the values that each alias of it adds."""

    value: Any
    values: int
    depth: int


class _Builder:
    """Builds the data of one file from the parser's events, within the limits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._yaml = YAML(typ="safe", pure=True)
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, _Anchor] = {}
        self._lines: dict[KeyPath, int] = {}
        self._problems: list[Problem] = []
        self._values = 0
        self._deepest = 0

    def parse(self, content: bytes) -> YamlFile:
        data = None
        try:
            self._events = self._yaml.parse(content)
            for event in self._events:
                value = self._value(event, ()) if isinstance(event, events.NodeEvent) else None
                if value is None:
                    continue
                if data is not None:
                    self._refuse("a second document starts here; a file holds one pipeline", _line(event))
                data = value
                self._lines[()] = _line(event)
        except ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            self._refuse("this is not UTF-8 text; a pipeline is a YAML file, saved as UTF-8", line)
        except MarkedYAMLError as error:
            self._refuse(*_explain(error, content))
        except (YAMLError, AssertionError, ValueError) as error:  # The last two: a %YAML version, an escape.
            self._refuse(f"this is not valid YAML: {error}", self._yaml.reader.line + 1)
        return YamlFile(self._name, data, self._lines, tuple(self._problems))

    def scalar(self, text: str, tag: str | None = None) -> Any:
        """Give a plain scalar its type. Dates, and what only resembles a number, stay text."""
        tag = tag or str(self._yaml.resolver.resolve(ScalarNode, text, (True, False)))
        if tag not in _TYPED:
            return text
        try:
            return self._yaml.constructor.construct_non_recursive_object(ScalarNode(tag, text))
        except (ValueError, LookupError):
            return text

    def _value(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, events.AliasEvent):
            return self._alias(event, path)
        if event.tag not in _TAGS:
            self._refuse(f"the tag {event.tag!r} is not supported; put text that starts with ! in quotes", _line(event))
        values_before, deepest_before = self._values, self._deepest
        self._deepest = 0
        self._count(1, len(path), event)
        if isinstance(event, events.ScalarEvent):
            value = event.value if event.style and not event.tag else self.scalar(event.value, event.tag)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._sequence(path, _line(event))
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(value, self._values - values_before, self._deepest - len(path))
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _alias(self, event: Any, path: KeyPath) -> Any:
        if event.anchor not in self._anchors:
            hint = did_you_mean(event.anchor, self._anchors)
            self._refuse(f"the alias *{event.anchor} needs an anchor that ends above it{hint}", _line(event))
        anchor = self._anchors[event.anchor]
        self._count(anchor.values, len(path) + anchor.depth, event)
        return anchor.value

    def _sequence(self, path: KeyPath, start: int) -> list[Any]:
        entries: list[Any] = []
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            if _line(event) != start:
                self._lines[*path, len(entries)] = _line(event)
            entries.append(self._value(event, (*path, len(entries))))
        return entries

    def _mapping(self, path: KeyPath) -> dict[str | int, Any]:
        entries: dict[str | int, Any] = {}
        lines: dict[str | int, int] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            key, line = self._key(event, path), _line(event)
            value = self._value(next(self._events), (*path, key))
            if isinstance(value, str) and re.fullmatch(r"\(\s*-?[\d.]+", value):  # A tuple, cut at its first comma.
                self._refuse("a list is written in square brackets, such as [0.5, 0.5, 0.5]", line)
            if key == "<<" and not getattr(event, "style", None):
                self._merge(entries, value, line)
            elif key in lines:
                message = f"the key {key!r} is given twice, on line {lines[key]} and line {line}"
                self._problems.append(Problem(message, (*path, key), self._where(line)))
            else:
                entries[key] = value
                self._lines[*path, key] = lines[key] = line
        return entries

    def _key(self, event: Any, path: KeyPath) -> str | int:
        key = self._value(event, path)
        if isinstance(key, str) or type(key) is int:
            return key
        if not isinstance(event, events.ScalarEvent):
            self._refuse("a key must be a name or a number", _line(event))
        return str(event.value)

    def _merge(self, entries: dict[str | int, Any], merged: Any, line: int) -> None:
        mappings = merged if isinstance(merged, list) else [merged]
        for mapping in mappings:
            if not isinstance(mapping, dict):
                self._refuse("`<<` merges a mapping, or a list of mappings", line)
            entries.update({key: value for key, value in mapping.items() if key not in entries})

    def _count(self, values: int, depth: int, event: Any) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > limits.YAML_DEPTH:
            self._refuse(f"nested too deeply; the limit is {limits.YAML_DEPTH} levels", _line(event))
        if self._values > limits.YAML_VALUES:
            self._refuse(f"too many values; the limit is {limits.YAML_VALUES:,}, with aliases expanded", _line(event))

    def _where(self, line: int) -> str:
        return f"{self._name}:{line}" if self._name else ""

    def _refuse(self, message: str, line: int) -> NoReturn:
        raise PipelineError(*self._problems, Problem(message, where=self._where(line))) from None


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _explain(error: Any, content: bytes) -> tuple[str, int]:
    """Give a message and a line for a syntax error, with advice for the usual slips."""
    line = error.problem_mark.line + 1
    text = b"".join(content.splitlines()[line - 1 : line])
    if text.lstrip(b" ").startswith(b"\t") or "'\\t'" in error.problem:
        return "YAML does not allow a tab here; indent with spaces", line
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    hint = ""
    if text.lstrip().startswith(b"```"):
        hint = "; remove the Markdown fence around the pipeline"
    elif (at := content.find("\u00a0".encode())) >= 0:
        holder = content.count(b"\n", 0, at) + 1
        hint = f"; line {holder} has a no-break space, as text copied from a page may, so type a plain one"
    elif "escape" in error.problem:
        hint = "; write a Windows path in single quotes, or with forward slashes"
    elif "mapping values" in error.problem:
        hint = "; check the indentation, and put text that holds ': ' in quotes"
    return f"this is not valid YAML: {error.problem}{context}{hint}", line
