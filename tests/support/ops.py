"""Calling an op with no runtime around it."""

import tracemalloc

from tightrope.nodes.base import Context
from tightrope.schemas.signature import Signature


def bound(op, folder=None, **model):
    """`model` holds the upstream model's labels or metadata."""
    return op.bind(Context(lambda name: folder / name, {}, Signature({}, {}, **model) if model else None))


def allocated(call, *values):
    """The peak of what Python and numpy allocate during the call, its result included."""
    tracemalloc.start()
    try:
        call(*values)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
