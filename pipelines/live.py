"""Running a source that may be faster than the pipeline. The newest frame wins, so results never fall behind."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Generic, TypeVar

from tightrope.runtime.execution.snapshots import snapshot, snapshot_bytes
from tightrope.runtime.memory.pool import Pool
from tightrope.runtime.memory.reservation import Reservation
from tightrope.schemas.errors import BudgetError, TightropeError
from tightrope.schemas.units import format_size
from tightrope.schemas.values import Record

_T = TypeVar("_T")
_PATIENCE_SECONDS = 30.0  # For running windows to make way. Only one that is stuck takes so long.


class Newest(Generic[_T]):
    """Hands values from one thread to another, and keeps only the last that has not been taken."""

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop
        self._changed = threading.Condition()
        self._waiting: list[_T] = []  # It never has more than one.
        self._failure: BaseException | None = None
        self.is_closed = False

    def put(self, value: _T) -> None:
        with self._changed:
            if self._waiting:
                self._on_drop()
            self._waiting = [value]
            self._changed.notify()

    def close(self, failure: BaseException | None = None) -> None:
        """Say that no more will come. The taker still gets the value that waits, and then `failure` is raised."""
        with self._changed:
            self.is_closed = True
            self._failure = self._failure or failure
            self._changed.notify()

    def __iter__(self) -> Newest[_T]:
        return self

    def __next__(self) -> _T:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.is_closed)
            if self._waiting:
                return self._waiting.pop()
        raise self._failure or StopIteration


def reserve_at_least(reservation: Reservation, nbytes: int, purpose: str) -> None:
    """Grow a reservation to `nbytes`, or raise BudgetError with a budget that has room for it."""
    missing = nbytes - reservation.nbytes
    if missing > 0 and not reservation.grow(missing, seconds=_PATIENCE_SECONDS):
        pool = reservation.pool
        message = f"{format_size(pool.limits.capacity)} is too little for {purpose}: that needs a budget of "
        raise BudgetError.around_figure(message, pool.limits.capacity + max(0, missing - pool.reservable), "")


def live_results(
    frames: Iterable[Any],
    run: Callable[[Any], Record],
    pool: Pool,
    on_drop: Callable[[], None],
    *,
    returns_errors: bool,
) -> Generator[tuple[int, Record | TightropeError]]:
    """Read `frames` on a thread of its own, and run the newest each time that the caller asks for a result."""
    newest: Newest[tuple[int, Any]] = Newest(on_drop)
    copies = Reservation(pool)
    threading.Thread(target=_read, args=(frames, newest, copies), name="tightrope-live", daemon=True).start()
    try:
        for number, frame in newest:
            result: Record | TightropeError
            try:
                if isinstance(frame, TightropeError):
                    raise frame
                result = run(frame)
            except TightropeError as error:
                if not returns_errors:
                    raise
                result = error.with_traceback(None)
            del frame
            yield number, result
            del result
    finally:
        newest.close()
        copies.release()


def _read(frames: Iterable[Any], newest: Newest[tuple[int, Any]], copies: Reservation) -> None:
    try:
        for number, frame in enumerate(frames):
            if newest.is_closed:
                break
            newest.put((number, _copied(frame, copies)))
    except BaseException as error:
        newest.close(error)
    if newest.is_closed:  # The caller may have left, and released the copies before they last grew.
        copies.release()
    newest.close()


def _copied(frame: Any, copies: Reservation) -> Any:
    """Copy a frame, since a camera's library may fill the same buffer again. With no room, give an error for it."""
    values = frame.values() if isinstance(frame, Mapping) else [frame]
    try:
        # One copy runs, one waits, and one is being made.
        reserve_at_least(copies, 3 * sum(map(snapshot_bytes, values)), "the copies of a live source's frames")
    except BudgetError as error:
        return error.with_traceback(None)
    if isinstance(frame, Mapping):
        return {name: snapshot(value) for name, value in frame.items()}
    return snapshot(frame)
