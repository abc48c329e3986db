"""From the arguments of `run` to the items that the pipeline takes."""

# Names stay strings: pathlib would tidy what was typed, and raises for text that is too long to be a path.
# ruff: noqa: PTH110, PTH112, PTH113

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import click

from tightrope.batch.listing import Listing, lines_of, path_on
from tightrope.nodes.input_kind import InputKind
from tightrope.nodes.listing import Entry, files_in
from tightrope.nodes.registry import input_kind
from tightrope.schemas.errors import InputError, TightropeError, did_you_mean
from tightrope.schemas.spec import InputSpec

_EMPTY = "the list of inputs is empty"


@dataclass(frozen=True, slots=True)
class Label:
    """What names an item in the results."""

    input: str | Mapping[str, str]
    frame: int | None = None
    time: float | None = None

    def __str__(self) -> str:
        if not isinstance(self.input, str):
            return " ".join(f"{name}={value}" for name, value in self.input.items())
        return self.input if self.frame is None else f"{self.input} #{self.frame}"


class Item(NamedTuple):
    label: Label
    value: Any  # An error stands for an item that could not be read.
    video: int | None = None  # The same for all frames of one video.


@dataclass(frozen=True, slots=True)
class Reader:
    """Turns an entry into its items. It pickles, so that another machine can do that."""

    kinds: Mapping[str, InputKind]
    free: str | None  # The input that entries feed.
    named: Mapping[str, str]
    fixed: Mapping[str, Any]  # The named inputs, as read.
    every: int
    decoder_room: int | None  # For videos that were not known in time to make room for them.

    def items(self, entry: Entry, number: int) -> Iterator[Item]:
        name = entry.name
        try:
            if entry.error:
                raise InputError(entry.error)
            if self.free is None:
                yield Item(Label(self.named), self.fixed)
            elif self.is_video(entry):
                yield from self._frames(self.free, name, number)
            else:
                yield Item(Label(name), {**self.fixed, self.free: self.kinds[self.free].from_argument(name)})
        except TightropeError as failure:
            yield Item(Label(name), failure)

    def is_video(self, entry: Entry) -> bool:
        return self.free is not None and self.kinds[self.free].is_recording(entry.name)

    def _frames(self, input_name: str, path: str, number: int) -> Iterator[Item]:
        kind = self.kinds[input_name]
        if self.decoder_room is not None and kind.decoder_bytes(path) > self.decoder_room:
            raise InputError(
                f"{path} came through a pipe, after the budget was shared out with no room to decode it; "
                "name a video as INPUT, or in a list that is a file"
            )
        for frame in kind.excerpts(path, self.every):
            yield Item(Label(path, frame.number, frame.time), {**self.fixed, input_name: frame.value}, number)


class Inputs:
    """A job's items. Whatever can be listed beforehand is, so that a bad call is refused before a model loads."""

    def __init__(
        self,
        specs: Mapping[str, InputSpec],
        arguments: Sequence[str],
        named: Mapping[str, str],
        list_file: str | None,
        every: int,
        *,
        bounded: bool,
        avoided: Path | None = None,
    ) -> None:
        """`avoided` is a folder that searches pass over, since the job writes there."""
        for name in named:
            if name not in specs:
                raise click.UsageError(f"the pipeline has no input {name!r}{did_you_mean(name, specs)}")
        self._kinds = {name: input_kind(spec) for name, spec in specs.items()}
        self._avoided = avoided
        if not arguments and list_file is None:
            arguments, named = self._lend_one(named)
        free = _free_input(specs, named, given=bool(arguments) or list_file is not None)
        fixed = {name: self._kinds[name].from_argument(value) for name, value in named.items()}
        self._kind = self._kinds[free or next(iter(specs))]
        self.settings = {"--every": every, "--input": dict(named)}  # What shapes the items besides their names.

        self._piped: Iterable[Entry] | None = None
        listed = self._entries(arguments) if free else iter([Entry("")])
        if list_file is not None and list_file != "-" and (os.path.isfile(list_file) or not os.path.exists(list_file)):
            listed = chain(listed, self._listed_in(list_file))
        elif list_file is not None:
            self._piped = self._listed_in(list_file)
        self._listing = Listing(listed)

        self.count: int | None = None  # Unknown for a pipe, and for videos.
        self.longest_name = 0
        self.set_aside = 0  # For the video decoder.
        self._survey()
        self.reader = Reader(
            self._kinds, free, named, fixed, every, self.set_aside if self._piped and bounded else None
        )

    def __iter__(self) -> Iterator[Item]:
        for number, entry in enumerate(self.entries()):
            yield from self.reader.items(entry, number)

    def entries(self) -> Iterator[Entry]:
        entry = None
        for entry in chain(self._listing, self._piped or ()):
            yield entry
        if entry is None:
            raise InputError(_EMPTY)

    def _lend_one(self, named: Mapping[str, str]) -> tuple[Sequence[str], Mapping[str, str]]:
        """With no INPUT, a sole `--input`, or one that holds many items, takes its place."""
        for name, value in named.items() if len(named) == len(self._kinds) else ():
            is_folder = self._kinds[name].arguments_are_paths and os.path.isdir(value)
            if len(named) == 1 or is_folder or self._kinds[name].is_recording(value):
                return [value], {other: each for other, each in named.items() if other != name}
        return (), named

    def _survey(self) -> None:
        count = videos = 0
        for name, _ in self._listing:
            count += 1
            self.longest_name = max(self.longest_name, len(name))
            if self._kind.is_recording(name):
                videos += 1
                self.longest_name = max(self.longest_name, len(str(Label(name, 99_999))))
                with suppress(TightropeError):  # It fails again in its turn, as one item.
                    self.set_aside = max(self.set_aside, self._kind.decoder_bytes(name))
        if not count and not self._piped:
            raise InputError(_EMPTY)
        self.count = None if videos or self._piped else count

    def _entries(self, arguments: Iterable[str]) -> Iterator[Entry]:
        for argument in arguments:
            yield from self._in_folder(argument) if os.path.isdir(argument) else [Entry(argument)]

    def _listed_in(self, list_file: str) -> Iterator[Entry]:
        for line in lines_of(list_file):
            try:
                yield from self._entries([path_on(line)]) if self._kind.arguments_are_paths else [Entry(line)]
            except InputError as error:
                yield Entry(path_on(line), str(error))

    def _in_folder(self, folder: str) -> Iterator[Entry]:
        kind = self._kind
        found = files_in(folder, lambda path: kind.has_suffix(path) or kind.is_recording(path), self._avoided)
        if (first := next(found, None)) is None:
            wanted = " or ".join(filter(None, (kind.describe_files(), kind.recording_noun)))
            raise InputError(f"the folder {folder} holds no {wanted}")
        return chain([first], found)


def _free_input(specs: Mapping[str, InputSpec], named: Mapping[str, str], *, given: bool) -> str | None:
    """The input that INPUT feeds."""
    free = [name for name in specs if name not in named]
    if len(free) > 1:
        raise click.UsageError(
            f"the inputs {', '.join(free)} have no value; give all of them, or all but one, as --input NAME=VALUE"
        )
    if free and not given:
        raise click.UsageError(f"nothing is given for the input {free[0]!r}; give INPUT or --inputs-from FILE")
    if given and not free:
        raise click.UsageError("--input names every input, so none is left for INPUT to feed")
    return free[0] if free else None
