"""The ways to give items to a pipeline, which a stream has too."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any, Literal, Self, overload

from tightrope import buffers
from tightrope.events import Event, Events
from tightrope.live import live_results
from tightrope.nodes.generation.sampling import Request, Usage, checked_sampling
from tightrope.runtime.execution.feeding import Feed
from tightrope.runtime.execution.loaded import LoadedPipeline
from tightrope.runtime.execution.partial import Sender
from tightrope.runtime.execution.selection import select
from tightrope.runtime.execution.task import StreamState, Task
from tightrope.runtime.runtime import Runtime
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.errors import InputError, PipelineError, TightropeError, did_you_mean
from tightrope.schemas.facts import HOST
from tightrope.schemas.values import Array, Record, size_of


class Submitted(Future[Record]):
    """The future of a submitted item. It stays pending while the item runs, so that `cancel` can stop running work."""

    def __init__(self, tag: Any) -> None:
        super().__init__()
        self.tag = tag
        self.usage: tuple[Usage, ...] = ()  # The tokens of each `generate` node, once it is done.

    def take_outcome(self, task: Task) -> None:
        """Finish with the task's result or error."""
        self.usage = tuple(task.request.usage.values()) if task.request else ()
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            if isinstance(task.error, CancelledError):
                self.cancel()
            elif task.error is not None:
                self.set_exception(task.error)
            else:
                self.set_result(Record(task.outputs))
        if self.cancelled():
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.


