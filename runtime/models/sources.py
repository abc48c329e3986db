"""Finds the model that a spec names, reads its signature, and takes a snapshot of its files."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.backends.registry import DEFAULT_ENGINE, backend_class, engine_for, is_built_in
from tightrope.runtime.memo import Memo
from tightrope.runtime.models import remote
from tightrope.runtime.models.digests import FileChanged, Watch, digest_files, file_digests
from tightrope.runtime.models.snapshots import snapshot_of
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import PipelineError, did_you_mean
from tightrope.schemas.facts import Inspection, ModelFile, Source
from tightrope.schemas.spec import ModelSpec

_RETRIES = 3


@dataclass(frozen=True, slots=True)
class _Located:
    file: ModelFile
    labels: tuple[str, ...] = ()
    can_change: bool = False  # It is the user's own file, and not one in a cache.


def resolve(name: str, spec: ModelSpec, folder: Path, *, snapshot: bool = False) -> Source:
    """Find and inspect a model, starting again if its files change meanwhile.

    A model that is to run needs `snapshot`, which reads its weights: the source then has a digest, and files that
    will never change.
    """
    try:
        for retry in range(_RETRIES):
            with suppress(FileChanged):
                return _resolve_once(name, spec, folder, snapshot=snapshot, reread=retry > 0)
        return _resolve_once(name, spec, folder, snapshot=snapshot, reread=True)
    except OSError as error:
        raise PipelineError(f"cannot read {error.filename or spec.path}: {error.strerror}") from error


def content_digest(source: Source) -> str:
    """Give the digest of a model and its weight files. Pipelines' fingerprints are made from it."""
    if source.digest:
        return source.digest
    if source.file.path is None:
        return hashlib.sha256(source.file.data or b"").hexdigest()
    return digest_files(source.file.label, (source.file.path, *source.weight_files))


def find_file(name: str, folder: Path) -> Path:
    """Find a file that a pipeline names, relative to the pipeline's folder or on the hub."""
    if name.startswith(remote.HUB):
        return remote.fetch_file(name)
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises where there is no home folder)
    if not path.exists():
        raise PipelineError(f"there is no file {path}{_hint_for_missing(name, path)}")
    return path


def _hint_for_missing(name: str, path: Path) -> str:
    neighbours = [neighbour.name for neighbour in path.parent.iterdir()] if path.parent.is_dir() else []
    if get_close_matches(path.name, neighbours, n=1):
        return did_you_mean(path.name, neighbours)
    is_like_a_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not neighbours
    if is_like_a_repository and not re.search(r"\.(onnx|ort|xml|txt|json|npy|py)$", name):
        return f"; if it is on the hub, write {remote.HUB}{name}"
    return ""


def _resolve_once(name: str, spec: ModelSpec, folder: Path, *, snapshot: bool, reread: bool) -> Source:
    located = _locate(name, spec, folder)
    file, engine = located.file, _engine_of(spec, folder)
    watch = Watch([file.path] if file.path and located.can_change else [])
    with watch.reading():
        inspection = _inspect(file, engine, spec, folder, watch)
        _require_weight_files(file, inspection)
        signature = replace(inspection.signature, labels=located.labels or inspection.signature.labels)
        signature = replace(signature, location=str(file.path) if located.can_change else spec.path or "")
        source = Source(file, engine, signature, tuple(map(Path, inspection.weight_files)))
        if not snapshot:
            return source
        # Another engine may read files beside the model that it does not declare, and a snapshot would lack them.
        if not (file.path and located.can_change and is_built_in(engine)):
            return replace(source, digest=content_digest(source))
        declared = [file.path, *source.weight_files]
        paths = [*declared, *_undeclared_files(file, engine, folder, watch)]
        watch.add(paths)
        digests = file_digests(file.label, paths, reread=reread)
        return snapshot_of(replace(source, digest=cache.key_of(*digests[: len(declared)])), paths, digests)


