"""Reads a file of names, whatever its layout, within the memory budget."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tightrope.nodes.base import RequireRoom, any_room
from tightrope.nodes.labels import structures
from tightrope.nodes.labels.lines import entries_in_lines
from tightrope.nodes.labels.names import BYTES_PER_NAME, LayoutError, NameEntry, Names
from tightrope.schemas.units import KiB, MiB, format_size

_MOST_BYTES = 16 * MiB
_LONGEST_LINE = 16 * KiB
_PIECE_BYTES = 64 * KiB
_START_BYTES = 8 * KiB
_UNREAD_SUFFIXES = {
    **dict.fromkeys((".xml", ".html", ".htm"), "markup"),
    **dict.fromkeys((".ini", ".cfg", ".data", ".toml"), "a file of settings"),
    **dict.fromkeys((".xls", ".xlsx", ".ods", ".doc", ".docx", ".rtf", ".pdf"), "an office document"),
    **dict.fromkeys((".pkl", ".pickle", ".npy", ".npz", ".pt", ".mat"), "a binary file"),
}


class _Syntax(NamedTuple):
    parse: Callable[[str], Any]
    value_bytes: int  # Measured: the most that it holds for each key or value, besides the text.


_JSON = _Syntax(structures.parse_json, 160)
_LITERAL = _Syntax(structures.parse_literal, 1200)
_YAML = _Syntax(structures.parse_yaml, 1200)
_LABEL_MAP = _Syntax(structures.parse_label_map, 200)


class _Survey(NamedTuple):
    """What one pass over a file's bytes tells, before anything of its size is allocated."""

    start: str
    size: int
    lines: int
    values: int  # At most, if it holds a structure.
    is_ascii: bool


def read_labels(path: Path, require_room: RequireRoom = any_room) -> Names:
    """Give the names in a label file. Raises ValueError, naming the file and what it holds instead."""
    with _blaming(path):
        return _packed(((index, _as_typed(name)) for index, name in _entries(path, require_room)), path)


def _as_typed(name: str) -> str:
    """Spell a name as one would type it in `classes`: with no no-break spaces, and with accents on their letters."""
    return unicodedata.normalize("NFC", name.replace("\xa0", " "))


def _packed(entries: Iterable[NameEntry], path: Path) -> Names:
    names = Names.from_entries(entries, path.name)
    if not any(names):
        raise LayoutError("has no names in it")
    return names


def _entries(path: Path, require_room: RequireRoom) -> Iterator[NameEntry]:
    survey = _survey(path)
    if parsers := _parsers_for(path.suffix.lower(), survey.start):
        return structures.entries_in_structure(_parse(path, survey, parsers, require_room))
    require_room(_packed_bytes(survey), str(path))
    is_table = path.suffix.lower() in (".csv", ".tsv")
    return _without_trailing_blanks(entries_in_lines(_lines(path), is_table=is_table))


def read_characters(path: Path, require_room: RequireRoom = any_room) -> Names:
    """Give a recogniser's dictionary: a list in JSON or YAML, or else one character a line, whatever it looks like."""
    with _blaming(path):
        if path.suffix.lower() in (".json", ".yaml", ".yml"):
            return _packed(_entries(path, require_room), path)
        require_room(_packed_bytes(_survey(path)), str(path))
        return characters_on(_lines(path))


def characters_on(lines: Iterable[str]) -> Names:
    """Unlike a label, a character may be a space, or one that `str.splitlines` and `str.strip` would take for one."""
    return Names.of(line.strip(" \t") or line for line in lines if line)


