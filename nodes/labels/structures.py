"""Label files that hold a structure: JSON, YAML, a Python literal, or a label map in protobuf's text format."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tightrope.nodes.labels.lines import INDEX_HEADINGS, NAME_HEADINGS, SYNSET, heading, is_index
from tightrope.nodes.labels.names import LayoutError, NameEntry

# Where a config keeps its names, best first, as `heading` spells them.
_KEYS = (
    *("id2label", "idx2label", "idxtoclass", "names", "labels", "classes", "classnames", "labelnames", "labellist"),
    *("categories", "label2id", "classtoidx", "characterdict"),
)
_DEEPEST_KEY = 3
_FORMS = 'write ["cat", "dog"] or {"0": "cat", "1": "dog"}, alone or as id2label or names'
ASSIGNMENT = r"[A-Za-z_]\w*\s*=\s*(?=[\[({])"
_PROTO_TOKEN = re.compile(r"""#.*|[{}]|(\w+)\s*:\s*("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[-\w.]+)""")


def parse_json(text: str) -> Any:
    """Parse JSON. A key with two values is refused, where `json` would keep the last."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise LayoutError(f"is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise LayoutError(f"has the key {key[:80]!r} twice")
    return table


def parse_literal(text: str) -> Any:
    """Give a list or a dict as Python prints it, perhaps assigned to a name. Nothing in it is run."""
    source = re.sub(rf"\A(\s*#.*\n)*\s*({ASSIGNMENT})?", "", text)
    try:
        with warnings.catch_warnings(action="ignore"):  # About backslashes, which Python keeps.
            return ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise LayoutError("starts like a list or a dict, but is valid neither as JSON nor as Python") from None


def parse_yaml(text: str) -> Any:
    """Every scalar stays text, so that the classes `no`, `null` and `010` keep their names."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return YAML(typ="base", pure=True).load(text)
    except (YAMLError, RecursionError, TypeError, AssertionError) as error:
        raise LayoutError(f"is not valid YAML: {' '.join(str(error).split())[:300]}") from None


def parse_label_map(text: str) -> list[dict[str, str]]:
    """Give the fields of each `item { ... }` in a TensorFlow or Caffe label map. Those of keypoints are left out."""
    items: list[dict[str, str]] = []
    depth = 0
    for token in _PROTO_TOKEN.finditer(text):
        if token[0] == "{":
            depth += 1
            if depth == 1:
                items.append({})
        elif token[0] == "}":
            depth -= 1
        elif token[1] and depth == 1:
            items[-1][token[1]] = _proto_value(token[2])
    if depth or not all("id" in item or "label" in item for item in items):
        raise LayoutError("is a label map that is cut off, or that has an item with no `id`")
    return items


def _proto_value(written: str) -> str:
    if written[0] not in "\"'":
        return written
    try:  # Its escapes stand for bytes of UTF-8.
        return written[1:-1].encode().decode("unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        raise LayoutError(f"is a label map in which {written[:80]} is not UTF-8") from None


def entries_in_structure(parsed: Any) -> Iterator[NameEntry]:
    """Give the classes in a list, in a mapping between indexes and names, or in a config that holds one of those."""
    table = _under_known_key(parsed) or parsed
    if isinstance(table, list | tuple):
        return map(_list_entry, table)
    if not isinstance(table, dict):
        raise LayoutError(f"is not a list of names; {_FORMS}")
    if all(map(_is_whole_number, table)):
        return ((int(index), _name(name)) for index, name in table.items())
    if all(map(_is_whole_number, table.values())):
        if not {int(index) for index in table.values()} & {0, 1}:
            raise LayoutError(f"maps words to numbers that do not start at 0 or 1, so it has no names; {_FORMS}")
        return ((int(index), str(name)) for name, index in table.items())
    if all(re.fullmatch(SYNSET, str(key)) for key in table) and list(table) == sorted(table):
        return ((None, _name(name)) for name in table.values())
    raise LayoutError(f"is a mapping with the keys {', '.join(map(str, list(table)[:5]))[:80]}, not names; {_FORMS}")


def _under_known_key(config: Any) -> Any:
    """Give the list or mapping under the best known key, looking at the outer keys first."""
    level = [config]
    for _ in range(_DEEPEST_KEY):
        distinct = {id(value): value for value in level if isinstance(value, dict)}  # YAML's aliases repeat them.
        mappings = [mapping for mapping in distinct.values() if not all(map(_is_whole_number, mapping))]
        for mapping in mappings:
            values = {heading(str(key)): value for key, value in mapping.items() if isinstance(value, list | dict)}
            if found := next(filter(None, map(values.get, _KEYS)), None):
                return found
        level = [value for mapping in mappings for value in mapping.values()]
    return None


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and is_index(value.removeprefix("-")))


def _list_entry(element: Any) -> NameEntry:
    if isinstance(element, Mapping):
        if len(element) == 1 and all(map(_is_whole_number, element)):
            ((index, name),) = element.items()
            return int(index), _name(name)
        fields = {heading(str(key)): value for key, value in element.items()}
        indexes = (int(fields[key]) for key in INDEX_HEADINGS if _is_whole_number(fields.get(key)))
        return next(indexes, None), _name(element)
    if isinstance(element, list | tuple) and len(element) == 2 and _is_whole_number(element[0]):
        return int(element[0]), _name(element[1])
    return None, _name(element)


def _name(value: Any) -> str:
    if isinstance(value, Mapping):
        fields = {heading(str(key)): field for key, field in value.items()}
        value = next((fields[key] for key in NAME_HEADINGS if fields.get(key) not in (None, "")), None)
    elif isinstance(value, Sequence) and not isinstance(value, str) and len(value) in (1, 2):
        # imagenet_class_index.json gives [synset, name].
        value = value[-1] if isinstance(value[0], str) and isinstance(value[-1], str) else None
    if type(value) not in (str, int, float):
        raise LayoutError(f"has an entry that is not a name, nor a record with a `name`; {_FORMS}")
    return str(value)
