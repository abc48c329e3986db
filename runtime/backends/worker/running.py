"""A driver's link while items run, and the models and tensors behind it. A worker that has died starts again."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tightrope.runtime.backends.base import Caller, Model
from tightrope.runtime.backends.worker.driver import Footprint, Spec
from tightrope.runtime.backends.worker.link import Link, LocalLink, WorkerLink
from tightrope.runtime.backends.worker.sessions import Handle
from tightrope.runtime.system.memory import trim_heap
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import Segment
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Array, Typed, size_of

_CANCEL_SECONDS = 1.0  # A run that ends within this is cheaper to wait for than to kill.
_log = logging.getLogger("tightrope")


class DriverTensor(Typed):
    """A tensor on a device. It is freed before the driver's next call after the last reference to it goes."""

    __slots__ = ("_handle", "_link")

    def __init__(self, link: Link, handle: Handle) -> None:
        self._link = link
        self._handle = handle

    @property
    def type(self) -> TensorType:
        return TensorType(self._handle.dtype, self._handle.shape)

    def handle_in(self, link: Link) -> Handle:
        """Give the driver's name for it, or raise EngineError if `link` is to a worker that has since restarted."""
        if link is not self._link:
            raise EngineError("this tensor was lost with the worker that held it")
        return self._handle

    def __del__(self) -> None:
        self._link.dead.append(self._handle.number)


class DriverConnection:
    """Keeps one backend's link, and lets its runs go in turn.

    The pool unloads under its own lock, so nothing calls the executor while holding `calling`.
    """

    def __init__(self, driver: str, python: str | None, device: str, *, in_worker: bool) -> None:
        self._driver = driver
        self._python = python
        self._device = device
        self.in_worker = in_worker
        self._link: Link | None = None
        self._to_repeat: dict[str, tuple[Any, ...]] = {}  # What a driver must be told again when it restarts.
        self.turn = threading.Lock()  # Held for as long as arrays from the driver are in use.
        self.calling = threading.RLock()
        self.models: list[DriverModel] = []
        self.threads = 1
        self.work_bytes = 0

    def live(self) -> Link | None:
        """Give the link, or None if there is none or its worker has died. Hold `calling`."""
        if self._link and not self._link.is_alive:
            self.close()
        return self._link

    @contextmanager
    def link(self) -> Iterator[Link]:
        """Hold the link for a block, starting the driver first if it is not running."""
        with self.calling:
            if (link := self.live()) is None:
                link = WorkerLink(self._driver, self._python) if self.in_worker else LocalLink(self._driver)
                try:
                    link.call("start", self._device)
                    for method, arguments in self._to_repeat.items():
                        link.call("ask_driver", method, *arguments)
                except BaseException:
                    with suppress(EngineError):
                        link.close()
                    raise
                self._link = link
            try:
                yield link
            finally:
                self.live()

    def tell(self, method: str, *arguments: Any) -> None:
        """Call one of the driver's methods now if it is running, and again whenever it starts."""
        with self.calling:
            self._to_repeat[method] = arguments
            if link := self.live():
                link.call("ask_driver", method, *arguments)

    def upload(self, array: Array) -> DriverTensor:
        with self.turn, self.link() as link:
            return DriverTensor(link, link.call("upload", array))

    def download(self, tensor: DriverTensor) -> Array:
        with self.turn, self.link() as link:
            array: Array = link.call("download", tensor.handle_in(link).number)
            return array if array.flags.owndata else array.copy()

    def unload_oversized(self, sparing: DriverModel | None = None) -> None:
        """Unload the models that ran on more than was planned, since engines keep a run's buffers. Hold `turn`."""
        with self.calling:
            for model in self.models:
                if model.retained_work_bytes and model is not sparing:
                    model.unload()
            if isinstance(link := self.live(), WorkerLink):
                link.channel.release_pages()

    def kill(self) -> None:
        """Stop a worker's call, from another thread. A call in this process cannot be stopped."""
        if isinstance(link := self._link, WorkerLink):
            link.kill()

    def close(self) -> None:
        with self.calling:
            link, self._link = self._link, None
            for model in self.models:
                model.forget()
            if link:
                link.close()


class DriverModel(Model):
    """A whole model, loaded and run by a driver."""

    def __init__(self, connection: DriverConnection, spec: Spec, segment: Segment) -> None:
        self._connection = connection
        self._segment = segment
        self.spec = spec
        self.footprint = Footprint(*segment.recipe["footprint"]) if segment.recipe["footprint"] else None
        self.forget()
        with connection.calling:
            connection.models.append(self)

    def forget(self) -> None:
        """Note that its session is gone."""
        self._session: int | None = None
        self.must_open = True
        self.retained_work_bytes = 0  # The part of the work block that it has kept for itself.

    def load(self) -> None:
        with self._connection.link() as link:
            if self._session is None:
                self._session = link.call("load", self.spec._replace(threads=self._connection.threads))
                self.must_open = False
                if isinstance(link, LocalLink):
                    trim_heap(self._segment.open_bytes)

    def run(self, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        return self.run_segment(self._segment, inputs, caller)

    def run_segment(self, segment: Segment, inputs: Sequence[Any], caller: Caller) -> Sequence[Any]:
        connection = self._connection
        on_device = any(isinstance(tensor, DriverTensor) for tensor in inputs)
        if on_device:
            caller.allow(segment.recipe["sure_bytes"])
        ended = threading.Event()
        with connection.turn:
            retained_work_bytes = self._make_room(sum(map(size_of, inputs)))
            self.load()
            if not on_device:  # Killing a worker would lose the tensors of other items.
                caller.on_cancel(lambda: self._stop_unless(ended))
            with connection.link() as link:
                try:
                    self.load()  # Again, if the worker has died since.
                    self.retained_work_bytes = retained_work_bytes
                    if selection := segment.recipe["selection"]:
                        link.call("ask_session", self._session, "select", *selection)
                        link.call("ask_session", self._session, "schedule", *caller.urgency())
                    given = [
                        tensor.handle_in(link) if isinstance(tensor, DriverTensor) else tensor for tensor in inputs
                    ]
                    feed = dict(zip(segment.inputs, given, strict=True))
                    outputs = link.call("run", self._session, feed, segment.outputs, on_device)
                finally:
                    ended.set()
            return [DriverTensor(link, tensor) for tensor in outputs] if on_device else caller.copy_out(outputs)

    def _make_room(self, fed_bytes: int) -> int:
        """Unload others if a large run needs their work memory. Give what this model will keep of it afterwards."""
        if self.footprint:
            return 0
        connection = self._connection
        work, probed = self._segment.recipe["work"]
        need = max(self.retained_work_bytes, work * fed_bytes // max(1, probed))
        others = sum(model.retained_work_bytes for model in connection.models if model is not self)
        if others and others + need > connection.work_bytes:
            connection.unload_oversized(sparing=self)
        return need if need > work else 0

    def _stop_unless(self, ended: threading.Event) -> None:
        def stop() -> None:
            if not ended.wait(_CANCEL_SECONDS):
                self._connection.kill()

        threading.Thread(target=stop, daemon=True).start()

    def unload(self) -> None:
        with self._connection.calling:
            link, session = self._connection.live(), self._session
            self.forget()
            if link and session is not None:
                try:
                    link.call("unload", session)
                except EngineError as error:  # The pool is evicting for some other item, which is not at fault.
                    _log.warning("unloading failed: %s", error)
                if isinstance(link, LocalLink):
                    trim_heap(self._segment.weight_bytes)

    def close(self) -> None:
        with self._connection.calling:
            self.unload()
            if self in self._connection.models:
                self._connection.models.remove(self)
