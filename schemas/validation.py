"""Pydantic's errors as plain sentences, each at the key that the author wrote."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from tightrope.schemas.errors import KeyPath, Problem, did_you_mean, nearest

# By the first word of pydantic's `*_type` and `*_parsing` errors.
_KINDS = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list": "a list",
    "tuple": "a list",
    "set": "a list",
    "frozen": "a list",
    "dict": "a mapping",
    "model": "a mapping",
    "path": "a path",
    "bytes": "bytes",
}
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}


_Location = tuple[str | int, ...]  # Pydantic's, where keys are mixed with labels for the members of unions.
_Labels = Mapping[_Location, Sequence[str | int]]  # What follows each start of a location, in the order of the errors.


@dataclass(frozen=True, slots=True)
class _Mistake:
    """One of pydantic's errors, on its way to being a sentence."""

    path: KeyPath
    branches: tuple[tuple[KeyPath, str], ...]  # Each union on the way: where it is, and the member that was tried.
    given: Any
    message: str = ""
    expected: tuple[str, ...] = ()  # In place of a message, where the value is of the wrong kind altogether.
    hint: str = ""
    missing_key: KeyPath | None = None  # A required key that is not there.
    meant_key: KeyPath | None = None  # The key that an unknown one is probably a misspelling of.

    def __str__(self) -> str:
        if not self.expected:
            return self.message
        *others, last = self.expected
        choices = f"{', '.join(others)} or {last}" if others else last
        return f"must be {choices}, not {show(self.given)}{self.hint}"


def problems_from(error: ValidationError, model: type[BaseModel], path: KeyPath = ()) -> list[Problem]:
    """Give one problem for each mistake made in validating `model`, whose own place in the pipeline is `path`."""
    errors = error.errors(include_url=False)
    following: dict[_Location, dict[str | int, None]] = {}
    for details in errors:
        for depth, step in enumerate(details["loc"]):
            following.setdefault(details["loc"][:depth], {})[step] = None
    labels = {start: list(steps) for start, steps in following.items()}
    mistakes = [_describe(details, labels, model, path) for details in errors]
    return [Problem(str(mistake), mistake.path) for mistake in _collapse(mistakes, level=0)]


def keys_of(model: type[BaseModel]) -> list[str]:
    """Give a model's keys, as a file spells them."""
    return [field.alias or name for name, field in model.model_fields.items()]


