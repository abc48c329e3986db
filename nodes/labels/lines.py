"""Label files that have a class on each line: plain, numbered, with synsets, or as a table.

A file's first lines decide its layout, and all its lines must then keep to it. Names that only look numbered, such as
"1 star, 2 stars, 3 stars" or "class 0, class 1", are told apart by what would be left of them, which repeats.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from tightrope.nodes.labels.names import LayoutError, NameEntry

_SAMPLE_LINES = 200
_DELIMITERS = "\t;,|"

SYNSET = r"n\d{8}"  # WordNet's ids, which ImageNet uses.
_CLASS_ID = rf"(?:{SYNSET}|/[mgt]/\w+)"  # Or Freebase's, which Open Images and AudioSet use.
_INDEX = r"(?P<index>[0-9]{1,18})"
_NAME = r"(?P<name>\S.*?)"
_WITH_ID = re.compile(rf"{_CLASS_ID}[\s,;:]+{_NAME}")
# Each with whether the punctuation alone shows that the number is an index.
_NUMBERED = (
    (re.compile(rf"{_INDEX}(?:\s*[:=,;|)]|\.(?!\d)|\s+-\s)\s*{_NAME}"), True),
    (re.compile(rf"{_INDEX}\s+{_NAME}"), False),
    (re.compile(rf"{_NAME}\s*[:=,;|]\s*{_INDEX},?"), True),
    (re.compile(rf"{_NAME}\s+{_INDEX}"), False),
)
_COLOUR = re.compile(r"(?:^|[\s:,(\[])\d{1,3}(?:(?:\s*,\s*|\s+)\d{1,3}){2}(?:$|[\s:,)\]])")
_QUOTED = re.compile(r"""(["'])(.*)\1,?""")
_COMMENT = re.compile(r"#+\s+\S")

# The headings of columns and the keys of records, best first, as `heading` spells them.
NAME_HEADINGS = (
    *("displayname", "name", "classname", "labelname", "categoryname", "commonname", "signname", "label", "class"),
    *("category", "names", "labels", "classes", "description"),
)
INDEX_HEADINGS = (
    *("index", "idx", "classindex", "classidx", "labelindex", "classid", "labelid", "categoryid", "id", "label"),
    *("class", "number", "no", ""),
)


def heading(text: str) -> str:
    """Give one spelling for "Class Name", "class_name" and "className"."""
    return re.sub(r"[\W_]", "", text).lower()


def is_index(text: str) -> bool:
    """Tell whether the text is a whole number with no sign."""
    return re.fullmatch(_INDEX, text) is not None


def entries_in_lines(raw_lines: Iterable[str], *, is_table: bool) -> Iterator[NameEntry]:
    """Give the classes on these lines. `is_table` says that the file is named as CSV or TSV."""
    lines: Iterator[str] = (line for line in raw_lines if not _COMMENT.match(line))
    first_lines = list(islice(lines, _SAMPLE_LINES))
    sample = [line.strip() for line in first_lines if line.strip()]
    lines = chain(first_lines, lines)
    if not sample:
        return ((None, line.strip()) for line in lines)
    has_tabs = _most("\t" in line for line in sample)
    if is_table or has_tabs or _has_header(sample[0]):
        return _entries_in_table(lines, sample)
    if _most(_COLOUR.search(line) for line in sample):
        raise LayoutError("is a table of colours; give only its names, one a line")
    if _most(_WITH_ID.fullmatch(line) for line in sample):
        if _most(re.match(rf"{_CLASS_ID}\s+\d+\s+\S", line) for line in sample):
            raise LayoutError(
                "has a synset, a number and a name on each line, in no model's order; give one name a line"
            )
        return _entries_like(_WITH_ID, lines, "an id and a name")
    for pattern, is_punctuated in _NUMBERED:
        if _is_numbered(pattern, sample, is_punctuated=is_punctuated):
            return _entries_like(pattern, lines, "a number and a name")
    if all(_QUOTED.fullmatch(line) for line in sample):
        return ((None, _unquoted(line.strip())) for line in lines)
    return ((None, line.strip()) for line in lines)


def _most(facts: Iterable[object]) -> bool:
    """Say whether more than half are true. Then the others are faults, and not a sign of some other layout."""
    truths = list(map(bool, facts))
    return 2 * sum(truths) > len(truths)


def _unquoted(name: str) -> str:
    quoted = _QUOTED.fullmatch(name)
    return quoted[2] if quoted else name


def _is_numbered(pattern: re.Pattern[str], sample: Sequence[str], *, is_punctuated: bool) -> bool:
    matches = list(filter(None, map(pattern.fullmatch, sample)))
    if 2 * len(matches) <= len(sample):
        return False
    indexes = [int(match["index"]) for match in matches]
    names = [match["name"] for match in matches]
    stems = [name.removesuffix("s") for name in names]
    counts_up = min(indexes) <= 1 and indexes == list(range(indexes[0], indexes[0] + len(indexes)))
    if all(map(is_index, names)):
        return counts_up and len(names) > 1  # As for digits, "0 0", and not for ratios, "4:3".
    if is_punctuated:
        return True
    if counts_up and pattern.groupindex["index"] == 1:
        return len(names) == 1 or len(set(stems)) > 1
    starts_low = min(indexes) <= 1 or len(sample) == _SAMPLE_LINES
    return starts_low and _mostly_distinct(indexes) and _mostly_distinct(stems)


def _mostly_distinct(values: Sequence[object]) -> bool:
    return len(values) > 1 and 3 * len(set(values)) > 2 * len(values)


def _entries_like(pattern: re.Pattern[str], lines: Iterable[str], layout: str) -> Iterator[NameEntry]:
    for line in filter(None, map(str.strip, lines)):
        match = pattern.fullmatch(line)
        if match is None:
            raise LayoutError(f"has {layout} on most lines, but not on {line[:80]!r}; mend or remove that line")
        index = match.groupdict().get("index")
        name = re.sub(rf"^{_CLASS_ID}[\s,;:]+", "", match["name"])
        yield (None if index is None else int(index)), _unquoted(name)


def _has_header(line: str) -> bool:
    for delimiter in _DELIMITERS:
        headings = set(map(heading, line.split(delimiter))) - {""}
        if len(headings) > 1 and headings & set(NAME_HEADINGS) and headings & set(INDEX_HEADINGS):
            return True
    return False


def _entries_in_table(lines: Iterable[str], sample: Sequence[str]) -> Iterator[NameEntry]:
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in sample]
    delimiter = next((mark for mark in _DELIMITERS if _most(mark in line for line in unquoted)), None)
    # With no delimiter on most lines there is one column, and a comma belongs to its name.
    reader = csv.reader((f"{line}\n" for line in lines if not line.startswith("sep=")), delimiter=delimiter or "\0")
    try:
        rows = filter(any, ([cell.strip().replace("\n", " ") for cell in row] for row in reader))
        first_rows = list(islice(rows, _SAMPLE_LINES))
        if len(first_rows) <= 1 and not any(is_index(row[0]) and len(row) == 2 for row in first_rows):
            yield from ((None, cell) for row in first_rows for cell in row if cell)
            return
        has_header = _is_header(first_rows)
        body = first_rows[1:] if has_header else first_rows
        index_column, name_column = _columns(first_rows[0] if has_header else [], body)
        width = max(_width(first_rows[0]), name_column + 1)
        for row in chain(body, rows):
            if len(row) <= max(index_column or 0, name_column) or _width(row) > width:
                raise LayoutError(
                    f"is a table whose rows differ in length, as at {(delimiter or '').join(row)[:80]!r}; "
                    "remove any title, and put quotes around names that hold the delimiter"
                )
            if index_column is not None and not is_index(row[index_column]):
                raise LayoutError(f"is a table with {row[index_column][:80]!r} in its column of indexes")
            yield (None if index_column is None else int(row[index_column])), row[name_column]
    except csv.Error as error:
        raise LayoutError(f"is not a valid table: {error}") from None


