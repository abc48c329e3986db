"""Replacing the pipelines of a running server.

The new ones are loaded beside the old, inside the same budget, and requests then turn to them. An old pipeline
is closed when nothing refers to it any more, so the requests and sequences that it has begun all finish on it.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from tightrope.pipeline import Pipeline
from tightrope.schemas.errors import BudgetError, TightropeError
from tightrope.serving.service import Service

Loader = Callable[[], Mapping[str, Pipeline]]

_log = logging.getLogger("tightrope")


async def reload(service: Service, load: Loader) -> None:
    """Serve what `load` gives from now on. If it fails, say why and go on as before."""
    _log.info("loading the pipelines again")
    loading: Future[Mapping[str, Pipeline]] = Future()
    loading.set_running_or_notify_cancel()
    # Not one of the loop's own threads, which it would wait for when the server stops.
    threading.Thread(target=_load_into, args=(loading, load), name="tightrope-reload", daemon=True).start()
    try:
        service.add(await asyncio.wrap_future(loading))
    except (TightropeError, OSError) as error:
        cause = service.limits.restated(error) if isinstance(error, BudgetError) else error
        _log.error("the pipelines stay as they were: %s", cause)
    else:
        _log.info("reloaded %s", ", ".join(service.served))


def _load_into(loading: Future[Mapping[str, Pipeline]], load: Loader) -> None:
    try:
        loading.set_result(load())
    except (TightropeError, OSError) as error:
        loading.set_exception(error)
    except BaseException as error:  # A pipeline's own code may raise anything, and must not end the server.
        loading.set_exception(TightropeError(f"{type(error).__name__}: {error}"))
