"""A backend for any engine that has a driver."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cache as once
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

from tightrope.runtime import cache
from tightrope.runtime.backends.base import Backend, Device, Inspection, Model
from tightrope.runtime.backends.identity import cpu_identity
from tightrope.runtime.backends.worker.driver import Description, Footprint, Port, Spec
from tightrope.runtime.backends.worker.library import find_library
from tightrope.runtime.backends.worker.link import WorkerLink
from tightrope.runtime.backends.worker.measure import facts_from, measure_in_worker
from tightrope.runtime.backends.worker.running import DriverConnection, DriverModel
from tightrope.runtime.memo import Memo
from tightrope.runtime.system.memory import usable_cores
from tightrope.schemas.errors import EngineError, PipelineError
from tightrope.schemas.facts import HOST, Job, ModelFacts, ModelFile, Segment, Settings
from tightrope.schemas.signature import Signature
from tightrope.schemas.spec import ModelSpec, sizes_of
from tightrope.schemas.types import Quantization, TensorType
from tightrope.schemas.validation import problems_from
from tightrope.schemas.values import Array

T = TypeVar("T")
_PREFERENCES = ("prefer_fp32", "prefer_fp16", "fastest")


class DriverBackend(Backend):
    """A subclass names its `driver` and `library`. Models are read and measured in short-lived workers."""

    needs_child = False

    driver: ClassVar[str]
    """It names the `Driver`, as module:Class."""
    library: ClassVar[str]
    """It names the engine's own module."""
    install: ClassVar[str] = ""
    """It says how to get that module, as the end of a sentence."""
    device_kinds: ClassVar[tuple[str, ...]] = ("cpu",)
    options: ClassVar[type[BaseModel] | None] = None
    """It checks a model's `options`. Fields that are `Path`s are relative to the pipeline."""
    packs_models: ClassVar[bool] = False
    """Whether a file is loaded once, for all its entries."""
    needs_worker: ClassVar[bool] = False
    """Whether it runs in a worker even under this interpreter, as an engine that can abort its process must."""
    python: ClassVar[str | None] = None

    def __init__(self, device: str) -> None:
        spelled = re.fullmatch(r"(cpu)|(?!cpu)([a-z]+):\d+", device)
        if not spelled or (spelled[1] or spelled[2]) not in self.device_kinds:
            choices = " or ".join(kind if kind == "cpu" else f"{kind}:N" for kind in self.device_kinds)
            raise EngineError(f"{self.library} has no device {device!r}; use {choices}")
        super().__init__(device)
        in_worker = self.needs_worker or self.python is not None
        self._connection = DriverConnection(self.driver, self.python, device, in_worker=in_worker)

    @classmethod
    def under(cls, python: str) -> type[DriverBackend]:
        """Give the same engine, run in a worker under that interpreter."""
        return _under(cls, python)

    @property
    def tensor_place(self) -> str:
        return HOST

    def precisions(self) -> Mapping[str, str | None]:
        """Give the precisions that this device has, each with the engine's own spelling of it."""
        return {"original": None}

    @classmethod
    def devices(cls) -> list[Device]:
        cls._find_library()
        kind = cls.device_kinds[0]
        if kind == "cpu":
            return [Device("cpu")]
        return [Device(f"{kind}:{index}") for index in range(_count_devices(cls.driver, cls.python))]

    def describe(self) -> Device:
        with self._connection.link() as link:
            return Device(self.device, "", link.call("ask_driver", "memory_bytes"), link.call("shares_ram"))

    @classmethod
    def _find_library(cls) -> Path:
        if found := find_library(cls.library, cls.python):
            return found
        install = cls.install or f"run `pip install {cls.library}`"
        if cls.python:
            raise EngineError(f"{cls.python} has no module {cls.library}; in its environment, {install}")
        raise EngineError(f"{cls.library} is not installed; {install}, or set `python` to an interpreter that has it")

    def identity(self) -> str:
        return cache.key_of(self.driver, self.python, cache.stamp_of(self._find_library()), cpu_identity())

    @contextmanager
    def trial_worker(self) -> Iterator[WorkerLink]:
        """Start a worker for the length of a block, so that whatever the engine keeps goes with it."""
        with closing(WorkerLink(self.driver, self.python)) as link:
            link.call("start", self.device)
            yield link

    def spec_of(self, file: ModelFile, settings: Settings) -> Spec:
        """Describe a model to the driver, or raise EngineError if the device lacks its precision."""
        modes = self.precisions()
        if settings.precision not in (*modes, *_PREFERENCES):
            raise EngineError(
                f"{self.library} cannot run {file.label} in {settings.precision} on {self.device}; "
                f"use {' or '.join(modes)}"
            )
        return Spec(
            path=None if file.data is not None else str(file.path),
            data=file.data,
            entry=file.entry,
            options=dict(settings.options),
            shapes={name: [sizes_of(axis) for axis in axes] for name, axes in settings.shapes.items()},
            precision=modes.get(settings.precision, modes["original"]),
            threads=usable_cores(),
            cores=settings.cores,
        )

    @classmethod
    def check_options(cls, options: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
        parsed = cls._parsed(options, folder)
        return {name: str(value) if isinstance(value, Path) else value for name, value in parsed.items()}

    @classmethod
    def _parsed(cls, given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        if cls.options is None:
            return dict(given)
        try:
            options = cls.options.model_validate(given).model_dump(exclude_none=True)
        except ValidationError as error:
            problems = (
                replace(problem, path=("options", *problem.path)) for problem in problems_from(error, cls.options)
            )
            raise PipelineError(*problems) from None
        for name, value in options.items():
            if isinstance(value, Path):
                options[name] = (folder / value.expanduser()).absolute()
                if not options[name].is_file():
                    raise PipelineError(f"the option `{name}` names {options[name]}, which is not a file")
        return options

    def key_of(self, file: ModelFile, settings: Settings, *more: object) -> str:
        """Give a key that changes with the model, the files that its options name, its settings or the engine."""
        named = [value for value in self._parsed(settings.options, Path()).values() if isinstance(value, Path)]
        stamps = [cache.stamp_of(path) for path in named]
        return cache.key_of(_content_key(file), stamps, file.entry, asdict(settings), self.identity(), *more)

    @classmethod
    def inspect(cls, file: ModelFile) -> Inspection:
        return cls.inspect_as(file, ModelSpec(), Path())

    @classmethod
    def inspect_as(cls, file: ModelFile, spec: ModelSpec, folder: Path) -> Inspection:
        """Most of these engines tell nothing of a model until it is loaded, which may need its device and options."""
        options = cls.check_options(spec.options, folder)
        settings = Settings("", spec.device or "auto", options=options, shapes=spec.shapes)
        if settings.device != "auto":
            return _inspection(cls(settings.device), file, settings)
        failures = []
        for device in cls.devices():
            try:
                return _inspection(cls(device.name), file, replace(settings, device=device.name))
            except EngineError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        raise EngineError(f"{cls.library} finds no device here to load {file.label} on")

    @classmethod
    def prepare(cls, job: Job) -> ModelFacts:
        """Measure the whole model in a worker. Drivers neither cut nor optimise, so no other step applies."""
        backend = cls(job.settings.device)
        key = backend.key_of(job.file, job.settings, {name: asdict(probe) for name, probe in job.probes.items()})
        return _remembered(Memo("models", key, job.file.label, ModelFacts), job.file, lambda: backend._measure(job))

    def _measure(self, job: Job) -> ModelFacts:
        file, settings = job.file, job.settings
        spec = self.spec_of(file, settings)
        with _naming_in_errors(file), self.trial_worker() as link:
            trial = measure_in_worker(link, spec, job.probes, self.place == HOST)
        footprint = None
        if self.place != HOST:
            footprint = trial.footprint or Footprint(spec.nbytes, note="its device memory is taken as its file's size")
        key = _content_key(file) if self.packs_models else self.key_of(file, settings)
        facts = facts_from(trial, key, job.probes, footprint, self._connection.in_worker)
        declared = map(_type_of, trial.description.outputs.values())
        recipe = {
            "footprint": footprint and list(footprint),
            "work": [facts.work_bytes, facts.probe_bytes],
            "sure_bytes": sum(kind.nbytes for kind in declared if kind.is_concrete),
            "selection": [spec.entry, spec.options] if self.packs_models else None,
        }
        facts = replace(facts, segments=(replace(facts.segments[0], recipe=recipe),))
        if settings.precision in self.precisions():
            return replace(facts, precision=settings.precision)
        return replace(facts, notes=(*facts.notes, f"{settings.precision} fell back to the original precision"))

    def start(self) -> None:
        """A worker waits for the first load: it is counted by what was measured, and a plan needs none."""
        self._find_library()
        if not self._connection.in_worker:
            with self._connection.link():
                pass

    def open(self, file: ModelFile, segment: Segment, settings: Settings, threads: int) -> Model:
        self._connection.threads = max(self._connection.threads, threads)  # Runs go in turn, so each may have them all.
        return DriverModel(self._connection, self.spec_of(file, settings), segment)

    def grant(self, nbytes: int) -> None:
        models = self._connection.models
        footprints = [model.footprint for model in models if model.footprint]
        self._connection.tell("grant", nbytes, [model.spec._replace(data=None) for model in models], footprints)

    def resize_work(self, nbytes: int) -> None:
        with self._connection.turn:
            if nbytes < self._connection.work_bytes:
                self._connection.unload_oversized()
            self._connection.work_bytes = nbytes
            self._connection.tell("resize_work", nbytes)

    def release_work(self) -> None:
        if self._connection.turn.acquire(blocking=False):
            try:
                self._connection.unload_oversized()
            finally:
                self._connection.turn.release()

    def upload(self, array: Array) -> Any:
        return self._connection.upload(array)

    def download(self, tensor: Any) -> Array:
        return self._connection.download(tensor)

    def close(self) -> None:
        self._connection.close()


@once
def _count_devices(driver: str, python: str | None) -> int:
    with closing(WorkerLink(driver, python)) as link:
        return int(link.call("count_devices"))


@once
def _under(backend: type[DriverBackend], python: str) -> type[DriverBackend]:
    return type(backend.__name__, (backend,), {"python": python})


def _content_key(file: ModelFile) -> str:
    return cache.key_of(cache.stamp_of(file.path)) if file.path else hashlib.sha256(file.data or b"").hexdigest()


def _remembered(memo: Memo[T], file: ModelFile, compute: Callable[[], T]) -> T:
    if file.data is not None:
        return compute()
    return memo.read() or memo.keep(compute())


@contextmanager
def _naming_in_errors(file: ModelFile) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise EngineError(f"{file.label}: {error}") from None


def _type_of(port: Port) -> TensorType:
    shape = None if port.shape is None else tuple(size if size > 0 else None for size in port.shape)
    quantization = Quantization(tuple(port.scale), tuple(port.zero_point) or (0,), port.axis) if port.scale else None
    return TensorType(port.dtype, shape, quantization)


def _inspection(backend: DriverBackend, file: ModelFile, settings: Settings) -> Inspection:
    def describe() -> Inspection:
        spec = backend.spec_of(file, settings)
        with _naming_in_errors(file), backend.trial_worker() as link:
            found: Description = link.call("ask_driver", "describe", spec)
        if file.entry and not found.entries:
            raise PipelineError(f"{file.label} holds one model, so it needs no `entry`")
        inputs = {name: _type_of(port) for name, port in found.inputs.items()}
        outputs = {name: _type_of(port) for name, port in found.outputs.items()}
        return Inspection(Signature(inputs, outputs, spec.nbytes, entries=tuple(found.entries)))

    return _remembered(Memo("signatures", backend.key_of(file, settings), file.label, Inspection), file, describe)
