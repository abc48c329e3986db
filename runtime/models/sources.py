"""From a model's spec to its file and signature."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Inspection
from tightrope.runtime.backends.registry import backend_class, engine_for
from tightrope.runtime.memo import Memo
from tightrope.runtime.models import remote
from tightrope.runtime.models.digests import digest_files
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import PipelineError, did_you_mean
from tightrope.schemas.facts import ModelFile, Source
from tightrope.schemas.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class _Located:
    file: ModelFile
    labels: tuple[str, ...] = ()


def find_file(name: str, folder: Path) -> Path:
    """Something that a pipeline names: relative to its folder, or on the hub."""
    if name.startswith(remote.HUB):
        return remote.fetch_file(name)
    path = folder / Path(name).expanduser()
    if not path.exists():
        near = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = did_you_mean(path.name, near)
        if "did you mean" not in hint:
            is_like_a_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not near
            is_a_file = re.search(r"\.(onnx|xml|txt|json|npy|py)$", name)
            hint = f"; if it is on the hub, write {remote.HUB}{name}" if is_like_a_repository and not is_a_file else ""
        raise PipelineError(f"there is no file {path}{hint}")
    return path


def _on_disk(label: str, path: Path, spec: ModelSpec, labels: tuple[str, ...] = ()) -> _Located:
    return _Located(ModelFile(label, path, path.parent, entry=spec.entry), labels)


def _locate(name: str, spec: ModelSpec, folder: Path) -> _Located:
    if spec.data is not None:
        label = f"model {name!r}"
        if not spec.cache:
            return _Located(ModelFile(label, data=spec.data, entry=spec.entry))
        key = hashlib.sha256(spec.data).hexdigest()[:32]
        with cache.building("bytes", key, label) as draft:
            if draft:
                (draft / "model").write_bytes(spec.data)
        return _Located(ModelFile(label, cache.folder_of("bytes", key) / "model", entry=spec.entry))
    if not spec.path:
        raise PipelineError(f"this model has no file yet; give one, as in --set models.{name}=FILE")
    if spec.path.startswith(remote.HUB):
        fetched = remote.fetch_model(spec.path)
    elif not (path := find_file(spec.path, folder)).is_dir():
        return _on_disk(spec.path, path, spec)
    elif (path / "model.onnx").is_file():
        return _on_disk(spec.path, path / "model.onnx", spec)
    else:
        fetched = remote.build_folder(path)
    return _on_disk(spec.path, Path(fetched.path), spec, fetched.labels)


def _engine_of(spec: ModelSpec, folder: Path) -> str:
    engine = spec.engine or engine_for(spec.path)
    if not spec.python:
        return engine
    from tightrope.runtime.backends.worker.library import find_interpreter

    return f"{engine}@{find_interpreter(spec.python, folder)}"


def _inspect(file: ModelFile, engine: str, spec: ModelSpec, folder: Path) -> Inspection:
    backend, doing = backend_class(engine), f"reading {file.label}"
    if not backend.needs_child:
        return backend.inspect_as(file, spec, folder)
    if file.path is None:
        return call_in_child(doing, backend.inspect, file)
    memo = Memo("signatures", cache.key_of(cache.stamp_of(file.path), engine, file.entry), file.label, Inspection)
    return memo.read() or memo.compute(doing, backend.inspect, file)


def resolve(name: str, spec: ModelSpec, folder: Path) -> Source:
    try:
        located = _locate(name, spec, folder)
        engine = _engine_of(spec, folder)
        inspection = _inspect(located.file, engine, spec, folder)
        for weights, least in inspection.weight_files.items():
            if not Path(weights).is_file():
                raise PipelineError(f"{located.file.label} keeps its weights in {weights}, which is missing")
            if (size := Path(weights).stat().st_size) < least:
                raise PipelineError(f"the weights file {weights} is cut off: it has {size:,} bytes of {least:,}")
    except OSError as error:
        raise PipelineError(f"cannot read {error.filename or spec.path}: {error.strerror}") from error
    signature = replace(inspection.signature, labels=located.labels or inspection.signature.labels)
    return Source(located.file, engine, signature, tuple(map(Path, inspection.weight_files)))


def content_digest(source: Source) -> str:
    if source.file.path is None:
        return hashlib.sha256(source.file.data or b"").hexdigest()
    return digest_files(source.file.label, (source.file.path, *source.weight_files))
