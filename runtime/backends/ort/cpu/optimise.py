"""Turns a piece into files whose weights onnxruntime maps, ready packed, and proves that they reopen.

Most failures here only mean that a plainer form is kept. Running out of memory is passed on instead: it says nothing of
the model, and what came of it must not be cached as the best that can be done.
"""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from tightrope.runtime.backends.measuring import NoBudgetCaller
from tightrope.runtime.backends.ort.cpu.model import CpuModel, CpuRecipe
from tightrope.runtime.backends.ort.engine import UNPACKED, cpu_session, run_options, saving_options
from tightrope.runtime.backends.ort.rewrites.segment_boundaries import taking_blocked
from tightrope.runtime.backends.ort.rewrites.tuning import Tuning, agree, edit
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.pieces import Piece
from tightrope.runtime.system.child import is_out_of_memory
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Settings
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array


def optimise(piece: Piece, folder: Path, settings: Settings, feed: Sequence[Array] | None, tuning: Tuning) -> CpuRecipe:
    """Write the fastest form of the piece that gives the right answers on `feed`, and say how to open it."""
    plain, tuned = folder / "plain", folder / "tuned"
    plain.mkdir()
    tuned.mkdir()
    source = _reading_its_inputs(piece, tuning).write(plain)
    blocked = None
    if feed is not None and tuning != Tuning():
        blocked = _write_tuned(source, tuned, settings, feed, tuning)
    if blocked is None:
        shutil.rmtree(tuned)
        return _write_packed(piece, source, folder, settings, feed)
    shutil.rmtree(plain)
    recipe = _write_packed(piece, tuned / MODEL_FILE, folder, replace(settings, optimize="none"), feed)
    return replace(recipe, blocked_outputs=blocked)


def write_unoptimised(piece: Piece, folder: Path, tuning: Tuning) -> CpuRecipe:
    """Write the piece as it is. That takes no memory, and its weights are then mapped without a copy."""
    _reading_its_inputs(piece, tuning).write(folder)
    return CpuRecipe(packs_weights=False)


def _reading_its_inputs(piece: Piece, tuning: Tuning) -> Piece:
    """Make the piece take, in the blocked layout, the inputs that earlier segments leave in it."""
    if not tuning.blocked_inputs:
        return piece
    return replace(piece, model=taking_blocked(piece.model, tuning.blocked_inputs))


def _pass_on_lack_of_memory(error: Exception) -> None:
    if is_out_of_memory(error):
        raise MemoryError from None


def _save_optimised(
    source: Path, folder: Path, settings: Settings, feed: Sequence[Array] | None, *, packed: bool
) -> list[Array] | None:
    """Save the optimised model, and give the outputs of the session that optimised it, or None if it did not run."""
    entries = {**settings.options, "session.save_external_prepacked_constant_initializers": packed}
    session = cpu_session(str(source), saving_options(settings.optimize, entries, folder / MODEL_FILE, WEIGHTS_FILE))
    if feed is None:
        return None
    try:
        inputs = {value.name: array for value, array in zip(session.get_inputs(), feed, strict=True)}
        return list(session.run(None, inputs, run_options()))
    except Exception:  # The inputs are made up, and may be refused or too large.
        return None


def _write_tuned(
    source: Path, folder: Path, settings: Settings, feed: Sequence[Array], tuning: Tuning
) -> tuple[int, ...] | None:
    """Save the model optimised and edited, and give its blocked outputs, or None if the edits came to nothing."""
    unpacked = replace(settings, options={**settings.options, **UNPACKED})
    try:
        expected = _save_optimised(source, folder, unpacked, feed, packed=False)
        trim_heap()
        blocked = None if expected is None else edit(folder, tuning)
        if expected is None or blocked is None:
            return None
        trim_heap()
        with closing(CpuModel(folder, CpuRecipe(), 1, unpacked.options, in_arena=False)) as model:
            return blocked if agree(model.run(feed, NoBudgetCaller()), expected, blocked) else None
    except Exception as error:  # The blocked layout is onnxruntime's own affair, and a later version may change it.
        _pass_on_lack_of_memory(error)
        return None
    finally:
        trim_heap()


def _write_packed(
    piece: Piece, source: Path, folder: Path, settings: Settings, feed: Sequence[Array] | None
) -> CpuRecipe:
    """Save the model with its weights packed, or failing that unpacked, or failing that as it is."""
    for packed in (True, False):
        recipe = CpuRecipe(note="" if packed else "onnxruntime cannot reopen its packed weights")
        try:
            expected = _save_optimised(source, folder, settings, feed, packed=packed)
        except Exception as error:
            _pass_on_lack_of_memory(error)
            if shutil.disk_usage(folder).free < MiB:
                raise OSError("No space left on device") from None
            continue
        finally:
            trim_heap(sum(piece.weights.values()))
        model = CpuModel(folder, recipe, 1, settings.options, in_arena=False)
        if _reopens(model, feed, expected, is_repeatable=not piece.is_random):
            break
    else:
        recipe = CpuRecipe(settings.optimize, note="onnxruntime cannot save it optimised")
        for file in source.parent.iterdir():
            file.replace(folder / file.name)
    shutil.rmtree(source.parent)
    return recipe


def _reopens(
    model: CpuModel, feed: Sequence[Array] | None, expected: list[Array] | None, *, is_repeatable: bool
) -> bool:
    try:
        with closing(model):
            model.load()
            if feed is None or expected is None:
                return True
            outputs = model.run(feed, NoBudgetCaller())
        pairs = zip(outputs, expected, strict=True)
        return not is_repeatable or all(_are_close(got, wanted) for got, wanted in pairs)
    except (EngineError, ValueError) as error:
        _pass_on_lack_of_memory(error)
        return False


def _are_close(got: Array, wanted: Array) -> bool:
    # They are nearly always equal, and finding that takes far less memory.
    if np.array_equal(got, wanted):
        return True
    return not wanted.dtype.hasobject and np.allclose(got, wanted, rtol=1e-4, atol=1e-6, equal_nan=True)
