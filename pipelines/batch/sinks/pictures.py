"""`--draw`: which picture goes with which result, and what its drawing is called."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tightrope.batch.items import Item, ItemId, ItemOutcome, Label
from tightrope.batch.sources import Reader
from tightrope.loading import load
from tightrope.nodes.inputs.image import ImageInput
from tightrope.pipeline import Pipeline
from tightrope.reports.drawing import Draw, load_font, system_font
from tightrope.reports.marks import MARKS_BYTES, marks_in, masks_in
from tightrope.reports.mask_files import store
from tightrope.reports.text import printable
from tightrope.schemas.document import Document
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.values import Array

_LONGEST_SIDE = 2048
_LONGEST_STEM_BYTES = 200

log = logging.getLogger("tightrope")


class Pictures:
    """Saves each item's image with its results drawn on it.

    The drawing is done by a second pipeline on the job's runtime, so that each is admitted to the budget as an item is.
    """

    _painter: Pipeline
    _spool: Path

    def __init__(
        self, folder: Path, font: Path | None, reader: Reader, on_drawn: Callable[[Path], object] | None = None
    ) -> None:
        """Refuse now what can be refused. Nothing is created yet. `on_drawn` is given each picture's file."""
        images = [name for name, kind in reader.kinds.items() if isinstance(kind, ImageInput)]
        if not images:
            raise TightropeError("--draw needs a pipeline with an image input")
        self._input = reader.free if reader.free in images else images[0]
        self._is_free = self._input == reader.free
        self._folder, self._font = folder, font or system_font()
        load_font(self._font, 12)
        font_bytes = self._font.stat().st_size if self._font else 0  # FreeType maps the file.
        self.set_aside = font_bytes + MARKS_BYTES
        self._images: dict[ItemId, Path | OSError] = {}  # For the items under way.
        self._undrawn = 0
        self._on_drawn = on_drawn

    def document(self) -> Document:
        """Give the pipeline that draws."""
        nodes = {
            "decode": {"op": "decode", "in": "image", "max_side": _LONGEST_SIDE},
            "draw": {"op": Draw(font=self._font), "in": {"image": "decode", "order": "order"}},
        }
        return load({"inputs": {"image": "image", "order": "text"}, "nodes": nodes})

    @contextmanager
    def opened(self, painter: Pipeline, on_fault: Callable[[str], object]) -> Iterator[None]:
        """Get ready to draw with the loaded `document`. At the end, `on_fault` is told if any picture failed."""
        self._painter = painter
        self._folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".frames-", dir=self._folder, ignore_cleanup_errors=True) as spool:
            self._spool = Path(spool)
            yield
        if self._undrawn:
            on_fault(f"{self._undrawn:,} of the pictures could not be drawn")

    def keeping_images(self, items: Iterable[Item]) -> Iterator[Item]:
        """Pass items on, noting where the image of each can be read when its result comes."""
        for item in items:
            if not isinstance(item.inputs, TightropeError):
                try:
                    self._images[item.id] = self._on_disk(item.inputs[self._input], item.id)
                except OSError as error:
                    self._images[item.id] = error
            yield item
            del item

    def drawing(self, finished: Iterable[ItemOutcome]) -> Iterator[ItemOutcome]:
        """Pass outcomes on, each after its picture is saved, so that a resumed job misses none."""
        number = 0
        for outcome in finished:
            number += 1  # noqa: SIM113 (enumerate would hold the outcome while the next one is made)
            image = self._images.pop(outcome.id, None)
            try:
                if isinstance(image, OSError):
                    raise image
                if image and isinstance(outcome.result, Mapping):
                    self._draw(image, outcome.label, outcome.result, number)
            except (TightropeError, OSError) as error:
                self._undrawn += 1
                log.error("%s", printable(f"cannot draw {outcome.label}: {error}"))
            if isinstance(image, Path) and image.parent == self._spool:
                image.unlink()
            yield outcome
            del outcome

    def _on_disk(self, image: str | Array, item_id: ItemId) -> Path:
        """Give an image's file. A video's frame is written to one, where it waits without taking any of the budget."""
        if isinstance(image, str):
            return Path(image)
        path = self._spool / f"{item_id.entry}-{item_id.part}.ppm"
        with path.open("wb") as file:
            file.write(b"P6 %d %d 255\n" % (image.shape[1], image.shape[0]))
            file.write(image.data)
        return path

    def _draw(self, image: Path, label: Label, outputs: Mapping[str, Any], number: int) -> None:
        stem = Path(label.input).stem if self._is_free and isinstance(label.input, str) else image.stem
        while len(os.fsencode(stem)) > _LONGEST_STEM_BYTES:
            stem = stem[:-1]
        target = self._new_file(stem if label.frame is None else f"{stem}-{label.frame:06}", number)
        try:
            mask_file = self._spool / "masks"
            with mask_file.open("wb") as file:
                masks = [store(mask, colour, file) for mask, colour in masks_in(outputs)]
            order = {"target": str(target), "marks": marks_in(outputs), "masks": masks, "mask_file": str(mask_file)}
            self._painter.run({"image": image, "order": json.dumps(order)})
        except BaseException:
            target.unlink()
            raise
        if self._on_drawn:
            self._on_drawn(target)

    def _new_file(self, stem: str, number: int) -> Path:
        """Create a file that did not exist. The item's number settles a clash at once, however many share a name."""
        endings = chain(["", f"~{number}"], (f"~{number}~{again}" for again in count(2)))
        while True:
            target = self._folder / f"{stem}{next(endings)}.jpg"
            try:
                target.touch(exist_ok=False)
            except FileExistsError:
                continue
            return target
