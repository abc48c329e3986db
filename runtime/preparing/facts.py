"""A model's facts, from the cache or from a child process."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.child import call_in_child, children_limited_to
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.facts import Job, ModelFacts

_log = logging.getLogger("tightrope")


def _memo(backend: Backend, job: Job, digest: str) -> Memo[ModelFacts]:
    asked = (asdict(job.settings), {name: asdict(probe) for name, probe in job.probes.items()}, job.segment_bytes)
    key = cache.key_of(digest, job.file.entry, backend.identity(), *asked)
    return Memo("models", key, job.file.label, ModelFacts)


def cached_facts(backend: Backend, job: Job, digest: str) -> ModelFacts | None:
    facts = _memo(backend, job, digest).read() if backend.needs_child and job.file.data is None else None
    if facts and all(cache.find("segments", segment.key) for segment in facts.segments if segment.cached):
        return facts
    return None


def prepare(backend: Backend, job: Job, digest: str) -> ModelFacts:
    if not backend.needs_child:
        return _prepare_here(type(backend), job)
    doing = f"preparing {job.file.label}"
    if job.file.data is not None:
        return call_in_child(doing, _prepare_here, type(backend), job)
    _log.info("%s (once; it is kept in the cache)", doing)
    return _memo(backend, job, digest).compute(doing, _prepare_here, type(backend), job)


def _prepare_here(engine: type[Backend], job: Job) -> ModelFacts:
    ways = engine.preparation_steps(job)
    if not ways:
        return engine.prepare(job)
    from tightrope.runtime.preparing.driver import prepare_with  # It imports onnx, which only a child should.

    return prepare_with(ways)


def facts_of(backend: Backend, job: Job, digest: str) -> ModelFacts:
    return cached_facts(backend, job, digest) or prepare(backend, job, digest)


def prepare_together(jobs: Sequence[tuple[Backend, Job, str]], at_once: int, room: int) -> None:
    """Only fills the cache. A failure is left for `prepare` to meet again, and report in its place."""
    waiting = deque(jobs)

    def work() -> None:
        with suppress(IndexError, TightropeError), children_limited_to(lambda: room // at_once):
            while True:
                prepare(*waiting.popleft())

    # An executor would make Ctrl-C wait for the children, which end by themselves when this process does.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(at_once)]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
