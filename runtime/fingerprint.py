"""A pipeline's fingerprint. Jobs resume by it, so it must stay the same from one release to the next."""

from __future__ import annotations

from typing import Any

from tightrope.runtime import cache
from tightrope.runtime.build_graph import documents_in
from tightrope.runtime.graph.steps import Graph
from tightrope.schemas.document import Document
from tightrope.schemas.spec import PipelineSpec

# These do not change the answers. A model counts by its digest, wherever its file is.
_LEFT_OUT: dict[str, Any] = {"memory": True, "devices": True, "models": {"__all__": {"path", "data", "variant"}}}


def fingerprint_of(document: Document, graph: Graph) -> str:
    """Give text that changes when the answers might: with the pipeline, its files, its models or their precision."""
    precisions = {model: facts.precision for model, facts in graph.facts.items()}
    return cache.key_of(*content_of(document, graph), graph.digests, precisions)


def content_of(document: Document, graph: Graph) -> tuple[object, object]:
    """Give what the pipeline and its includes state, and the digests of the files that they name besides models."""
    specs = [_stated_in(part.spec) for part in documents_in(document)]
    return specs, [cache.digest_of(path) for path in graph.files if path.is_file()]


def _stated_in(spec: PipelineSpec) -> object:
    """Leave defaults out, so that the new keys of a later release do not change the fingerprint."""
    return list(spec.nodes), spec.model_dump(exclude=_LEFT_OUT, exclude_defaults=True, by_alias=True)
