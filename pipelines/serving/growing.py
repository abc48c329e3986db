"""One output of an item, piece by piece as it is made."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any

from tightrope.events import Event
from tightrope.schemas.values import Record, size_of
from tightrope.serving.exchange import Exchange
from tightrope.serving.messages import Scheduling
from tightrope.serving.refusal import Refusal
from tightrope.serving.served import Served
from tightrope.serving.service import ItemOptions


class GrowingOutput:
    """Runs an item when its `pieces` are asked for. Closing those cancels it."""

    _running: asyncio.Task[Record]

    def __init__(
        self, exchange: Exchange, served: Served, item: dict[str, Any], output: str, sampling: Mapping[str, Any] = {}
    ) -> None:
        self._exchange, self._served, self._item, self._output = exchange, served, item, output
        self._arrived: asyncio.Queue[Any] = asyncio.Queue()  # None ends it.
        self._no_room: Refusal | None = None
        self._loop = asyncio.get_running_loop()
        self.options = ItemOptions([output], sampling or None, self._hand_over)

    async def pieces(self) -> AsyncGenerator[Any]:
        """Give the pieces. An output that the pipeline does not list under `partial` is one piece."""
        service, lease = self._exchange.service, self._exchange.lease
        inference = service.infer(self._served, self._item, Scheduling(), lease, _whole, self.options)
        self._running = running = asyncio.create_task(inference)
        running.add_done_callback(lambda _: self._arrived.put_nowait(None))
        has_grown = False
        try:
            while (piece := await self._arrived.get()) is not None:
                has_grown = True
                yield piece
            if self._no_room:
                raise self._no_room
            whole = running.result()[self._output]
            if not has_grown and whole is not None:
                for piece in whole if isinstance(whole, list) else [whole]:
                    yield piece
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    def _hand_over(self, event: Event) -> None:
        """Pass a piece from its lane to the event loop."""
        if event.output == self._output:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._arrive, event.value)

    def _arrive(self, piece: Any) -> None:
        self._exchange.service.note_progress(self._served.name)
        if self._running.done() or self._no_room:
            return
        try:
            self._exchange.lease.add(size_of(piece))  # A slow client may leave all of them waiting.
        except Refusal as refusal:
            self._no_room = refusal
            self._running.cancel()
        else:
            self._arrived.put_nowait(piece)


def _whole(result: Record) -> Record:
    return result
