"""Finds a model for `generate`. Its parts are written to the cache once, by a child process."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.memo import Memo
from tightrope.runtime.models import remote, sources
from tightrope.runtime.models.digests import Watch
from tightrope.schemas.errors import EngineError, PipelineError
from tightrope.schemas.generative import DECODER, FILES_KEY, DecoderLayout, GenerativeSource
from tightrope.schemas.spec import ModelSpec

KIND = "generative-models"
LAYOUT_FILE = "generation.json"
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class Written:
    """A model's parts in the cache entry `key`. Each is in the file of its name, and paths start from the entry."""

    key: str
    parts: tuple[str, ...]
    layout: DecoderLayout
    files: str


def file_of(part: str) -> str:
    """Give the name of a part's file, which no export or builder uses."""
    return f"{part}.part.onnx"


def resolve(name: str, spec: ModelSpec, folder: Path, *, refresh: bool = False) -> GenerativeSource:
    """Give the parts of the model that a spec names. `refresh` asks the hub again what a reference points to."""
    for key in ("data", "entry", "python", "batch"):
        if getattr(spec, key) is not None:
            raise PipelineError(f"`{key}` does not apply to a model that generates; name its repository or folder")
    if not spec.path:
        raise PipelineError(f"this model has no file yet; give one, as in --set models.{name}=FOLDER")
    try:
        written, entry = _written(spec.path, folder, refresh=refresh)
    except OSError as error:
        raise PipelineError(f"cannot read {error.filename or spec.path}: {error.strerror}") from error
    parts = {}
    for part in written.parts:
        label = spec.path if part == DECODER else f"the {part} of {spec.path}"
        source = sources.resolve_cached(label, entry / file_of(part))
        signature = replace(source.signature, metadata={**source.signature.metadata, FILES_KEY: written.files})
        parts[part] = replace(source, signature=signature, engine=spec.engine or source.engine)
    layout = written.layout
    if table := layout.embeddings:
        layout = replace(layout, embeddings=replace(table, file=str(entry / table.file)))
    return GenerativeSource(parts, layout, written.files, entry / LAYOUT_FILE)


def _written(label: str, folder: Path, *, refresh: bool) -> tuple[Written, Path]:
    reference, watch = label, Watch()
    if not label.startswith(remote.HUB):
        path = sources.find_file(label, folder).absolute()
        reference, watch = str(path), Watch(_files_near(path))
    memo = Memo("generative-references", cache.key_of(reference, *watch.stamps.values()), label, Written)
    written = None if refresh else memo.read()
    if written and (entry := cache.find(KIND, written.key)):
        return written, entry
    _log.info("fetching %s", label)
    written = memo.compute(f"fetching {label}", _write, reference, watch)
    if entry := cache.find(KIND, written.key):
        return written, entry
    raise EngineError(f"the cache was cleared while {label} was being fetched; run it again")


def _files_near(path: Path) -> list[Path]:
    """Give the files that a local model may be made from, so that a change to any of them is seen."""
    folder = path if path.is_dir() else path.parent
    found = [*folder.iterdir(), *folder.glob("onnx/*")]
    if folder.name == "onnx":
        found += folder.parent.glob("*config.json")
    endings = ("config.json", ".index.json", ".onnx", "data", ".bin", ".safetensors")
    return sorted({file for file in (*found, path) if file.is_file() and (file == path or file.name.endswith(endings))})


def _write(reference: str, watch: Watch) -> Written:
    from tightrope.runtime.models.generative_parts import write_parts  # It imports onnx, which only a child should.

    return write_parts(reference, watch)
