"""Finds a model's facts by loading and running it in a worker of its own."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tightrope.runtime.backends.measuring import example_inputs, guess_note
from tightrope.runtime.backends.worker.driver import Description, Footprint, Spec
from tightrope.runtime.backends.worker.link import WorkerLink
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import ModelFacts, Probe, Segment
from tightrope.schemas.types import TensorType
from tightrope.schemas.units import KiB, MiB

_ROUNDS = 2  # A second load can take more than the first, in a heap that has been used.
_HEADROOM_BYTES = 3 * MiB  # For what a worker gathers as it runs.
_OWN_CODE_BYTES = 3 * MiB  # Of the library's pages that a model touches, those that another model does not.
_SESSION_BYTES = 256 * KiB
_UNMEASURED_WORK = 16 * MiB


@dataclass(frozen=True, slots=True)
class _Reading:
    private: int  # Resident, apart from the shared tensors.
    heap: int
    peak: int  # Since the last reading.


def _read(pid: int) -> _Reading:
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    sizes = {words[0]: int(words[1]) * KiB for words in lines if words[-1] == "kB"}
    with suppress(OSError):  # Without the reset, peaks are too high, which is the safe side.
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    resident = sizes["VmRSS:"]  # gVisor has no other figure.
    return _Reading(resident - sizes.get("RssShmem:", 0), sizes.get("RssAnon:", 0), sizes.get("VmHWM:", resident))


@dataclass(slots=True)
class WorkerRun:
    """What was seen of a worker as it loaded and ran a model. Each size is the most seen in any round."""

    description: Description = field(default_factory=lambda: Description({}, {}))
    footprint: Footprint | None = None
    outputs: dict[str, TensorType] = field(default_factory=dict)
    failure: str = ""
    seconds: float = 0.0
    started: int = 0  # The worker's bytes before any model.
    idle: int = 0  # Its bytes once the model was unloaded.
    held: int = 0  # What the loaded model added.
    opening: int = 0  # What loading took besides, for a moment.
    running: int = 0  # What a run took besides.


def measure_in_worker(link: WorkerLink, spec: Spec, probes: Mapping[str, Probe], on_host: bool) -> WorkerRun:
    """Load, run and unload the model, reading the worker's memory between those steps."""
    feed, started = example_inputs(probes), _read(link.pid)
    seen = WorkerRun(started=started.private)
    for _ in range(_ROUNDS if on_host else 1):
        session = link.call("load", spec)
        loaded = _read(link.pid)
        seen.description = link.call("ask_session", session, "describe")
        names = list(seen.description.outputs)
        _read(link.pid)
        try:
            began = time.perf_counter()
            outputs = link.call("run", session, feed, names, False)
            seen.seconds = time.perf_counter() - began
            seen.outputs = {
                name: TensorType(array.dtype.name, array.shape) for name, array in zip(names, outputs, strict=True)
            }
        except EngineError as error:
            if not link.is_alive:
                raise
            seen.failure = str(error).partition("\n")[0]
        ran = _read(link.pid)
        seen.footprint = link.call("ask_session", session, "footprint")
        link.call("unload", session)
        link.channel.release_pages()
        idle = _read(link.pid)
        # Heap that an engine keeps after unloading may be kept for each model, so it counts with the weights too.
        held = max(loaded.private, ran.private) - idle.private + max(0, idle.heap - started.heap)
        seen.held, seen.idle = max(seen.held, held), max(seen.idle, idle.private)
        seen.opening = max(seen.opening, loaded.peak - loaded.private)
        seen.running = max(seen.running, ran.peak - max(loaded.private, idle.private))
    return seen


def facts_from(
    seen: WorkerRun, key: str, probes: Mapping[str, Probe], footprint: Footprint | None, in_worker: bool
) -> ModelFacts:
    """Turn what was seen into facts. `footprint` is None for a model on the host."""
    fed = sum(probe.type.nbytes for probe in probes.values())
    made = sum(kind.nbytes for kind in seen.outputs.values())
    # Shared pages are resident in both processes. The worker's side is in what was measured.
    running = seen.running * 9 // 8 + _SESSION_BYTES + (fed + made if in_worker else 0)
    held = seen.held + seen.held // 32 + _SESSION_BYTES
    engine = seen.idle + _HEADROOM_BYTES if in_worker else max(0, seen.idle - seen.started)
    own_code = min(_OWN_CODE_BYTES, max(0, seen.idle - seen.started))
    note = footprint.note if footprint else ""
    if footprint is None and seen.failure:
        note = guess_note(seen.failure)
        running = max(running, _UNMEASURED_WORK)
    segment = Segment(
        key,
        tuple(seen.description.inputs),
        tuple(seen.description.outputs),
        weight_bytes=footprint.weight_bytes if footprint else held,
        fixed_bytes=own_code + (held if footprint else 0),
        open_bytes=seen.opening * 9 // 8 + MiB,
        scratch_bytes=footprint.scratch_bytes if footprint else 0,
        carry_bytes=made,
        cached=False,
    )
    return ModelFacts(
        (segment,),
        work_bytes=footprint.work_bytes if footprint else running,
        probe_bytes=0 if footprint and footprint.is_fixed else fed,
        outputs=seen.outputs,
        engine_bytes=engine + (running if footprint else 0),
        seconds=seen.seconds,
        notes=(note,) if note else (),
    )
