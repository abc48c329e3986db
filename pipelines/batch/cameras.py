"""The live sources of a job. Each is read on a thread of its own, and runs its newest frame as a stream of its own.

A camera has one item in the runtime's queue at a time, so cameras take turns however fast each of them is.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from datetime import UTC, datetime

from tightrope.batch.items import Item, ItemId, ItemOutcome, Label
from tightrope.batch.job import run_items
from tightrope.batch.sources import Reader
from tightrope.live import Newest, reserve_at_least
from tightrope.nodes.imaging import video
from tightrope.nodes.imaging.addresses import without_secrets
from tightrope.nodes.imaging.camera import Connection, is_live, is_pipe
from tightrope.pipeline import Pipeline, view_of
from tightrope.runtime.memory.reservation import Reservation
from tightrope.schemas.errors import BudgetError, InputError
from tightrope.schemas.facts import HOST
from tightrope.schemas.units import MiB
from tightrope.schemas.values import Array

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_CLOSING_SECONDS = 1.0
_HELD_BYTES_A_PIXEL = 6  # The frame that runs, and the one that waits.
_NOISE_BYTES = 2 * MiB
_CONNECTION_BYTES = 8 * MiB  # Packets, and the part of FFmpeg's code that opening a source has not touched.

log = logging.getLogger("tightrope")


class Camera:
    """A live source, or a video file that is played as one."""

    def __init__(self, source: str, number: int, reader: Reader) -> None:
        """Open the source, or raise InputError with the cause."""
        self.name = without_secrets(source)
        self._source, self._number, self._reader = source, number, reader
        self._tolerated_bytes = _NOISE_BYTES
        self._stopped = threading.Event()
        self._connection = Connection(source, finds_cause=True) if is_live(source) else None
        if self._connection:
            self.format = self._connection.format
            self.set_aside = _bytes_for(self.format)
        else:
            self.format = video.format_of_file(source)
            self.set_aside = video.decoder_bytes(source) + _HELD_BYTES_A_PIXEL * self.format.pixels

    def read_into(self, newest: Newest[Item], growth: Reservation) -> None:
        """Hand over frames until the source ends or `stop` is called. `growth` is for one that comes back larger."""
        reader, part = self._reader, 0
        assert reader.free is not None
        try:
            frames = self._arriving(self._connection, growth) if self._connection else self._played()
            with closing(frames):
                for label, pixels in frames:
                    if self._stopped.is_set():
                        break
                    if (label.frame or 0) % reader.every == 0:
                        newest.put(Item(ItemId(self._number, part), label, {**reader.fixed, reader.free: pixels}))
                        part += 1
                    del pixels  # Not held while the next one is decoded.
        except InputError as error:  # A damaged file. As in any job, that is one more item.
            newest.put(Item(ItemId(self._number, part), Label(self.name), error))
        except BaseException as error:
            newest.close(error)
        newest.close()

    def stop(self) -> None:
        self._stopped.set()

    def _played(self) -> Generator[tuple[Label, Array]]:
        """Give a file's frames, each at its own time."""
        started = time.monotonic()
        for frame in video.frames(self._source, self._reader.every):
            self._stopped.wait(max(0, started + frame.time - time.monotonic()))
            yield Label(self.name, frame.number, frame.time), frame.pixels
            del frame

    def _arriving(self, first: Connection, growth: Reservation) -> Generator[tuple[Label, Array]]:
        """Give frames as they come, opening the source again whenever it goes away. A pipe ends when it is closed."""
        number, started, pause = 0, time.monotonic(), _FIRST_PAUSE_SECONDS
        connection: Connection | None = first
        is_away = False
        while True:
            if connection:
                with closing(connection):
                    for pixels in connection.frames():
                        if is_away:
                            log.info("%s is back", self.name)
                        is_away, pause = False, _FIRST_PAUSE_SECONDS
                        clock = datetime.now(UTC).isoformat(timespec="milliseconds")
                        yield Label(self.name, number, round(time.monotonic() - started, 6), clock), pixels
                        del pixels
                        number += 1
                        if not is_pipe(self._source) and self._may_have_grown(growth):
                            is_away = True
                            break
            if is_pipe(self._source):
                if not number:
                    raise InputError(f"none of the frames of {self.name} can be decoded")
                return
            if not is_away:
                log.warning("%s has ended or stalled; it will be opened again until it is back", self.name)
                is_away = True
            if self._stopped.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            connection = self._opened_again(growth)

    def _may_have_grown(self, growth: Reservation) -> bool:
        """Say whether to open the source again, to learn its size. OpenCV hides a change, which only memory shows."""
        pool = growth.pool
        unexplained = pool.unexplained_bytes()
        if unexplained <= self._tolerated_bytes or pool.spare > 2 * unexplained + self.set_aside:
            return False
        self._tolerated_bytes = unexplained + _NOISE_BYTES  # The cause may be something else, which will stay.
        log.warning("%s may now send larger frames, so it will be opened again", self.name)
        return True

    def _opened_again(self, growth: Reservation) -> Connection | None:
        try:
            connection = Connection(self._source, finds_cause=False)
        except InputError as error:
            log.debug("%s", error)
            return None
        before, extra_bytes = growth.nbytes, max(0, _bytes_for(connection.format) - self.set_aside)
        try:
            reserve_at_least(growth, extra_bytes, f"the larger frames that {self.name} now sends")
        except BudgetError as error:
            connection.close()
            log.error("%s", error)
            return None
        if extra_bytes != before:  # That explains the memory, so the next growth must be noticed afresh.
            self._tolerated_bytes = _NOISE_BYTES
        growth.shrink_to(extra_bytes)
        return connection


def _bytes_for(stated: video.VideoFormat) -> int:
    return stated.frame_store_bytes + _HELD_BYTES_A_PIXEL * stated.pixels + _CONNECTION_BYTES


def live_outcomes(
    pipeline: Pipeline, cameras: Sequence[Camera], before_running: Callable[[Iterable[Item]], Iterable[Item]]
) -> Generator[ItemOutcome]:
    """Give outcomes as they are finished, until every source has ended. Frames that run pass `before_running` first."""
    view = view_of(pipeline)
    finished: queue.SimpleQueue[tuple[ItemOutcome, threading.Event] | BaseException | None] = queue.SimpleQueue()
    readers = []
    for camera in cameras:
        newest: Newest[Item] = Newest(view.count_dropped)
        growth = Reservation(view.runtime.manager.pools[HOST])
        readers.append(_started(camera.read_into, newest, growth))
        _started(_run_frames, pipeline, before_running(newest), finished.put)
    try:
        for _ in cameras:
            while (message := finished.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                outcome, delivered = message
                yield outcome
                del message, outcome
                delivered.set()
    finally:
        for camera in cameras:
            camera.stop()
        # A thread that comes back from OpenCV while the interpreter exits would abort the process.
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in readers:
            thread.join(max(0, deadline - time.monotonic()))


def _run_frames(
    pipeline: Pipeline,
    items: Iterable[Item],
    report: Callable[[tuple[ItemOutcome, threading.Event] | BaseException | None], None],
) -> None:
    """Run one camera's frames. The next is not chosen until the last has been delivered, so that it is fresh."""
    try:
        with pipeline.stream() if pipeline.stateful else nullcontext(pipeline) as runner:
            for item in items:
                for outcome in run_items(runner, iter([item]), is_single=True):
                    delivered = threading.Event()
                    report((outcome, delivered))
                    del outcome
                    delivered.wait()
                del item
    except BaseException as error:
        report(error)
    report(None)


def _started(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="tightrope-camera", daemon=True)
    thread.start()
    return thread
