"""Gives a model's facts, from the cache or by preparing it in a child process."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Preparer
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.child import call_in_child, children_limited_to, room_for_child
from tightrope.schemas.errors import TightropeError
from tightrope.schemas.facts import Job, ModelFacts

_log = logging.getLogger("tightrope")


def facts_of(backend: Preparer, job: Job, digest: str) -> ModelFacts:
    """Give the job's facts, preparing it if the cache lacks them. `digest` is that of the model's contents."""
    return cached_facts(backend, job, digest) or prepare(backend, job, digest)


def cached_facts(backend: Preparer, job: Job, digest: str) -> ModelFacts | None:
    """Give the job's facts if they and its segments are in the cache, and preparing again would do no better."""
    if not backend.needs_child or job.file.data is not None:
        return None
    facts = _memo(backend, job, digest).read()
    if facts is None or not all(cache.find("segments", segment.key) for segment in facts.segments if segment.cached):
        return None
    if facts.frugal_room_bytes is not None and os.access(cache.cache_root(), os.W_OK):
        room = room_for_child()
        if room is not None and room > 2 * facts.frugal_room_bytes:
            return None
    return facts


def prepare(backend: Preparer, job: Job, digest: str, *, may_be_frugal: bool = True) -> ModelFacts:
    """Prepare the job and keep its facts. Without `may_be_frugal`, a lack of memory raises ChildOutOfMemory."""
    arguments = (type(backend), job, may_be_frugal)
    if not backend.needs_child:
        return _prepare_here(*arguments)
    doing = f"preparing {job.file.label}"
    if job.file.data is not None:
        return call_in_child(doing, _prepare_here, *arguments)
    _log.info("%s (once; it is kept in the cache)", doing)
    return _memo(backend, job, digest).compute(doing, _prepare_here, *arguments)


def prepare_together(jobs: Sequence[tuple[Backend, Job, str]], at_once: int, room: int) -> None:
    """Fill the cache from `at_once` children that share `room`. A failure is left for `prepare` to meet again."""
    waiting = deque(jobs)

    def work() -> None:
        with suppress(IndexError, TightropeError), children_limited_to(lambda: room // at_once):
            while True:
                prepare(*waiting.popleft(), may_be_frugal=False)

    # An executor would make Ctrl-C wait for the children, which end by themselves when this process does.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(at_once)]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()


def _memo(backend: Preparer, job: Job, digest: str) -> Memo[ModelFacts]:
    probes = {name: asdict(probe) for name, probe in job.probes.items()}
    cut = job.segment_bytes, job.strips_for
    key = cache.key_of(digest, job.file.entry, backend.identity(), asdict(job.settings), probes, cut)
    return Memo("models", key, job.file.label, ModelFacts)


def _prepare_here(engine: type[Preparer], job: Job, may_be_frugal: bool = True) -> ModelFacts:
    ways = engine.preparation_steps(job)
    if not ways:
        return engine.prepare(job)
    from tightrope.runtime.preparing.driver import prepare_with  # It imports onnx, which only a child should.

    return prepare_with(ways, may_be_frugal=may_be_frugal)
