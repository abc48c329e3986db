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
from tightrope.runtime.execution.runtime import Core
from tightrope.runtime.execution.scheduler import is_in_a_window
from tightrope.runtime.execution.task import StreamState, Task
from tightrope.schemas.device_tensor import DeviceTensor
from tightrope.schemas.errors import InputError, PipelineError, TightropeError, did_you_mean
from tightrope.schemas.facts import HOST
from tightrope.schemas.values import Array, Record, size_of


class Submitted(Future[Record]):
    """It stays pending while it runs, so that `cancel` can stop running work too."""

    def __init__(self, tag: Any) -> None:
        super().__init__()
        self.tag = tag

    def settle(self, task: Task) -> None:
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
    _core: Core
    _program: LoadedPipeline
    _state: StreamState | None

    def _task(self, item: Any, priority: int = 0) -> Task:
        names = self._program.plan.graph.inputs
        if isinstance(item, Mapping):
            for name in item.keys() - names.keys():
                raise InputError(f"there is no input {name!r}{did_you_mean(str(name), names)}")
            if missing := [name for name in names if name not in item]:
                raise InputError(f"no value was given for the input {missing[0]!r}")
            inputs = dict(item)
        elif len(names) == 1:
            inputs = dict.fromkeys(names, item)
        else:
            raise InputError(f"the pipeline has several inputs, so give a mapping with the keys {', '.join(names)}")
        if self._program.plan.graph.places:
            inputs = {name: buffers.borrowed(self._program, value) for name, value in inputs.items()}
        return Task(self._program, inputs, stream=self._state, priority=priority, owner=self)

    def _check_can_wait(self) -> None:
        self._core.check_process()
        if is_in_a_window(self._core.scheduler):
            raise PipelineError("a node cannot wait for its own runtime; include the other pipeline by `op: pipeline`")

    def run(
        self, item: Any, *, out: Mapping[str, Any] | Any = None, on_device: bool | Collection[str] = False
    ) -> Record:
        """Run one item. `out` gives arrays or device tensors, by output name, that tensor outputs are written into.

        `on_device` names outputs to leave where they are made, as `DeviceTensor`s; True is all that a device makes.
        """
        self._check_can_wait()
        given = {} if out is None else buffers.checked(self._program, out)
        task, scheduler = self._task(item), self._core.scheduler
        if on_device or given:
            task.on_device = buffers.staying(self._program, on_device, given)
        try:
            if not (self._program.is_quick and scheduler.run_here(task)):
                scheduler.submit([task])
            task.wait()
        except BaseException:
            scheduler.cancel(task)
            raise
        if task.error is not None:
            raise _reported(task.error)
        return Record(buffers.filled(given, task.outputs) if given else task.outputs)

    def empty(self, name: str, shape: Sequence[int] | None = None) -> Array | DeviceTensor:
        """A buffer for `out`, in the place where that output is made. `shape` is for one whose shape varies."""
        return buffers.empty(self._program, name, shape)

    @overload
    def map(self, items: Iterable[Any], *, errors: Literal["raise"] = "raise") -> Iterator[Record]: ...

    @overload
    def map(self, items: Iterable[Any], *, errors: Literal["return"]) -> Iterator[Record | TightropeError]: ...

    def map(self, items: Iterable[Any], *, errors: str = "raise") -> Iterator[Record | TightropeError]:
        """Results in order, with several items under way. With `errors="return"` a bad item gives its error.

        A generator is read on a thread of its own, a bounded way ahead.
        """
        if errors not in ("raise", "return"):
            raise PipelineError(f"`errors` must be 'raise' or 'return', not {errors!r}")
        if isinstance(items, str | bytes | os.PathLike | Mapping):
            raise InputError("`map` takes several items, such as a list; use `run` for one")
        self._check_can_wait()
        return self._mapped(items, errors == "return")

    def _mapped(self, items: Iterable[Any], returns_errors: bool) -> Iterator[Record | TightropeError]:
        feed = Feed(self._program, self._core.scheduler, self._core.pools[HOST], self._task)
        with closing(feed.results(items)) as results:
            for done in results:
                error = done.error if isinstance(done, Task) else done
                if isinstance(done, Task) and error is None:
                    yield Record(done.outputs)
                elif returns_errors and isinstance(error, TightropeError):
                    yield error
                elif error is not None:
                    raise _reported(error)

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
        core = self._core
        core.check_process()
        task, future = self._task(item, priority), Submitted(tag)
        task.nbytes = sum(map(size_of, task.inputs.values()))

        def settle_elsewhere(done: Task) -> None:
            try:
                core.completions.submit(future.settle, done)  # A slow callback must not hold up a lane.
            except RuntimeError:  # The interpreter is closing down.
                future.settle(done)

        task.on_done = settle_elsewhere
        core.scheduler.submit([task], bounded=True)
        future.add_done_callback(lambda done: core.scheduler.cancel(task) if done.cancelled() else None)
        if callback:
            future.add_done_callback(callback)
        return future

    async def arun(self, item: Any, *, priority: int = 0) -> Record:
        """`run` for asyncio. Cancelling the awaiting task cancels the work."""
        import asyncio

        return await asyncio.wrap_future(self.submit(item, priority=priority))

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reported(error: BaseException) -> BaseException:
    return PipelineError("the pipeline was closed while the item ran") if isinstance(error, CancelledError) else error
