"""`hf://` references. What one resolved to is remembered, so a later run needs neither the network nor its client."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.memo import Memo, write_answer
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.errors import EngineError

HUB = "hf://"
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class Fetched:
    path: str  # Absolute, or relative to the cache entry.
    labels: tuple[str, ...] = ()


def _fetch_into_cache(memo: Memo[Fetched], reference: str, replace: bool) -> None:
    from tightrope.runtime.models import hub

    with cache.building(memo.kind, memo.key, memo.label, replace=replace) as folder:
        if folder is None:
            return
        if memo.kind == "hub-files":
            write_answer(folder, Fetched(str(hub.fetch_file(reference))))
            return
        is_remote = reference.startswith(HUB)
        model = hub.fetch_model(reference, folder) if is_remote else hub.build_local(Path(reference), folder)
        path = model.path.relative_to(folder) if model.path.is_relative_to(folder) else model.path
        write_answer(folder, Fetched(str(path), model.labels))


def _fetch(kind: str, reference: str, version: object, refresh: bool) -> Fetched:
    memo = Memo(kind, cache.key_of(reference, version), reference, Fetched)
    folder = cache.folder_of(memo.kind, memo.key)
    known = memo.read()
    if refresh or known is None or not (folder / known.path).is_file():
        _log.info("fetching %s", reference)
        call_in_child(f"fetching {reference}", _fetch_into_cache, memo, reference, known is not None)
        if (known := memo.read()) is None:
            raise EngineError(f"the cache was cleared while {reference} was being fetched; run it again")
    return Fetched(str(folder / known.path), known.labels)


def fetch_model(reference: str, *, refresh: bool = False) -> Fetched:
    return _fetch("hub-models", reference, None, refresh)


def fetch_file(reference: str) -> Path:
    return Path(_fetch("hub-files", reference, None, refresh=False).path)


def build_folder(folder: Path) -> Fetched:
    """ONNX for a local folder of config.json and safetensors."""
    version = [cache.stamp_of(each) for each in sorted(folder.iterdir()) if each.is_file()]
    return _fetch("hub-models", str(folder), version, refresh=False)