def _width(row: Sequence[str]) -> int:
    """Give the number of cells, without the empty ones that a spreadsheet leaves at the end."""
    return max(column + 1 for column, cell in enumerate(row) if cell)


def _is_header(rows: Sequence[Sequence[str]]) -> bool:
    if any(is_index(cell) or re.fullmatch(_CLASS_ID, cell) for cell in rows[0]):
        return False
    return any(heading(cell) in NAME_HEADINGS for cell in rows[0])


def _columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[int | None, int]:
    """Give the column of indexes, if there is one, and the column of names."""
    numbers, words, ids = [], [], []
    for column in range(max(map(len, rows))):
        cells = [row[column] for row in rows if column < len(row) and row[column]]
        if _most(map(is_index, cells)):
            numbers.append(column)
        elif _most(re.fullmatch(_CLASS_ID, cell) for cell in cells):
            ids.append(column)
        elif cells:
            words.append(column)
    if header:
        column_of = {heading(cell): column for column, cell in enumerate(header)}
        names = [column_of[key] for key in NAME_HEADINGS if key in column_of]
        words = [column for column in names if column in words][:1] or words or names[:1]
        indexes = [column_of[key] for key in INDEX_HEADINGS if column_of.get(key) in numbers]
        numbers = [column for column in indexes if column not in words][:1]
    words = words or ids
    if not words and len(numbers) == 1:
        return None, numbers[0]
    if len(words) != 1 or len(numbers) > 1:
        raise LayoutError(
            "is a table in which the names cannot be told from the other columns; start it with a row of headings "
            "that has `name`, and `index` if the rows are not in order. If each whole line is a name, save it as .txt"
        )
    return (numbers[0] if numbers else None), words[0]
