"""The one lock over all of a runtime's pools and its queue."""

from __future__ import annotations

import threading


class PoolLock:
    """Guards the pools and the scheduler together, so that a window is admitted to every place in one move."""

    def __init__(self) -> None:
        self.mutex = threading.Lock()  # Taking it directly is several times quicker than through the condition.
        self.changed = threading.Condition(self.mutex)
        self.a_claim_is_waiting = False  # A window is waiting to grow, so none may start and no other may wait.
        self.waiting_reservations = 0  # These want to be told whenever a claim ends.
