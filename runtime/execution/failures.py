"""Turns whatever stopped an item into the error that its caller gets."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Mapping
from contextlib import suppress

from tightrope.nodes.base import Op
from tightrope.runtime.execution.loaded import BoundPlan
from tightrope.runtime.graph.plan import RESERVED
from tightrope.runtime.memory.claim import Shortage
from tightrope.runtime.memory.manager import MemoryManager
from tightrope.runtime.planning.refusals import item_need, item_refusal
from tightrope.schemas.errors import BudgetError, EngineError, InputError, TightropeError

_log = logging.getLogger("tightrope")


def item_error(node: str, error: BaseException, op: Op | None = None) -> TightropeError:
    """Give an InputError if the item or the user's code is to blame, and otherwise an EngineError.

    `op` is the op that raised it, if one did.
    """
    _log.debug("%s failed", node, exc_info=error)
    cause = _describe(error)
    failure = InputError(f"{node}: {cause}") if _is_the_users(error, op) else EngineError(f"{node}: {cause}")
    failure.node, failure.cause = node, cause
    if not isinstance(error, TightropeError):
        failure.__cause__ = _without_frames(error)
    return failure


def too_large(
    node: str, shortage: Shortage, bound: BoundPlan, memory: MemoryManager, inputs: Mapping[str, object]
) -> BudgetError:
    """Name the budget that an item needs: what it had asked for when it was stopped, or more if later steps would."""
    place, advice = shortage.place, ""
    need = shortage.needed + memory.work_bytes(place)
    with suppress(TightropeError):
        kinds = bound.plan.graph.input_kinds
        item = {name: kind.peek(inputs[name]) for name, kind in kinds.items()}
        advice = next(filter(None, (kind.advice_for_large(item[name]) for name, kind in kinds.items())), "")
        need = max(need, item_need(bound.plan, item, bound.whole.budgets, place))
    need += max(0, memory.pools[place].reserved - bound.whole.fixed[place].get(RESERVED, 0))
    refusal = item_refusal(bound.whole, place, need, advice)
    refusal.node, refusal.cause = node, str(refusal)
    return refusal


def _is_the_users(error: BaseException, op: Op | None) -> bool:
    if isinstance(error, EngineError | MemoryError):
        return False
    if isinstance(error, TightropeError):
        return True
    if op is None:
        return False
    from tightrope.nodes.ops.python import Python

    is_built_in = type(op).__module__.startswith("tightrope.") and not isinstance(op, Python)
    # A built-in op, or a library under it, refuses a value with ValueError and a file with OSError.
    return not is_built_in or isinstance(error, ValueError | OSError)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called exit({error.code!r})"
    try:
        text = str(error)
    except Exception:  # A user's exception can fail even to describe itself.
        text = ""
    if isinstance(error, TightropeError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _without_frames(error: BaseException) -> BaseException:
    """Replace the error's traceback with its text. Its frames would keep tensors alive that are counted as freed."""
    with suppress(Exception):  # A user's exception may be frozen.
        text = "".join(traceback.format_exception(error))
        error.with_traceback(None)
        error.__cause__ = error.__context__ = None
        error.add_note(text)
    return error