def show(value: Any) -> str:
    """Give a short form of a value, in YAML's words."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 2, 80
    return shortener.repr(value)


def _describe(details: Mapping[str, Any], labels: _Labels, model: type[BaseModel], start: KeyPath) -> _Mistake:
    path, branches, owner, annotation = _follow(details["loc"], labels, model, start)
    kind, given, context = details["type"], details["input"], details.get("ctx", {})
    mistake = _Mistake(path, branches, given)
    if kind == "invalid_key" or (details["loc"][-1:] == ("[key]",) and kind == "string_type"):
        return replace(mistake, message=f"the key {show(given)} must be a name")
    if kind == "extra_forbidden":
        key = str(path[-1])
        if given is None and ":" in key:
            return replace(mistake, message=f"unknown key {key!r}; put a space after the colon")
        meant = nearest(key, keys_of(owner))
        message = f"unknown key {key!r}{did_you_mean(key, keys_of(owner))}"
        return replace(mistake, message=message, meant_key=(*path[:-1], meant) if meant else None)
    if kind == "missing":
        if isinstance(path[-1], int):
            return replace(mistake, path=path[:-1], message=f"{show(given)} has too few entries")
        return replace(mistake, path=path[:-1], message=f"the key {path[-1]!r} is required", missing_key=path)
    if kind == "literal_error":
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        meant = nearest(str(given).lower(), map(str, choices))
        expected = tuple(map(show, choices)) or (context["expected"],)
        if isinstance(given, str) and given in map(str, choices):
            return replace(mistake, expected=expected, hint="; write it without quotes")
        return replace(mistake, expected=expected, hint=f"; did you mean {meant!r}?" if meant else "")
    if re.search(r"_(type|parsing|from_float)$", kind) and (word := kind.partition("_")[0]) in _KINDS:
        return replace(mistake, expected=(_KINDS[word],))
    return replace(mistake, message=_broken_rule(kind, given, context, details["msg"]))


def _broken_rule(kind: str, given: Any, context: Mapping[str, Any], original: str) -> str:
    if kind in ("value_error", "assertion_error"):
        return str(context["error"])
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return "must not be empty"
    if kind == "too_short":
        return f"needs at least {context['min_length']} entries, not {show(given)}"
    if kind == "too_long":
        return f"takes at most {context['max_length']} entries, not {show(given)}"
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"must be {words} {context[bound]}, not {show(given)}"
    return f"{re.sub(r'^(Input|String|Value) should', 'must', original)}, not {show(given)}"


def _follow(
    location: _Location, labels: _Labels, model: type[BaseModel], path: KeyPath
) -> tuple[KeyPath, tuple[tuple[KeyPath, str], ...], type[BaseModel], Any]:
    """Follow a location through the annotations, which alone tell its keys from its labels.

    Returns the key path, the unions on the way, and the model and the annotation that it ends in. The labels' text is
    never read: when a union fails, each of its members has failed, and pydantic lists them in the union's own order.
    """
    annotation: Any = model
    branches: list[tuple[KeyPath, str]] = []
    for depth, step in enumerate(location):
        if step == "[key]":
            break
        members = _members(annotation)
        if len(members) > 1:
            branches.append((path, str(step)))
            tried = labels[location[:depth]]
            annotation = members[tried.index(step)] if len(tried) == len(members) else Any
            continue
        path = (*path, step)
        annotation, arguments = members[0], get_args(members[0])
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            model = annotation
            fields = model.model_fields.items()
            annotation = next((field.annotation for name, field in fields if step in (name, field.alias)), Any)
        elif get_origin(annotation) is tuple and ... not in arguments and step in range(len(arguments)):
            annotation = arguments[int(step)]
        else:
            annotation = next((argument for argument in reversed(arguments) if argument is not ...), Any)
    return path, tuple(branches), model, _members(annotation)[0]


def _members(annotation: Any) -> list[Any]:
    """Give what a value may be, apart from null. An annotated union inside another stays one member, as in pydantic."""
    while get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) not in (Union, UnionType):
        return [annotation]
    members = [member for member in get_args(annotation) if member is not NoneType]
    return members if len(members) > 1 else _members(members[0])


def _collapse(mistakes: Iterable[_Mistake], level: int) -> list[_Mistake]:
    """Every member of a union complains. Keep the complaints of the one that the author most likely meant."""
    distinct: dict[tuple[KeyPath, str], _Mistake] = {}
    unions: dict[KeyPath, dict[str, list[_Mistake]]] = {}
    for mistake in mistakes:
        if len(mistake.branches) > level:
            place, member = mistake.branches[level]
            unions.setdefault(place, {}).setdefault(member, []).append(mistake)
        else:
            distinct.setdefault((mistake.path, str(mistake)), mistake)
    # A misspelt key is one mistake, though it also leaves the right key missing.
    meant_keys = {mistake.meant_key for mistake in distinct.values() if mistake.meant_key}
    collapsed = [mistake for mistake in distinct.values() if mistake.missing_key not in meant_keys]
    for place, members in unions.items():
        attempts = [_collapse(complaints, level + 1) for complaints in members.values()]
        of_right_kind = [attempt for attempt in attempts if attempt[0].path != place or not attempt[0].expected]
        if of_right_kind:
            fewest = min(of_right_kind, key=len)
            collapsed += fewest
        else:
            firsts = [attempt[0] for attempt in attempts]
            expected = dict.fromkeys(kind for first in firsts for kind in first.expected)
            hint = next((first.hint for first in firsts if first.hint), "")
            collapsed.append(replace(firsts[0], expected=tuple(expected), hint=hint))
    return collapsed
