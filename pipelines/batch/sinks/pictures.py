"""`--draw`: which picture goes with which result, and what its drawing is called."""

from __future__ import annotations

import json
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from tightrope.batch.job import Outcome
from tightrope.batch.sources import Item, Label, Reader
from tightrope.loading import load
from tightrope.nodes.inputs.image import ImageInput
from tightrope.reports.drawing import Draw, load_font, marks_in, system_font
from tightrope.reports.text import printable
from tightrope.runtime.build_graph import check
from tightrope.runtime.planning.place import ModelDefaults
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import Array
from tightrope.submitting import Submitter

if TYPE_CHECKING:
    from tightrope import Pipeline

_LONGEST_SIDE = 2048
_LONGEST_STEM_BYTES = 200

log = logging.getLogger("tightrope")


class _Painter(Submitter):
    """A second pipeline on the job's runtime, so that each drawing is admitted to the budget as an item is."""

    def __init__(self, beside: Pipeline, font: Path | None) -> None:
        self._core, self._state = beside._core, None
        before = self._core.outside_bytes()
        nodes = {
            "decode": {"op": "decode", "in": "image", "max_side": _LONGEST_SIDE},
            "draw": {"op": Draw(font=font), "in": {"image": "decode", "marks": "marks", "target": "target"}},
        }
        graph = check(load({"inputs": {"image": "image", "marks": "text", "target": "text"}, "nodes": nodes}))
        (self._program,) = self._core.add([(graph, ModelDefaults(threads=1))], before)


class Pictures:
    _painter: _Painter
    _spool: Path

    def __init__(self, folder: Path, font: Path | None, reader: Reader) -> None:
        """Refuses now what it can, and creates nothing."""
        images = [name for name, kind in reader.kinds.items() if isinstance(kind, ImageInput)]
        if not images:
            raise click.UsageError("--draw needs a pipeline with an image input")
        self._input = reader.free if reader.free in images else images[0]
        self._is_free = self._input == reader.free
        self._folder, self._font = folder, font or system_font()
        load_font(self._font, 12)
        self.set_aside = self._font.stat().st_size if self._font else 0  # FreeType maps the file.
        self._waiting: deque[Path | OSError | None] = deque()  # One for each item under way.
        self._undrawn = 0

    @contextmanager
    def opened(self, pipeline: Pipeline, on_fault: Callable[[str], object]) -> Iterator[None]:
        self._painter = _Painter(pipeline, self._font)
        self._folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".frames-", dir=self._folder, ignore_cleanup_errors=True) as spool:
            self._spool = Path(spool)
            yield
        if self._undrawn:
            on_fault(f"{self._undrawn:,} of the pictures could not be drawn")

    def noting(self, items: Iterable[Item]) -> Iterator[Item]:
        for number, item in enumerate(items):
            self._waiting.append(self._source(item.value, number))
            yield item
            del item

    def drawing(self, finished: Iterable[Outcome]) -> Iterator[Outcome]:
        """A picture is saved before its line is written, so that a resumed job misses none."""
        for number, outcome in enumerate(finished, 1):
            source = self._waiting.popleft()
            try:
                if isinstance(source, OSError):
                    raise source
                if source and isinstance(outcome.result, Mapping):
                    self._draw(source, outcome.label, outcome.result, number)
            except (TightropeError, OSError) as error:
                self._undrawn += 1
                log.error("%s", printable(f"cannot draw {outcome.label}: {error}"))
            if isinstance(source, Path) and source.parent == self._spool:
                source.unlink()
            yield outcome
            del outcome

    def _source(self, value: Any, number: int) -> Path | OSError | None:
        if isinstance(value, TightropeError):
            return None
        image = value[self._input]
        try:
            return Path(image) if isinstance(image, str) else _spooled(image, self._spool / f"{number}.ppm")
        except OSError as error:
            return error

    def _draw(self, source: Path, label: Label, outputs: Mapping[str, Any], number: int) -> None:
        stem = Path(label.input).stem if self._is_free and isinstance(label.input, str) else source.stem
        stem = os.fsencode(stem)[:_LONGEST_STEM_BYTES].decode(errors="ignore")
        target = self._new_file(stem if label.frame is None else f"{stem}-{label.frame:06}", number)
        try:
            self._painter.run({"image": source, "marks": json.dumps(marks_in(outputs)), "target": str(target)})
        except BaseException:
            target.unlink()
            raise

    def _new_file(self, stem: str, number: int) -> Path:
        """No file is ever replaced. The item's number settles a clash at once, however many share a name."""
        endings = chain(["", f"~{number}"], (f"~{number}~{again}" for again in count(2)))
        while True:
            target = self._folder / f"{stem}{next(endings)}.jpg"
            try:
                target.touch(exist_ok=False)
            except FileExistsError:
                continue
            return target


def _spooled(frame: Array, path: Path) -> Path:
    """A video's frame waits for its result on disk, where it takes none of the budget."""
    with path.open("wb") as file:
        file.write(b"P6 %d %d 255\n" % (frame.shape[1], frame.shape[0]))
        file.write(frame.data)
    return path
