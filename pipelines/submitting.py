"""The ways to give items to a pipeline, which a stream has too."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import closing, suppress
from typing import Any, Literal, Self, overload

from tightrope import buffers
from tightrope.runtime.execution.feeding import Feed
from tightrope.runtime.execution.loaded import LoadedPipeline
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

    def take_outcome(self, task: Task) -> None:
        """Finish with the task's result or error."""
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
        self, item: Any, *, out: Mapping[str, Any] | Any = None, on_device: bool | Collection[str] = False
    ) -> Record:
        """Run one item. `out` gives arrays or device tensors, by output name, that tensor outputs are written into.

        `on_device` names outputs to leave where they are made, as `DeviceTensor`s; True is all that a device makes.
        """
        self._runtime.check_can_wait()
        given = {} if out is None else self._outputs.checked(out)
        task, scheduler = self._task(item), self._runtime.scheduler
        if on_device or given:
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
        if errors not in ("raise", "return"):
            raise PipelineError(f"`errors` must be 'raise' or 'return', not {errors!r}")
        if isinstance(items, str | bytes | os.PathLike | Mapping):
            raise InputError("`map` takes several items, such as a list; use `run` for one")
        self._runtime.check_can_wait()
        return self._mapped(items, returns_errors=errors == "return")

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
    ) -> Submitted:
        """Queue one item; a higher `priority` goes first. Arrays are borrowed, so leave them alone until it is done.

        The future's `cancel` stops running work too, and its `tag` is this one. Raises `Busy` if the queue is full.
        """
        task, future, scheduler = self._task(item, priority), Submitted(tag), self._runtime.scheduler
        task.input_bytes = sum(map(size_of, task.inputs.values()))
        self._runtime.submit(task, future.take_outcome)

        def stop_if_cancelled(done: Future[Record]) -> None:
            if done.cancelled():
                scheduler.cancel(task)

        future.add_done_callback(stop_if_cancelled)
        if callback:
            future.add_done_callback(callback)
        return future

    async def arun(self, item: Any, *, priority: int = 0) -> Record:
        """Run one item, for asyncio. Cancelling the awaiting task cancels the work."""
        import asyncio

        return await asyncio.wrap_future(self.submit(item, priority=priority))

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
