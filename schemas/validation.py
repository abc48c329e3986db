"""Pydantic's errors as plain sentences, each at the key that the author wrote."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from tightrope.schemas.errors import KeyPath, Problem, did_you_mean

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


@dataclass(frozen=True, slots=True)
class _Fault:
    path: KeyPath
    branches: tuple[tuple[KeyPath, str], ...]  # Each union on the way: where it is, and the member that was tried.
    given: Any
    message: str = ""
    expected: tuple[str, ...] = ()  # In place of a message, where the value is of the wrong kind altogether.
    hint: str = ""

    def __str__(self) -> str:
        if not self.expected:
            return self.message
        *others, last = self.expected
        return f"must be {', '.join(others)}{' or ' if others else ''}{last}, not {show(self.given)}{self.hint}"


def problems_from(error: ValidationError, model: type[BaseModel], path: KeyPath = ()) -> list[Problem]:
    """One problem for each mistake made in validating `model`, whose own place in the pipeline is `path`."""
    faults = [_describe(details, model, path) for details in error.errors(include_url=False)]
    return [Problem(str(fault), fault.path) for fault in _collapse(faults, level=0)]


def keys_of(model: type[BaseModel]) -> list[str]:
    """A model's keys, as a file spells them."""
    return [field.alias or name for name, field in model.model_fields.items()]


def show(value: Any) -> str:
    """A short form of a value, in YAML's words."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 2, 80
    return shortener.repr(value)


def _describe(details: Mapping[str, Any], model: type[BaseModel], start: KeyPath) -> _Fault:
    path, branches, owner, annotation = _follow(details["loc"], model, start)
    kind, given, context = details["type"], details["input"], details.get("ctx", {})
    fault = _Fault(path, branches, given)
    if kind == "invalid_key" or (details["loc"][-1:] == ("[key]",) and kind == "string_type"):
        return replace(fault, message=f"the key {show(given)} must be a name")
    if kind == "extra_forbidden":
        is_run_on = given is None and ":" in str(path[-1])
        hint = "; put a space after the colon" if is_run_on else did_you_mean(str(path[-1]), keys_of(owner))
        return replace(fault, message=f"unknown key {path[-1]!r}{hint}")
    if kind == "missing":
        if isinstance(path[-1], int):
            return replace(fault, path=path[:-1], message=f"{show(given)} has too few entries")
        return replace(fault, path=path[:-1], message=f"the key {path[-1]!r} is required")
    if kind == "literal_error":
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        hint = did_you_mean(str(given).lower(), map(str, choices))
        expected = tuple(map(show, choices)) or (context["expected"],)
        if isinstance(given, str) and given in map(str, choices):
            return replace(fault, expected=expected, hint="; write it without quotes")
        return replace(fault, expected=expected, hint=hint if hint.endswith("?") else "")
    if re.search(r"_(type|parsing|from_float)$", kind) and (word := kind.partition("_")[0]) in _KINDS:
        return replace(fault, expected=(_KINDS[word],))
    return replace(fault, message=_broken_rule(kind, given, context, details["msg"]))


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
    location: Sequence[str | int], model: type[BaseModel], path: KeyPath
) -> tuple[KeyPath, tuple[tuple[KeyPath, str], ...], type[BaseModel], Any]:
    """Pydantic mixes the names of union members in with the keys; only the annotations tell them apart."""
    annotation: Any = model
    branches: list[tuple[KeyPath, str]] = []
    for step in location:
        if step == "[key]":
            break
        members = _members(annotation)
        if len(members) > 1:
            branches.append((path, str(step)))
            annotation = _member_named(str(step), members)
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
            annotation = next((each for each in reversed(arguments) if each is not ...), Any)
    return path, tuple(branches), model, _members(annotation)[0]


def _members(annotation: Any) -> list[Any]:
    """What a value may be, apart from null. An annotated union inside another stays one member, as in pydantic."""
    while get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) not in (Union, UnionType):
        return [annotation]
    members = [each for each in get_args(annotation) if each is not NoneType]
    return members if len(members) > 1 else _members(members[0])


def _member_named(label: str, members: Iterable[Any]) -> Any:
    name = re.sub(r"function-\w+\[[^,]*, |constrained-|nullable\[", "", label).partition("[")[0].rstrip("]").lower()
    for member in members:
        inner = _members(member)
        own = "union" if len(inner) > 1 else getattr(get_origin(inner[0]) or inner[0], "__name__", "")
        if own.lower() == name:
            return member
    return Any


def _collapse(faults: Iterable[_Fault], level: int) -> list[_Fault]:
    """Every member of a union complains. Keep the one that the author most likely meant."""
    kept: dict[tuple[KeyPath, str], _Fault] = {}
    unions: dict[KeyPath, dict[str, list[_Fault]]] = {}
    for fault in faults:
        if len(fault.branches) > level:
            place, member = fault.branches[level]
            unions.setdefault(place, {}).setdefault(member, []).append(fault)
        else:
            kept.setdefault((fault.path, str(fault)), fault)
    for path, message in list(kept):
        # A misspelt key is one mistake, though it also leaves the right key missing.
        if meant := re.fullmatch(r"unknown key .*; did you mean (.*)\?", message):
            kept.pop((path[:-1], f"the key {meant[1]} is required"), None)
    collapsed = list(kept.values())
    for place, members in unions.items():
        tries = [_collapse(each, level + 1) for each in members.values()]
        if near := [each for each in tries if each[0].path != place or not each[0].expected]:
            nearest = min(near, key=len)
            collapsed += nearest
        else:
            expected = dict.fromkeys(kind for each in tries for kind in each[0].expected)
            hint = next((each[0].hint for each in tries if each[0].hint), "")
            collapsed.append(replace(tries[0][0], expected=tuple(expected), hint=hint))
    return collapsed
