"""Turns a piece into files whose weights onnxruntime maps, ready packed, and proves that they reopen."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from tightrope.runtime.backends.base import WorkExceeded
from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.ort.cpu.arena import ARENA
from tightrope.runtime.backends.ort.cpu.model import CpuModel, Recipe
from tightrope.runtime.backends.ort.engine import UNPACKED, cpu_session, run_options, saving_options
from tightrope.runtime.backends.ort.rewrites.segment_boundaries import taking_blocked
from tightrope.runtime.backends.ort.rewrites.tuning import Tuning, agree, edit
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.pieces import Piece
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Settings
from tightrope.schemas.units import KiB, MiB
from tightrope.schemas.values import Array

STRAY_BYTES = 16 * KiB  # What a session may keep in the arena.


def _save_optimised(
    source: Path, folder: Path, settings: Settings, feed: Sequence[Array] | None, *, packed: bool
) -> list[Array] | None:
    """Gives the outputs of the session that did the optimising, if the probe can run."""
    entries = {**settings.options, "session.save_external_prepacked_constant_initializers": packed}
    session = cpu_session(str(source), saving_options(settings.optimize, entries, folder / MODEL_FILE, WEIGHTS_FILE))
    if feed is None:
        return None
    try:
        inputs = {each.name: value for each, value in zip(session.get_inputs(), feed, strict=True)}
        return list(session.run(None, inputs, run_options()))
    except Exception:
        return None


def _reopens(model: CpuModel, feed: Sequence[Array] | None, expected: list[Array] | None, *, steady: bool) -> bool:
    try:
        with closing(model):
            model.load()
            if feed is None or expected is None:
                return True
            pairs = zip(model.run(feed, NoBudgetCaller()), expected, strict=True)
            numbers = ((a, b) for a, b in pairs if not b.dtype.hasobject)
            return not steady or all(np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in numbers)
    except (EngineError, ValueError):
        return False


def with_arena_checked(source: Path | bytes, recipe: Recipe, settings: Settings) -> Recipe:
    """Some quantised kernels pack their weights into the arena, where they could never be unloaded."""
    ARENA.grant(None, STRAY_BYTES)
    try:
        with closing(CpuModel(source, replace(recipe, in_arena=True), 1, settings.options)) as model:
            model.load()
    except WorkExceeded:
        return replace(recipe, in_arena=False)
    return replace(recipe, in_arena=True)


def _tuned(
    source: Path, folder: Path, settings: Settings, feed: Sequence[Array], tuning: Tuning
) -> tuple[int, ...] | None:
    """Leaves it in `folder`, optimised and edited, and gives its blocked outputs; None if that came to nothing."""
    unpacked = replace(settings, options={**settings.options, **UNPACKED})
    try:
        expected = _save_optimised(source, folder, unpacked, feed, packed=False)
        trim_heap()
        if expected is None or (blocked := edit(folder, tuning)) is None:
            return None
        trim_heap()
        with closing(CpuModel(folder, Recipe(in_arena=False), 1, unpacked.options)) as model:
            model.load()
            return blocked if agree(model.run(feed, NoBudgetCaller()), expected, blocked) else None
    except Exception:  # The blocked layout is onnxruntime's own affair, and a later version may change it.
        return None
    finally:
        trim_heap()


def optimise(piece: Piece, folder: Path, settings: Settings, feed: Sequence[Array] | None, tuning: Tuning) -> Recipe:
    plain, tuned = folder / "plain", folder / "tuned"
    plain.mkdir()
    tuned.mkdir()
    if tuning.blocked_inputs:
        piece = replace(piece, model=taking_blocked(piece.model, tuning.blocked_inputs))
    source = piece.write(plain)
    blocked = None if feed is None or tuning == Tuning() else _tuned(source, tuned, settings, feed, tuning)
    shutil.rmtree(tuned if blocked is None else plain)
    if blocked is not None:
        source, settings = tuned / MODEL_FILE, replace(settings, optimize="none")
    return replace(_packed(piece, source, folder, settings, feed), blocked_outputs=blocked or ())


def _packed(piece: Piece, source: Path, folder: Path, settings: Settings, feed: Sequence[Array] | None) -> Recipe:
    for packed in (True, False):
        recipe = Recipe(in_arena=False, note="" if packed else "onnxruntime cannot reopen its packed weights")
        try:
            expected = _save_optimised(source, folder, settings, feed, packed=packed)
        except Exception:
            if shutil.disk_usage(folder).free < MiB:
                raise OSError("No space left on device") from None
            continue
        finally:
            trim_heap(sum(piece.weights.values()))
        if _reopens(CpuModel(folder, recipe, 1, settings.options), feed, expected, steady=not piece.is_random):
            break
    else:
        recipe = Recipe(settings.optimize, note="onnxruntime cannot save it optimised")
        for file in source.parent.iterdir():
            file.replace(folder / file.name)
    shutil.rmtree(source.parent)
    return with_arena_checked(folder, recipe, settings)
