"""Copies of models' files in the cache, named by their contents.

A model is read several times: to prepare it whole and cut, to quantise it, and by some engines at every load. Its owner
may rename another file over it or rewrite it in place at any time, and only a copy survives both. So a pipeline reads
its models from snapshots, and what is cached under a digest always came from the bytes that have that digest.
"""

from __future__ import annotations

import errno
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tightrope.runtime import cache
from tightrope.runtime.models.digests import FileChanged
from tightrope.runtime.system.child import call_in_child
from tightrope.schemas.facts import Source

_KIND = "snapshots"
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


def snapshot_of(source: Source, paths: Sequence[Path], digests: Sequence[str]) -> Source:
    """Give the source as it is in its snapshot. `paths` are all its files, and `digests` what they must hold."""
    assert source.file.path
    origin = source.file.path.parent
    files = {path.relative_to(origin).as_posix(): digest for path, digest in zip(paths, digests, strict=True)}
    key = cache.key_of(files)
    # Once the child has ended, nothing holds the entry until it is found here.
    while (entry := cache.find(_KIND, key)) is None:
        try:
            call_in_child(f"copying {source.file.label}", _copy, origin, files, key, source.file.label)
        except cache.CacheError as error:
            if isinstance(error, cache.NoCacheFolder) or error.args[0].errno in _READ_ONLY:
                return source  # Nothing can be cached, so nothing can be cached under the wrong digest.
            raise
    folder = entry / "files"
    return replace(
        source,
        file=replace(source.file, path=folder / source.file.path.name, weights_folder=folder),
        weight_files=tuple(folder / path.relative_to(origin) for path in source.weight_files),
    )


def _copy(origin: Path, files: Mapping[str, str], key: str, label: str) -> None:
    with cache.building(_KIND, key, label) as draft:
        if draft is None:
            return
        for name, digest in files.items():
            copy = draft / "files" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin / name, copy)
            if cache.digest_of(copy) != digest:
                raise FileChanged.of(origin / name)
