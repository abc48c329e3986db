"""`--save`: pictures, masks and sounds go to files, and the results hold their paths."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from tightrope.batch.items import ItemOutcome, Label, NewPart
from tightrope.reports.media import ENCODING_BYTES, MediaFile, with_files
from tightrope.schemas.errors import KeyPath, TightropeError
from tightrope.schemas.types import UNKNOWN, RecordType

_LONGEST_PART_BYTES = 100  # Two such parts and the numbers fit any file system.


class SavedFiles:
    """Saves each file under the name of its input and its place in the result. No file is ever replaced."""

    set_aside = ENCODING_BYTES

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def saving(self, finished: Iterable[ItemOutcome], kind: RecordType) -> Iterator[ItemOutcome]:
        """Pass outcomes on, each after its files are whole. One whose files cannot be written fails."""
        self._folder.mkdir(parents=True, exist_ok=True)
        pieces = 0
        for outcome in finished:
            result: Any = outcome.result
            if isinstance(result, NewPart):
                pieces += 1
                with suppress(OSError):  # Saving the whole output will fail too, and say why.
                    path = (result.output, f"part{pieces}")
                    result = result._replace(
                        value=with_files(result.value, UNKNOWN, partial(self._save, outcome), path)
                    )
            else:
                pieces = 0
            if isinstance(result, Mapping):
                try:
                    result = with_files(result, kind, partial(self._save, outcome))
                except OSError as error:
                    result = TightropeError(f"cannot save in {self._folder}: {error.strerror}")
            yield outcome._replace(result=result)
            del outcome, result  # Not held while the next one is made.

    def _save(self, outcome: ItemOutcome, path: KeyPath, media: MediaFile) -> str:
        numbers = [f"{key}" for key in path if isinstance(key, int)]
        stem = "-".join([_stem_of(outcome.label), _plain("-".join(k for k in path if isinstance(k, str))), *numbers])
        target = self._new_file(stem, media.suffix, outcome.id.entry + 1)
        try:
            with target.open("wb") as file:
                file.writelines(media.pieces)
        except BaseException:
            target.unlink()
            raise
        return str(target)

    def _new_file(self, stem: str, suffix: str, number: int) -> Path:
        """Create a file that did not exist. The input's number settles a clash at once, however many share a name."""
        endings = chain(["", f"~{number}"], (f"~{number}~{again}" for again in count(2)))
        while True:
            target = self._folder / f"{stem}{next(endings)}{suffix}"
            with suppress(FileExistsError):
                target.touch(exist_ok=False)
                return target


def _stem_of(label: Label) -> str:
    name = label.input if isinstance(label.input, str) else next(iter(label.input.values()))
    stem = _plain(Path(name).stem if os.path.isfile(name) else name)  # noqa: PTH113 (the name may be any text)
    return stem if label.frame is None else f"{stem}-{label.frame:06}"


def _plain(text: str) -> str:
    """Keep only what is harmless in a file's name, since an input may be any text."""
    plain = re.sub(r"[^\w-]+", "_", text).encode()[:_LONGEST_PART_BYTES].decode(errors="ignore")
    return plain.lstrip("-") or "item"
