"""Checks that an engine behaves as Tightrope relies on, run on one model through the public surface."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tightrope.pipeline import Pipeline
from tightrope.runtime.build_graph import signature
from tightrope.runtime.graph.ports import ports_of
from tightrope.runtime.runtime import Runtime
from tightrope.schemas.errors import BudgetError, InputError, PipelineError, TightropeError
from tightrope.schemas.facts import HOST
from tightrope.schemas.spec import ModelSpec
from tightrope.schemas.types import TensorType, plain_shape
from tightrope.schemas.units import MiB, format_size
from tightrope.schemas.values import Array

_ITEMS = 4
_RELOADS = 8
_MOST_GROWTH = 8 * MiB
_SAME = 1e-4  # Two runs of one model may differ by rounding, as when their threads differ.

Tensors = Mapping[str, Array]


@dataclass(frozen=True, slots=True)
class Finding:
    """The verdict on one claim. `failure` is None if the claim holds."""

    claim: str
    failure: str | None


class _Failed(Exception):
    """A claim does not hold."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise _Failed(complaint)


def _compare(found: Sequence[Tensors], expected: Sequence[Tensors], tolerance: float = _SAME) -> None:
    """Require that two lists of answers agree. `tolerance` is a share of the output's largest value."""
    for got, wanted in zip(found, expected, strict=True):
        for name, right in wanted.items():
            _require(got[name].shape == right.shape, f"{name} is {list(got[name].shape)}, not {list(right.shape)}")
            gap = np.abs(np.nan_to_num(got[name].astype(float)) - np.nan_to_num(right.astype(float))).max(initial=0)
            most = tolerance * max(1, np.abs(np.nan_to_num(right.astype(float))).max(initial=0))
            _require(gap <= most, f"{name} differs by {gap:.3g}, where {most:.3g} is allowed")


def _resident_with_workers() -> int:
    process = psutil.Process()
    return sum(member.memory_info().rss for member in (process, *process.children()))


