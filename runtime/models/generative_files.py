"""Finds the ONNX files and configs of a generative model, in a repository or a folder. Only children import this."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tightrope.runtime.models import hub, remote
from tightrope.runtime.models.builders.checkpoint import read_json
from tightrope.runtime.models.builders.families import choose_builder
from tightrope.runtime.models.builders.settings import Unsupported
from tightrope.runtime.models.repository import open_reference
from tightrope.schemas.errors import PipelineError
from tightrope.schemas.facts import ModelFile

_ENCODER, _FIRST, _WITH_PAST = "encoder_model", "decoder_model", "decoder_with_past_model"
_MERGED = "decoder_model_merged"
# optimum's names. What follows them, such as _quantized, is the same for the files that belong together.
_EXPORTED = re.compile(f"({_MERGED}|{_WITH_PAST}|{_FIRST}|{_ENCODER})(.*\\.onnx)")


@dataclass(frozen=True, slots=True)
class Found:
    """The files of a model. `first` is the decoder for the first turn, where an export keeps that apart."""

    decoder: ModelFile
    first: ModelFile | None
    encoder: ModelFile | None
    takes_one_token: bool = False


class Place(ABC):
    """A repository or folder, and the file or subfolder in it that was named, if any. New files go into `scratch`."""

    def __init__(self, label: str, named: str, scratch: Path) -> None:
        self.label = label
        self._scratch = scratch
        self._named = named if named.endswith((".onnx", ".safetensors")) else ""
        self._subfolder = posixpath.dirname(named) if self._named else named.strip("/")

    @property
    @abstractmethod
    def root(self) -> str:
        """A pipeline would name the place's files as ROOT/FILE."""

    @abstractmethod
    def _find(self, file: str) -> Path | None: ...

    @abstractmethod
    def _open(self, file: str) -> ModelFile: ...

    @abstractmethod
    def _build(self) -> Path:
        """Build the model from safetensors, or raise an error that says how to export it."""

    def beside(self, file: str) -> str | None:
        """Give the folder that holds this file: the one that was named, or else the top one."""
        folders = dict.fromkeys((self._subfolder, ""))
        return next((folder for folder in folders if self._find(posixpath.join(folder, file))), None)

    def config(self, file: str) -> dict[str, Any]:
        folder = self.beside(file)
        path = None if folder is None else self._find(posixpath.join(folder, file))
        return dict(read_json(path)) if path else {}

    def files(self) -> Found:
        if self._named.endswith(".onnx"):
            return self._export_named(self._named)
        if not self._prefers_building():
            genai_file = self.config("genai_config.json").get("model", {}).get("decoder", {}).get("filename")
            for folder in (self._subfolder, posixpath.join(self._subfolder, "onnx")):
                for name in (f"{_MERGED}.onnx", f"{_WITH_PAST}.onnx", posixpath.basename(genai_file or "model.onnx")):
                    if self._find(file := posixpath.join(folder, name)):
                        return self._export_named(file)
        decoder = self._build()
        encoder = decoder.with_name(f"{_ENCODER}.onnx")
        return Found(self._local(decoder), None, self._local(encoder) if encoder.is_file() else None)

    def _prefers_building(self) -> bool:
        return bool(self._named)

    def _export_named(self, file: str) -> Found:
        folder, name = posixpath.split(file)
        match = _EXPORTED.fullmatch(name)

        def sibling(stem: str) -> ModelFile | None:
            path = posixpath.join(folder, stem + (match[2] if match else ".onnx"))
            return self._open(path) if self._find(path) else None

        if match is None:
            return Found(self._open(file), None, sibling(_ENCODER) if name == "model.onnx" else None)
        encoder = sibling(_ENCODER)
        if match[1] in (_MERGED, _ENCODER) and (merged := sibling(_MERGED)):
            return Found(merged, None, encoder)
        if with_past := sibling(_WITH_PAST):
            return Found(with_past, sibling(_FIRST) if encoder else None, encoder, takes_one_token=True)
        return Found(self._open(file), None, encoder)

    def _local(self, path: Path) -> ModelFile:
        return ModelFile(path.name, path, path.parent)


class _LocalFolder(Place):
    def __init__(self, path: Path, scratch: Path) -> None:
        folder = path if path.is_dir() else path.parent
        self._folder = folder.parent if folder.name == "onnx" else folder
        named = path.relative_to(self._folder).as_posix()
        if not path.is_dir() and not named.endswith((".onnx", ".safetensors")):
            raise PipelineError(f"{path}: a model that generates is a folder, or a file in it that ends in .onnx")
        super().__init__(str(path), "" if named == "." else named, scratch)

    @property
    def root(self) -> str:
        return str(self._folder)

    def _find(self, file: str) -> Path | None:
        return self._folder / file if (self._folder / file).is_file() else None

    def _open(self, file: str) -> ModelFile:
        return self._local(self._folder / file)

    def _build(self) -> Path:
        return hub.build_local(self._folder, self._scratch).path


class _Repository(Place):
    def __init__(self, reference: str, scratch: Path) -> None:
        self._repository, named = open_reference(reference)
        super().__init__(reference, named, scratch)

    @property
    def root(self) -> str:
        return f"{remote.HUB}{self._repository.name}@{self._repository.revision}"

    def _find(self, file: str) -> Path | None:
        try:
            return self._repository.find(file)
        except PipelineError as error:
            raise PipelineError(f"{self.label}: {error}") from error

    def _open(self, file: str) -> ModelFile:
        model = hub.fetch_model(f"{self.root}/{file}", self._scratch)
        return ModelFile(file, model.path, model.weights_folder)

    def _prefers_building(self) -> bool:
        """Our own graphs are fused, so they are taken before a repository's exports."""
        try:
            choose_builder(self.config("config.json"))
        except (Unsupported, PipelineError):
            return bool(self._named)
        return any(self._find(self._weights + ending) for ending in ("", ".index.json"))

    @property
    def _weights(self) -> str:
        return self._named or posixpath.join(self._subfolder, "model.safetensors")

    def _build(self) -> Path:
        return hub.fetch_model(f"{self.root}/{self._weights}", self._scratch).path


def open_place(reference: str, scratch: Path) -> Place:
    """Give the place that a hub reference or an absolute path names."""
    return (
        _Repository(reference, scratch) if reference.startswith(remote.HUB) else _LocalFolder(Path(reference), scratch)
    )
