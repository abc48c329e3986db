"""Models from `hf://` references and from folders of safetensors, fetched or built in a child process.

What a reference resolved to is remembered, so a later run needs neither the network nor its client. Each commit's files
have a cache entry of their own, so asking the hub again never changes the files under a running pipeline.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.memo import Memo
from tightrope.runtime.models.digests import Watch
from tightrope.schemas.errors import EngineError

HUB = "hf://"
_MODELS = "hub-models"
_log = logging.getLogger("tightrope")


@dataclass(frozen=True, slots=True)
class Fetched:
    """A file that is on this machine now, with its model's labels."""

    path: str  # Relative to the cache entry `key`, if there is one.
    labels: tuple[str, ...] = ()
    key: str = ""


def fetch_model(reference: str, *, refresh: bool = False) -> Fetched:
    """Give the ONNX file for a reference. `refresh` asks the hub again what the reference points to."""
    return _fetch(reference, cache.key_of("model", reference), _fetch_model, Watch(), refresh=refresh)


def fetch_file(reference: str) -> Path:
    """Give any one file of a repository, such as a tokenizer."""
    return Path(_fetch(reference, cache.key_of("file", reference), _fetch_file, Watch()).path)


def build_folder(folder: Path) -> Fetched:
    """Give the ONNX file for a local folder of config.json and safetensors."""
    watch = Watch([path for path in sorted(folder.iterdir()) if path.is_file()])
    return _fetch(str(folder), cache.key_of("folder", *watch.stamps.values()), _fetch_model, watch)


def _fetch(
    reference: str, key: str, fetch: Callable[[str, Watch], Fetched], watch: Watch, *, refresh: bool = False
) -> Fetched:
    memo = Memo("hub-references", key, reference, Fetched)
    if not refresh and (found := _on_disk(memo.read())):
        return found
    _log.info("fetching %s", reference)
    if found := _on_disk(memo.compute(f"fetching {reference}", fetch, reference, watch)):
        return found
    raise EngineError(f"the hub's cache was cleared while {reference} was being fetched; run it again")


def _on_disk(fetched: Fetched | None) -> Fetched | None:
    """Give it with its full path, and hold its cache entry. Give None if its file has gone."""
    if fetched is None:
        return None
    if not fetched.key:
        return fetched if Path(fetched.path).is_file() else None
    folder = cache.find(_MODELS, fetched.key)
    return replace(fetched, path=str(folder / fetched.path)) if folder else None


def _fetch_file(reference: str, watch: Watch) -> Fetched:
    from tightrope.runtime.models import hub

    return Fetched(str(hub.fetch_file(reference)))


def _fetch_model(reference: str, watch: Watch) -> Fetched:
    from tightrope.runtime.models import hub

    with cache.scratch_folder(_MODELS) as scratch:
        with watch.reading():
            if reference.startswith(HUB):
                model = hub.fetch_model(reference, scratch)
            else:
                model = hub.build_local(Path(reference), scratch)
        if not model.path.is_relative_to(scratch):
            return Fetched(str(model.path), model.labels)  # The hub's own cache names it by its contents.
        key = cache.key_of(reference, model.commit, *watch.stamps.values())
        with cache.building(_MODELS, key, reference) as draft:
            if draft:
                for path in scratch.iterdir():
                    path.rename(draft / path.name)
        return Fetched(str(model.path.relative_to(scratch)), model.labels, key)
