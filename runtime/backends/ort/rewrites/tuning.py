"""Edits to a graph that onnxruntime has optimised. They are kept only if it then gives the same answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tightrope.runtime.backends.ort.rewrites.products import convolve_products, wide_inputs
from tightrope.runtime.backends.ort.rewrites.segment_boundaries import leave_blocked, read_blocked
from tightrope.runtime.cache import MODEL_FILE, WEIGHTS_FILE
from tightrope.runtime.onnx.pieces import Piece
from tightrope.schemas.facts import Settings
from tightrope.schemas.values import Array

EDITS = {"segment_boundaries", "products"}  # Those that are tried. benchmarks/rewrites.py measures each alone.
_ROUNDING = 1e-4  # Of the largest value.


@dataclass(frozen=True, slots=True)
class Tuning:
    """A tuning lists the edits to try on one segment. Numbers are positions among its inputs or outputs."""

    blocked_inputs: tuple[int, ...] = ()  # They arrive blocked, whether or not the other edits work.
    inner_outputs: tuple[int, ...] = ()  # Only later segments read them.
    product_inputs: tuple[str, ...] = ()


def tuning_for(
    piece: Piece, settings: Settings, feed: Sequence[Array] | None, blocked: Sequence[int], inner: Sequence[int]
) -> Tuning:
    """Choose a piece's edits. Those that are optional need a `feed` to be checked on, and steady answers."""
    if settings.optimize != "all" or feed is None or piece.is_random:
        return Tuning(tuple(blocked))
    has_maps = blocked or any(node.op_type == "Conv" for node in piece.model.graph.node)
    return Tuning(
        tuple(blocked),
        tuple(inner) if has_maps and "segment_boundaries" in EDITS else (),
        wide_inputs(piece.model) if "products" in EDITS else (),
    )


def edit(folder: Path, tuning: Tuning) -> tuple[int, ...] | None:
    """Edit the optimised model in `folder`. Give the outputs that are now blocked, or None if nothing changed."""
    model = onnx.load(folder / MODEL_FILE, load_external_data=False)
    read_blocked(model, tuning.blocked_inputs)
    blocked = leave_blocked(model, tuning.inner_outputs)
    has_products = convolve_products(model, tuning.product_inputs, folder / WEIGHTS_FILE)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    return blocked if blocked or tuning.blocked_inputs or has_products else None


def agree(outputs: Sequence[Array], expected: Sequence[Array], blocked: Sequence[int]) -> bool:
    """Say whether outputs agree as closely as sums in another order do.

    A blocked tensor holds the same values in other places, so it is compared sorted.
    """
    for index, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if wanted.dtype.hasobject:
            if not np.array_equal(got, wanted):
                return False
            continue
        if index in blocked:
            got, wanted = np.sort(got, axis=None), np.sort(wanted, axis=None)
        slack = _ROUNDING * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=0, atol=slack, equal_nan=True):
            return False
    return True