class _Subject:
    """A model, and made-up items for it."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        self.signature = signature(model)
        try:
            ports = ports_of(ModelSpec.model_validate(model), self.signature)
        except ValueError as error:
            raise PipelineError(str(error)) from None
        self._model = model
        self._inputs = {f"input{index}": name for index, name in enumerate(ports)}
        random = np.random.default_rng(0)

        def made_up(kind: TensorType) -> Array:
            shape = plain_shape(kind)
            most = {"int8": 128, "uint8": 256}.get(kind.dtype or "", 2)  # Wider integers may be indexes.
            values = random.random(shape) if np.dtype(kind.dtype).kind == "f" else random.integers(0, most, shape)
            return np.asarray(values, kind.dtype)

        kinds = {ours: ports[name].example(TensorType(), TensorType()) for ours, name in self._inputs.items()}
        self.items = [{name: made_up(kind) for name, kind in kinds.items()} for _ in range(_ITEMS)]

    @contextmanager
    def opened(self, memory: Mapping[str, int] | None = None) -> Iterator[tuple[Runtime, Pipeline]]:
        wiring = {port: name for name, port in self._inputs.items()}
        spec = {
            "inputs": dict.fromkeys(self._inputs, "tensor"),
            "models": {"model": self._model},
            "nodes": {"out": {"op": "infer", "model": "model", "in": wiring}},
            "outputs": {name: f"out.{name}" for name in self.signature.outputs},
        }
        with Runtime(memory) as runtime, Pipeline(spec, runtime=runtime) as pipeline:
            yield runtime, pipeline

    def answers(self, pipeline: Pipeline) -> list[Tensors]:
        return [{name: tensor.copy() for name, tensor in pipeline.run(item).items()} for item in self.items]


class _Checks:
    """The checks that need an open pipeline. `conform` states what each one claims."""

    def __init__(self, subject: _Subject, runtime: Runtime, pipeline: Pipeline) -> None:
        self._subject, self._runtime, self._pipeline = subject, runtime, pipeline
        self._items = subject.items
        self.expected = subject.answers(pipeline)

    def declared(self) -> None:
        for name, declared in self._subject.signature.outputs.items():
            got = self.expected[0][name]
            kind = TensorType(got.dtype.name, got.shape)
            _require(kind.agrees_with(declared), f"{name} is {kind}, not {declared}")

    def kept(self) -> None:
        results = [self._pipeline.run(item) for item in self._items]
        self._runtime.trim()
        _compare(results, self.expected)

    def strided(self) -> None:
        items = [{name: np.array(tensor, order="F") for name, tensor in item.items()} for item in self._items]
        _compare([self._pipeline.run(item) for item in items], self.expected)

    def threads(self) -> None:
        with ThreadPoolExecutor(_ITEMS) as threads:
            _compare(list(threads.map(self._pipeline.run, self._items * 4)), self.expected * 4)

    def bad_item(self) -> None:
        try:
            self._pipeline.run(dict.fromkeys(self._items[0], "not a tensor"))
        except InputError:
            _compare([self._pipeline.run(self._items[0])], self.expected[:1])
        else:
            raise _Failed("text was taken for a tensor")

    def reloads(self) -> None:
        sizes, loads = [], self._pipeline.stats().loads["model"]
        for _ in range(_RELOADS):
            self._runtime.trim()
            _compare([self._pipeline.run(self._items[0])], self.expected[:1])
            sizes.append(_resident_with_workers())
        _require(self._pipeline.stats().loads["model"] >= loads + _RELOADS, "it was not unloaded")
        growth = min(sizes[-2:]) - max(sizes[:2])
        _require(growth <= _MOST_GROWTH, f"{_RELOADS} loads left {format_size(max(0, growth))} more resident")


def _at_smallest_budget(subject: _Subject, smallest: Mapping[str, int], expected: Sequence[Tensors]) -> None:
    try:
        with subject.opened(smallest) as (_, pipeline):
            _compare(list(pipeline.map(subject.items)), expected)
    except BudgetError as error:
        raise _Failed(f"the plan named {format_size(smallest[error.place])}, but {error}") from None


def _agrees(subject: _Subject, reference: Path, tolerance: float, found: Sequence[Tensors]) -> None:
    original = _Subject({"path": reference, "device": "cpu"})
    ours, theirs = subject.signature.outputs, original.signature.outputs
    _require(len(ours) == len(theirs), f"the reference has {len(theirs)} outputs, and the model {len(ours)}")
    original.items = subject.items
    with original.opened() as (_, pipeline):
        answers = original.answers(pipeline)
    # Outputs are paired by name where the names are the same, and otherwise by order.
    names = dict(zip(ours, ours if ours.keys() == theirs.keys() else theirs, strict=True))
    _compare(found, [{name: answer[other] for name, other in names.items()} for answer in answers], tolerance)


def _tried(claim: str, check: Callable[[], None]) -> Finding:
    try:
        check()
    except (_Failed, TightropeError) as error:
        return Finding(claim, str(error))
    return Finding(claim, None)


def conform(model: Mapping[str, Any], reference: Path | None, tolerance: float) -> Iterator[Finding]:
    """Check a model, given in its long form, and give each finding. Raises TightropeError if it does not run at all."""
    subject, before = _Subject(model), set(psutil.Process().children())
    with subject.opened() as (runtime, pipeline):
        checks = _Checks(subject, runtime, pipeline)
        yield _tried("outputs have the declared types and shapes", checks.declared)
        yield _tried("answers repeat, and outlive later runs and unloading", checks.kept)
        yield _tried("inputs in Fortran order give the same answers", checks.strided)
        yield _tried("several threads get the same answers", checks.threads)
        yield _tried("a bad item fails alone", checks.bad_item)
        yield _tried("it loads again after unloading, and resident memory does not grow", checks.reloads)
        smallest = pipeline.plan().smallest_bytes
    budgets = ", ".join(f"{format_size(nbytes)} on {place}" for place, nbytes in smallest.items() if place != HOST)
    claim = "it runs at its smallest budget"
    if budgets:
        claim += f" ({budgets})"
    yield _tried(claim, lambda: _at_smallest_budget(subject, smallest, checks.expected))
    left = set(psutil.Process().children()) - before
    yield _tried("closing leaves no process behind", lambda: _require(not left, f"{len(left)} still run"))
    if reference:
        yield _tried(
            f"it agrees with {reference.name}", lambda: _agrees(subject, reference, tolerance, checks.expected)
        )