def names_in_metadata(metadata: Mapping[str, str], require_room: RequireRoom = any_room) -> Names:
    """Give the names that an exporter such as Ultralytics left in a model, or none."""
    text = metadata.get("names", "")
    for parser in (_JSON, _LITERAL):
        require_room(parser.value_bytes * (text.count(",") + text.count(":")), "the model's `names`")
        with suppress(ValueError):
            return Names.from_entries(structures.entries_in_structure(parser.parse(text)))
    return Names.of(())


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise ValueError(f"{path} {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _survey(path: Path) -> _Survey:
    if unread := _UNREAD_SUFFIXES.get(path.suffix.lower()):
        with path.open("rb") as file:
            # Darknet's users give a plain list of names all sorts of suffixes.
            if re.search(rb"[\0<={%]", file.read(KiB)):
                raise LayoutError(f"is {unread}; give the names as text with one a line, CSV, JSON or YAML")
    start = b""
    size = lines = values = 0
    is_ascii = True
    with path.open("rb") as file:
        for piece in iter(partial(file.read, _PIECE_BYTES), b""):
            start = start or piece[:_START_BYTES]
            size += len(piece)
            if size > _MOST_BYTES:
                raise LayoutError(f"is over {format_size(_MOST_BYTES)}, too large to be a list of names")
            if b"\0" in piece:
                raise LayoutError("is not UTF-8 text (it holds zero bytes, as UTF-16 does); save it as UTF-8")
            lines += max(piece.count(b"\n"), piece.count(b"\r"))
            values += sum(map(piece.count, (b",", b":", b"[", b"{", b"- ")))
            is_ascii &= piece.isascii()
    return _Survey(start.decode("utf-8-sig", errors="replace").replace("\r", "\n"), size, lines + 1, values, is_ascii)


def _packed_bytes(survey: _Survey) -> int:
    return survey.size + BYTES_PER_NAME * survey.lines


def _parsers_for(suffix: str, start: str) -> tuple[_Syntax, ...]:
    """Give the parsers to try, or none for a file with a class on each line. Authors put any of these in a .txt."""
    if suffix == ".json":
        return (_JSON,)
    if suffix in (".yaml", ".yml"):
        return (_YAML,)
    lines = [line.strip() for line in start.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    opening = "\n".join(lines[:20])
    if re.match(r"item\s*:?\s*\{", opening):
        return (_LABEL_MAP,)
    if re.match(r"<(\?xml|!DOCTYPE|html)", opening, re.IGNORECASE):
        raise LayoutError("is markup; give the names as text with one a line, CSV, JSON or YAML")
    # A name may be in brackets too, as "[PAD]" is.
    if re.match(rf"""{structures.ASSIGNMENT}|[\[({{][\[({{\s]*(["']|\d+\s*[:,])""", opening):
        return (_JSON, _LITERAL)
    is_flow = len(lines) == 1 and re.fullmatch(r"\[.*,.*\]", opening)
    is_list = lines and all(line == "---" or line.startswith("- ") for line in lines[:20])
    if is_flow or is_list or any(re.match(r"(names|labels|classes):\s*($|[\[{#])", line) for line in lines):
        return (_YAML,)
    return ()


def _parse(path: Path, survey: _Survey, parsers: tuple[_Syntax, ...], require_room: RequireRoom) -> Any:
    # The bytes, the text, the strings in it and the packed names. One wide character makes the whole text wide.
    text_bytes = survey.size * (4 if survey.is_ascii else 12)
    parser, *others = parsers
    require_room(text_bytes + parser.value_bytes * survey.values, str(path))
    try:
        return parser.parse(path.read_text(encoding="utf-8-sig"))
    except LayoutError:
        if not others:
            raise
    return _parse(path, survey, tuple(others), require_room)


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        while line := file.readline(_LONGEST_LINE + 1):
            line = line.removesuffix("\n")
            if len(line) > _LONGEST_LINE:
                raise LayoutError(f"has a line of over {_LONGEST_LINE:,} characters; give one name a line")
            yield line


def _without_trailing_blanks(entries: Iterable[NameEntry]) -> Iterator[NameEntry]:
    blanks = 0
    for entry in entries:
        if entry == (None, ""):
            blanks += 1
            continue
        for _ in range(blanks):
            yield None, ""
        blanks = 0
        yield entry
