"""The source of items that `run` has: files, folders, videos and lists of them.

A source is anything that iterates over `Item`s. Here each argument is first expanded to entries, which are only names,
and each entry is then read into its items.
"""

# Names stay strings: pathlib would tidy what was typed, and raises for text that is too long to be a path.
# ruff: noqa: PTH110, PTH112, PTH113

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tightrope.batch.items import Item, ItemId, Label
from tightrope.batch.listing import Listing, lines_of, path_on
from tightrope.nodes.imaging.addresses import is_address, without_secrets
from tightrope.nodes.imaging.camera import is_live
from tightrope.nodes.input_kind import Excerpt, InputKind
from tightrope.nodes.inputs.image import ImageInput
from tightrope.nodes.listing import ListedName, files_in
from tightrope.nodes.registry import input_kind
from tightrope.schemas.errors import InputError, TightropeError, did_you_mean
from tightrope.schemas.spec import InputSpec
from tightrope.schemas.units import KiB
from tightrope.schemas.values import size_of

_NEGLIGIBLE_FILE_BYTES = 64 * KiB  # What every job sets aside covers reading this much.
_MOST_CAMERAS = 64
_ABOUT_ADDRESSES = "an rtsp or http address is taken only for an image input, as INPUT or in a list that is a file"
_EMPTY = "the list of inputs is empty"


