"""A run in which some outputs are written into arrays that the caller owns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tightrope.schemas.values import Array


def run_bound(
    session: Any, feed: Mapping[str, Array], names: Sequence[str], targets: Mapping[int, Array], options: Any
) -> list[Array]:
    """Give the outputs `names`. Those whose index is in `targets` are written into that array, and given as it."""
    binding = session.io_binding()
    try:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for index, name in enumerate(names):
            if (target := targets.get(index)) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, target.dtype, target.shape, target.ctypes.data)
        session.run_with_iobinding(binding, options)
        values = binding.get_outputs_as_ortvaluevector()
        return [targets[index] if index in targets else values[index].numpy() for index in range(len(names))]
    finally:
        del binding  # It pins the arena, and a traceback would keep it.