class Submitter:
    """The methods that a pipeline and a stream share. Items go to the stream `state`, if there is one."""

    def __init__(self, runtime: Runtime, loaded: LoadedPipeline, state: StreamState | None) -> None:
        self._runtime = runtime
        self._loaded = loaded
        self._state = state
        self._outputs = buffers.OutputBuffers(loaded.graph, runtime.manager)

    def run(
        self,
        item: Any,
        *,
        outputs: Sequence[str] | None = None,
        sampling: Mapping[str, Any] | None = None,
        out: Mapping[str, Any] | Any = None,
        on_device: bool | Collection[str] = False,
    ) -> Record:
        """Run one item. `out` gives arrays or device tensors, by output name, that tensor outputs are written into.

        `on_device` names outputs to leave where they are made, as `DeviceTensor`s; True is all that a device makes.
        `outputs` are references to give in place of the pipeline's outputs; only the nodes that they need are run.
        `sampling` sets `temperature`, `top_p` or `seed` of the `generate` nodes for this item, or lowers `max_tokens`.
        """
        self._runtime.check_can_wait()
        given = {} if out is None else self._outputs.checked(out)
        task, scheduler = _with_options(self._task(item), outputs, sampling), self._runtime.scheduler
        if on_device or given:
            if outputs is not None:
                raise InputError("`out` and `on_device` are for the pipeline's own outputs, so leave `outputs` out")
            task.on_device = self._outputs.staying_on_device(on_device, given)
        try:
            # Waking a lane can take longer than a quick pipeline does.
            if not (self._loaded.is_quick and scheduler.run_here(task)):
                scheduler.submit([task])
            task.wait()
        except BaseException:
            scheduler.cancel(task)
            raise
        if task.error is not None:
            raise _reported(task.error)
        return Record(buffers.filled(given, task.outputs) if given else task.outputs)

    def empty(self, name: str, shape: Sequence[int] | None = None) -> Array | DeviceTensor:
        """Make a buffer for `out`, in the place where that output is made. `shape` is for one whose shape varies."""
        return self._outputs.empty(name, shape)

    @overload
    def map(self, items: Iterable[Any], *, errors: Literal["raise"] = "raise") -> Iterator[Record]: ...

    @overload
    def map(self, items: Iterable[Any], *, errors: Literal["return"]) -> Iterator[Record | TightropeError]: ...

    def map(self, items: Iterable[Any], *, errors: str = "raise") -> Iterator[Record | TightropeError]:
        """Give results in order, with several items under way. With `errors="return"` a bad item gives its error.

        A generator is read on a thread of its own, a bounded way ahead.
        """
        self._check_several("map", items, errors)
        return self._mapped(items, returns_errors=errors == "return")

    @overload
    def live(self, frames: Iterable[Any], *, errors: Literal["raise"] = "raise") -> Iterator[tuple[int, Record]]: ...

    @overload
    def live(
        self, frames: Iterable[Any], *, errors: Literal["return"]
    ) -> Iterator[tuple[int, Record | TightropeError]]: ...

    def live(self, frames: Iterable[Any], *, errors: str = "raise") -> Iterator[tuple[int, Record | TightropeError]]:
        """Run the newest frame each time that a result is asked for, and give its number, from 0, with its result.

        `frames` is read on a thread of its own. Those that a newer one replaces count in `stats().dropped`.
        """
        self._check_several("live", frames, errors)
        pool = self._runtime.manager.pools[HOST]
        return live_results(frames, self.run, pool, self._loaded.count_dropped, returns_errors=errors == "return")

    def _check_several(self, method: str, items: Iterable[Any], errors: str) -> None:
        if errors not in ("raise", "return"):
            raise PipelineError(f"`errors` must be 'raise' or 'return', not {errors!r}")
        if isinstance(items, str | bytes | os.PathLike | Mapping):
            raise InputError(f"`{method}` takes several items, such as a list; use `run` for one")
        self._runtime.check_can_wait()

    def _mapped(self, items: Iterable[Any], *, returns_errors: bool) -> Iterator[Record | TightropeError]:
        feed = Feed(self._loaded, self._runtime.scheduler, self._runtime.manager.pools[HOST], self._task)
        with closing(feed.results(items)) as tasks:
            for task in tasks:
                if task.error is None:
                    yield Record(task.outputs)
                elif returns_errors and isinstance(task.error, TightropeError):
                    yield task.error
                else:
                    raise _reported(task.error)
                del task  # Its result is no longer counted, so it must not be kept while the next is awaited.

    def submit(
        self,
        item: Any,
        *,
        priority: int = 0,
        tag: Any = None,
        callback: Callable[[Future[Record]], object] | None = None,
        outputs: Sequence[str] | None = None,
        sampling: Mapping[str, Any] | None = None,
        on_partial: Callable[[Event], object] | None = None,
    ) -> Submitted:
        """Queue one item; a higher `priority` goes first. Arrays are borrowed, so leave them alone until it is done.

        The future's `cancel` stops running work too, and its `tag` is this one. Raises `Busy` if the queue is full.
        `on_partial` is given each piece of the partial outputs, on the thread that runs the item, so it must be quick.
        """
        task = _with_options(self._task(item, priority), outputs, sampling)
        future, scheduler = Submitted(tag), self._runtime.scheduler
        if on_partial and self._loaded.graph.partial:
            task.sender = Sender(lambda name, piece: on_partial(Event(name, piece)))
        task.input_bytes = sum(map(size_of, task.inputs.values()))
        self._runtime.submit(task, future.take_outcome)

        def stop_if_cancelled(done: Future[Record]) -> None:
            if done.cancelled():
                scheduler.cancel(task)

        future.add_done_callback(stop_if_cancelled)
        if callback:
            future.add_done_callback(callback)
        return future

    def events(
        self,
        item: Any,
        *,
        priority: int = 0,
        outputs: Sequence[str] | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> Events:
        """Queue one item, and give an event for each piece of its `partial` outputs, and last one with its result.

        Closing the iterator, or letting go of it, cancels the item.
        """
        self._runtime.check_can_wait()
        events: SimpleQueue[Event | None] = SimpleQueue()
        future = self.submit(item, priority=priority, outputs=outputs, sampling=sampling, on_partial=events.put)

        def end(done: Future[Record]) -> None:
            assert isinstance(done, Submitted)
            if not done.cancelled() and done.exception() is None:
                events.put(Event(result=done.result(), usage=done.usage))
            events.put(None)

        future.add_done_callback(end)
        return Events(future, events)

    async def arun(
        self,
        item: Any,
        *,
        priority: int = 0,
        outputs: Sequence[str] | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> Record:
        """Run one item, for asyncio. Cancelling the awaiting task cancels the work."""
        import asyncio

        return await asyncio.wrap_future(self.submit(item, priority=priority, outputs=outputs, sampling=sampling))

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, item: Any, priority: int = 0) -> Task:
        graph = self._loaded.graph
        inputs = _by_input_name(item, graph.inputs)
        if graph.places:
            inputs = {name: self._outputs.borrowed(value) for name, value in inputs.items()}
        return Task(self._loaded, inputs, stream=self._state, priority=priority, owner=self)


def _with_options(task: Task, outputs: Sequence[str] | None, sampling: Mapping[str, Any] | None) -> Task:
    if outputs is not None:
        task.selection = select(task.pipeline.graph, outputs)
    if sampling is not None:
        task.request = Request(checked_sampling(sampling))
    return task


def _by_input_name(item: Any, names: Collection[str]) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        if len(names) > 1:
            raise InputError(f"the pipeline has several inputs, so give a mapping with the keys {', '.join(names)}")
        return dict.fromkeys(names, item)
    if unknown := [name for name in item if name not in names]:
        raise InputError(f"there is no input {unknown[0]!r}{did_you_mean(str(unknown[0]), names)}")
    if missing := [name for name in names if name not in item]:
        raise InputError(f"no value was given for the input {missing[0]!r}")
    return dict(item)


def _reported(error: BaseException) -> BaseException:
    return PipelineError("the pipeline was closed while the item ran") if isinstance(error, CancelledError) else error
