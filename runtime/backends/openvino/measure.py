"""What a compiled segment really takes, with all its streams at work."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from tightrope.runtime.backends.measuring import NoBudgetCaller, peak_growth
from tightrope.runtime.backends.openvino.model import CompiledModel
from tightrope.runtime.system.memory import resident_bytes, status_bytes, trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.units import KiB
from tightrope.schemas.values import Array

_MODEL_BYTES = 256 * KiB
_ROUNDS = 2  # A stream takes its buffers on its first run, and which stream gets a run is up to chance.


@dataclass(frozen=True, slots=True)
class Footprint:
    loaded_bytes: int  # With every stream's buffers, which stay between runs.
    open_bytes: int
    run_bytes: int  # What the first runs added to the heap. Pages of the weights file do not grow with the input.
    seconds: float
    outputs: list[Array] | None
    failure: str  # Why there are no outputs.


def footprint(model: CompiledModel, feed: Sequence[Array] | None, streams: int) -> Footprint:
    outputs, seconds, failure = None, 0.0, ""
    trim_heap()
    with closing(model):
        with peak_growth() as growth:
            before = resident_bytes()
            model.load()
            opened = status_bytes("RssAnon")
            if feed is not None:
                try:
                    with ThreadPoolExecutor(streams) as lanes:
                        list(lanes.map(lambda _: len(model.run(feed, NoBudgetCaller())), range(_ROUNDS * streams)))
                    started = time.perf_counter()
                    outputs = model.run(feed, NoBudgetCaller())
                    seconds = time.perf_counter() - started
                except EngineError as error:
                    failure = str(error)
        loaded, run_bytes = resident_bytes(), max(0, status_bytes("RssAnon") - opened)
    own = max(0, loaded - resident_bytes())
    opening = max(0, before + growth() - loaded)
    return Footprint(own + own // 16 + _MODEL_BYTES, opening, run_bytes, seconds, outputs, failure)