def _locate(name: str, spec: ModelSpec, folder: Path) -> _Located:
    if spec.data is not None:
        return _Located(_file_for_bytes(f"model {name!r}", spec.data, spec))
    if not spec.path:
        raise PipelineError(f"this model has no file yet; give one, as in --set models.{name}=FILE")
    label = spec.path

    def on_disk(path: Path) -> ModelFile:
        return ModelFile(label, path, path.parent, entry=spec.entry)

    if spec.path.startswith(remote.HUB):
        fetched = remote.fetch_model(spec.path)
        return _Located(on_disk(Path(fetched.path)), fetched.labels)
    path = find_file(spec.path, folder)
    if not path.is_dir():
        return _Located(on_disk(path), can_change=True)
    if (path / "model.onnx").is_file():
        return _Located(on_disk(path / "model.onnx"), can_change=True)
    built = remote.build_folder(path)
    return _Located(on_disk(Path(built.path)), built.labels)


def resolve_cached(label: str, path: Path) -> Source:
    """Inspect an ONNX model that is in the cache already, and so needs no snapshot."""
    file = ModelFile(label, path, path.parent)
    inspection = _inspect(file, DEFAULT_ENGINE, ModelSpec(), path.parent, Watch())
    source = Source(file, DEFAULT_ENGINE, inspection.signature, tuple(map(Path, inspection.weight_files)))
    return replace(source, digest=content_digest(source))


def _file_for_bytes(label: str, data: bytes, spec: ModelSpec) -> ModelFile:
    if not spec.cache:
        return ModelFile(label, data=data, entry=spec.entry)
    key = hashlib.sha256(data).hexdigest()[:32]
    with cache.building("bytes", key, label) as draft:
        if draft:
            (draft / "model").write_bytes(data)
    return ModelFile(label, cache.folder_of("bytes", key) / "model", entry=spec.entry)


def _engine_of(spec: ModelSpec, folder: Path) -> str:
    engine = spec.engine or engine_for(spec.path)
    if not spec.python:
        return engine
    from tightrope.runtime.backends.worker.library import find_interpreter

    return f"{engine}@{find_interpreter(spec.python, folder)}"


def _inspect(file: ModelFile, engine: str, spec: ModelSpec, folder: Path, watch: Watch) -> Inspection:
    backend, doing = backend_class(engine), f"reading {file.label}"
    if not backend.needs_child:
        return backend.inspect_as(file, spec, folder)
    if file.path is None:
        return call_in_child(doing, backend.inspect, file)
    stamp = watch.stamps.get(file.path) or cache.stamp_of(file.path)
    memo = Memo("signatures", cache.key_of(stamp, engine, file.entry), file.label, Inspection)
    return memo.read() or memo.compute(doing, _inspect_unchanged, backend.inspect, file, watch)


def _inspect_unchanged(inspect: Callable[[ModelFile], Inspection], file: ModelFile, watch: Watch) -> Inspection:
    with watch.reading():
        return inspect(file)


def _require_weight_files(file: ModelFile, inspection: Inspection) -> None:
    for name, least_bytes in inspection.weight_files.items():
        if not Path(name).is_file():
            raise PipelineError(f"{file.label} keeps its weights in {name}, which is missing")
        if (size := Path(name).stat().st_size) < least_bytes:
            raise PipelineError(f"the weights file {name} is cut off: it has {size:,} bytes of {least_bytes:,}")


def _undeclared_files(file: ModelFile, engine: str, folder: Path, watch: Watch) -> list[Path]:
    """Give the files that an engine in a worker reads beside the model. It does not say which, but the format does."""
    assert file.path
    path, suffix = file.path, file.path.suffix.lower()
    if backend_class(engine).needs_child or suffix in (".om", ".hbm", ".ms"):
        return []
    if suffix == ".xml":
        return [path.with_suffix(".bin")] if path.with_suffix(".bin").is_file() else []
    if suffix == ".mindir":
        variables = path.with_name(path.stem.removesuffix("_graph") + "_variables")
        return sorted(part for part in variables.rglob("*") if part.is_file())
    try:
        return list(map(Path, _inspect(file, DEFAULT_ENGINE, ModelSpec(), folder, watch).weight_files))
    except PipelineError:  # It is not ONNX, though the engine has read it.
        return []