@dataclass(frozen=True, slots=True)
class Reader:
    """Turns an entry into its items. It pickles, so that another machine can do that."""

    kinds: Mapping[str, InputKind]
    free: str | None  # The input that entries feed.
    named: Mapping[str, str]
    fixed: Mapping[str, Any]  # The named inputs, as read.
    every: int
    decoder_room: int | None  # For videos that were not known in time to make room for them.

    def items(self, entry: ListedName, number: int) -> Iterator[Item]:
        """Read the entry with this number. A failure is one more item, after any that could be read."""
        part = 0
        try:
            if entry.error:
                raise InputError(entry.error)
            if self.free is None:
                yield Item(ItemId(number), Label(self.named), self.fixed)
            elif self.is_recording(entry):
                for excerpt in self._excerpts(self.kinds[self.free], entry.name):
                    label = Label(entry.name, excerpt.number, excerpt.time)
                    yield Item(ItemId(number, part), label, {**self.fixed, self.free: excerpt.value}, stream=number)
                    del excerpt  # Not held while the next one is decoded.
                    part += 1
            else:
                value = self.kinds[self.free].from_argument(entry.name)
                yield Item(ItemId(number), Label(entry.name), {**self.fixed, self.free: value})
        except TightropeError as failure:
            yield Item(ItemId(number, part), Label(entry.name), failure)

    def items_of_all(self, entries: Iterable[ListedName]) -> Iterator[Item]:
        for number, entry in enumerate(entries):
            yield from self.items(entry, number)

    def is_recording(self, entry: ListedName) -> bool:
        return self.free is not None and self.kinds[self.free].is_recording(entry.name)

    def _excerpts(self, kind: InputKind, path: str) -> Iterator[Excerpt]:
        if self.decoder_room is not None and kind.decoder_bytes(path) > self.decoder_room:
            raise InputError(
                f"{path} came through a pipe, after the budget was shared out with no room to decode it; "
                "name a video as INPUT, or in a list that is a file"
            )
        return kind.excerpts(path, self.every)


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
        avoided: Sequence[Path | None] = (),
        all_live: bool = False,
    ) -> None:
        """`named` gives inputs that are the same for every item, and `arguments` and `list_file` feed the one left.

        `bounded` says that there is a budget. `avoided` are folders that searches pass over, since the job writes
        there. `all_live` treats video files as cameras.
        """
        for name in named:
            if name not in specs:
                raise TightropeError(f"the pipeline has no input {name!r}{did_you_mean(name, specs)}")
        self._kinds = {name: input_kind(spec) for name, spec in specs.items()}
        self._avoided = avoided
        self._has_started = False
        if not arguments and list_file is None:
            arguments, named = self._promote_one(named)
        free = _free_input(specs, named, given=bool(arguments) or list_file is not None)
        for name, value in named.items():
            if self._kinds[name].arguments_are_paths and is_address(value):
                raise TightropeError(f"--input {name} cannot be an address; give a camera as INPUT")
        fixed = {name: self._kinds[name].from_argument(value) for name, value in named.items()}
        self._kind = self._kinds[free or next(iter(specs))]
        self.settings = {"--every": every, "--input": dict(named)}  # What shapes the items besides their names.

        self._piped: Iterable[ListedName] | None = None
        listed = self._entries(arguments) if free else iter([ListedName("")])
        if list_file is not None:
            if _is_pipe(list_file):
                self._piped = self._listed_in(list_file)
            else:
                listed = chain(listed, self._listed_in(list_file))
        self._listing = Listing(listed)
        self._has_started = True

        self.count: int | None = None  # Unknown for a pipe, and for videos.
        self.longest_name = 0
        self.sole_name: str | None = None  # Of the entry, if there is exactly one.
        self.has_recordings = False
        self.set_aside = 0  # For reading the largest entry: a video, or a long text file.
        self.cameras: list[str] = []  # The live sources. If there are any, there are no other entries.
        self._survey(all_live)
        decoder_room = self.set_aside if self._piped and bounded else None
        self.reader = Reader(self._kinds, free, named, fixed, every, decoder_room)

    def __iter__(self) -> Iterator[Item]:
        return self.reader.items_of_all(self.entries())

    def entries(self) -> Iterator[ListedName]:
        """Give the names of all inputs in order, waiting for those that come through a pipe."""
        entry = None
        for entry in chain(self._listing, self._piped or ()):
            yield entry
        if entry is None:
            raise InputError(_EMPTY)

    def _promote_one(self, named: Mapping[str, str]) -> tuple[Sequence[str], Mapping[str, str]]:
        """With no INPUT, let a sole `--input`, or one that holds many items, take its place."""
        if len(named) < len(self._kinds):
            return (), named
        for name, value in named.items():
            is_folder = self._kinds[name].arguments_are_paths and os.path.isdir(value)
            kind = self._kinds[name]
            if len(named) == 1 or is_folder or _is_camera(kind, value) or kind.is_recording(value):
                return [value], {other: named[other] for other in named if other != name}
        return (), named

    def _survey(self, all_live: bool) -> None:
        """Count the entries, and find the cameras, the longest name and the most memory that reading one takes."""
        if all_live and not isinstance(self._kind, ImageInput):
            raise TightropeError("--live needs a pipeline with an image input for INPUT to feed")
        count = 0
        for name, _ in self._listing:
            count += 1
            self.sole_name = name if count == 1 and not self._piped else None
            self.longest_name = max(self.longest_name, len(name))
            if all_live or _is_camera(self._kind, name):
                self._add_camera(name)
            elif self._kind.is_recording(name):
                self.has_recordings = True
                self.longest_name = max(self.longest_name, len(str(Label(name, 99_999))))
                with suppress(TightropeError):  # It fails again in its turn, as one item.
                    self.set_aside = max(self.set_aside, self._kind.decoder_bytes(name))
            elif not self._kind.arguments_are_paths:
                self.set_aside = max(self.set_aside, self._reading_bytes(name))
        if not count and not self._piped:
            raise InputError(_EMPTY)
        if (self.cameras or all_live) and (self._piped or len(self.cameras) < count):
            raise TightropeError("live sources cannot share a run with files or a piped list; --live plays videos too")
        self.count = None if self.has_recordings or self._piped or self.cameras else count

    def _add_camera(self, name: str) -> None:
        if len(self.cameras) == _MOST_CAMERAS:
            raise TightropeError(f"one run takes at most {_MOST_CAMERAS} live sources")
        self.cameras.append(name)
        self.longest_name = max(self.longest_name, len(str(Label(without_secrets(name), 99_999))))

    def _reading_bytes(self, name: str) -> int:
        """Give what reading a file takes, for a kind whose files the job reads before the runtime counts them."""
        try:
            file_bytes = os.path.getsize(name)  # noqa: PTH202
            if file_bytes < _NEGLIGIBLE_FILE_BYTES:
                return 0
            return file_bytes + 2 * size_of(self._kind.from_argument(name))  # Decoding makes a copy on its way.
        except (OSError, ValueError, TightropeError):  # It is not a file, or it fails in its turn.
            return 0

    def _entries(self, arguments: Iterable[str]) -> Iterator[ListedName]:
        for argument in arguments:
            if os.path.isdir(argument):
                yield from self._in_folder(argument)
            elif self._kind.arguments_are_paths and "://" in argument and not self._may_open(argument):
                shown = without_secrets(argument)
                yield ListedName(shown, f"{shown} is not a file; {_ABOUT_ADDRESSES}")
            else:
                yield ListedName(argument)

    def _may_open(self, name: str) -> bool:
        """Say whether a name is a file, or a camera that is named before the job starts."""
        return os.path.lexists(name) or (_is_camera(self._kind, name) and not self._has_started)

    def _listed_in(self, list_file: str) -> Iterator[ListedName]:
        for line in lines_of(list_file):
            if not self._kind.arguments_are_paths:
                yield ListedName(line)
                continue
            try:
                yield from self._entries([path_on(line)])
            except InputError as error:
                yield ListedName(path_on(line), str(error))

    def _in_folder(self, folder: str) -> Iterator[ListedName]:
        kind = self._kind
        found = files_in(folder, lambda path: kind.has_suffix(path) or kind.is_recording(path), *self._avoided)
        if (first := next(found, None)) is None:
            wanted = " or ".join(filter(None, (kind.describe_files(), kind.recording_noun)))
            raise InputError(f"the folder {folder} holds no {wanted}")
        return chain([first], found)


def _is_camera(kind: InputKind, name: str) -> bool:
    return isinstance(kind, ImageInput) and is_live(name)


def _is_pipe(list_file: str) -> bool:
    return list_file == "-" or (os.path.exists(list_file) and not os.path.isfile(list_file))


def _free_input(specs: Mapping[str, InputSpec], named: Mapping[str, str], *, given: bool) -> str | None:
    """Give the input that INPUT feeds, if there is one."""
    free = [name for name in specs if name not in named]
    if len(free) > 1:
        raise TightropeError(
            f"the inputs {', '.join(free)} have no value; give all of them, or all but one, as --input NAME=VALUE"
        )
    if free and not given:
        raise TightropeError(f"nothing is given for the input {free[0]!r}; give INPUT or --inputs-from FILE")
    if given and not free:
        raise TightropeError("--input names every input, so none is left for INPUT to feed")
    return free[0] if free else None
