"""The names of a model's classes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from tightrope.nodes.base import Context, Mismatch, Op
from tightrope.schemas.units import MiB, format_size

_MOST_BYTES = 16 * MiB
_MOST_CLASSES = 1_000_000


def _file_or_names(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return tuple(str(each) if type(each) in (int, float) else each for each in given)
    return str(given) if isinstance(given, Path) else given


FileOrNames = Annotated[str | tuple[str, ...] | None, BeforeValidator(_file_or_names)]


class Labelled(Op):
    """An op whose results name classes."""

    labels: FileOrNames = None
    """The classes' names: a list, a text file with one a line, or a JSON file. By default the model's own, where it
    has one for each class; else the index as text."""

    _names: tuple[str, ...] = ()

    def bind(self, context: Context) -> Self:
        bound = self.model_copy()
        if isinstance(self.labels, str):
            bound._names = read_labels(context.find(self.labels))
        elif self.labels is None and context.upstream:
            bound._names = context.upstream.labels
        return bound

    @property
    def known_names(self) -> tuple[str, ...]:
        return self.labels if isinstance(self.labels, tuple) else self._names

    def names_of(self, classes: int) -> Sequence[str]:
        """One name for each class, or none at all."""
        names = self.known_names
        if len(names) == classes:
            return names
        if self.labels is None:
            return ()  # The model's own names describe some other tensor than this one.
        # A blank line is either a class without a name or only spacing; the count tells which.
        written = [name for name in names if name]
        if len(written) == classes:
            return written
        source = self.labels if isinstance(self.labels, str) else "`labels`"
        raise Mismatch(
            f"the model scores {classes} classes",
            instead=f"but {source} has {len(written)} names",
            advice="give one for each class",
        )


def label_of(index: int, names: Sequence[str]) -> str:
    return (names[index] if names else "") or str(index)


def read_text(path: Path) -> str:
    """A small text file, with every kind of line ending as a newline. Raises ValueError."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"{path} is over {format_size(_MOST_BYTES)}, too large to be a list of names")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes, as UTF-16 does); save it as UTF-8")
    return text


def read_labels(path: Path) -> tuple[str, ...]:
    text = read_text(path).rstrip()
    if not text:
        names = []
    elif path.suffix.lower() == ".json":
        names = _names_in_json(text, path)
    else:
        names = [line.strip() for line in text.split("\n")]
    if not names:
        raise ValueError(f"{path} has no names in it")
    return tuple(names)


def _names_in_json(text: str, path: Path) -> list[str]:
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if isinstance(table, dict):
        table = table.get("id2label", table)
    if isinstance(table, dict) and all(key.isdecimal() and int(key) < _MOST_CLASSES for key in table):
        # imagenet_class_index.json gives [synset, name].
        by_index = {int(key): name[-1] if name and isinstance(name, list) else name for key, name in table.items()}
        table = [by_index.get(index, str(index)) for index in range(max(by_index, default=-1) + 1)]
    if not isinstance(table, list) or not all(type(name) in (str, int, float) for name in table):
        raise ValueError(
            f'{path} is not a list of names; write ["cat", "dog"] or {{"0": "cat", "1": "dog"}}, alone or as id2label'
        )
    return [str(name) for name in table]
