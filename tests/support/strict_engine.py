"""A fake engine that keeps its own books, and objects to whatever a real one would.

A model is JSON: {"weights": [MiB of each layer], "work": MiB, "add": n}. Each layer adds `add` to its input. It runs
on `cpu` and on `toy`, a device with memory of its own. With "free", it takes any number of rows and needs its work
memory for each. With "greed", a run needs that many times the work memory that it was measured at.
"""

import json
import threading
import time
import weakref
from collections import Counter

from tightrope.runtime.backends.base import Backend, Device, Inspection, Model, WorkExceeded
from tightrope.schemas.errors import EngineError
from tightrope.schemas.facts import ModelFacts, Scaling, Segment, Timing
from tightrope.schemas.signature import Signature
from tightrope.schemas.types import TensorType
from tightrope.schemas.values import Typed, type_of

MiB = 1 << 20
WIDTH = 4096
TENSOR = TensorType("float32", (1, WIDTH))


class Books:
    def __init__(self):
        self.lock = threading.RLock()
        self.reset()

    def reset(self):
        self.now, self.peak, self.loads, self.faults, self.delay = Counter(), Counter(), Counter(), [], 0

    def change(self, place, nbytes, books=None):
        with self.lock:
            if books is None or books is self.now:  # A tensor of an earlier test may be collected late.
                self.now[place] += nbytes
                self.peak[place] = max(self.peak[place], self.now[place])

    def require(self, condition, fault):
        if not condition:
            self.faults.append(fault)
            raise EngineError(fault)


BOOKS = Books()


def strict_model(weights, work=1, add=1, seconds=0, scaling=None, free=False, greed=1, **settings):
    model = {"weights": weights, "work": work, "add": add, "seconds": seconds, "scaling": scaling}
    data = json.dumps(model | {"free": free, "greed": greed}).encode()
    return {"data": data, "cache": False, "engine": f"{__name__}:StrictBackend", **settings}


class ToyTensor(Typed):
    __slots__ = ("__weakref__", "array")

    def __init__(self, array):
        self.array = array
        BOOKS.change("toy", array.nbytes)
        weakref.finalize(self, BOOKS.change, "toy", -array.nbytes, BOOKS.now)

    @property
    def type(self):
        return type_of(self.array)


class StrictModel(Model):
    def __init__(self, backend, segment):
        self.backend, self.segment, self.is_loaded, self.running = backend, segment, False, 0

    def load(self):
        BOOKS.require(not self.is_loaded, "loaded twice")
        self.is_loaded = True
        BOOKS.loads[self.segment.key] += 1
        BOOKS.change(self.backend.place, self.segment.weight_bytes)

    def run(self, inputs, caller):
        (given,), backend = inputs, self.backend
        work = self.segment.recipe["work"] * type_of(given).shape[0]
        BOOKS.require(self.is_loaded, "run while unloaded")
        BOOKS.require(isinstance(given, ToyTensor) == (backend.place == "toy"), "a tensor from the wrong place")
        with BOOKS.lock:
            if backend.work_used + work > backend.work:
                raise WorkExceeded
            backend.work_used += work
            self.running += 1
        try:
            time.sleep(BOOKS.delay)
            result = getattr(given, "array", given) + self.segment.recipe["add"]
            caller.allow(result.nbytes)
            return [ToyTensor(result) if backend.place == "toy" else result]
        finally:
            with BOOKS.lock:
                backend.work_used -= work
                self.running -= 1

    def unload(self):
        BOOKS.require(not self.running, "unloaded while running")
        if self.is_loaded:
            self.is_loaded = False
            BOOKS.change(self.backend.place, -self.segment.weight_bytes)


class StrictBackend(Backend):
    needs_child = False
    work = work_used = 0

    @classmethod
    def devices(cls):
        return [Device("cpu"), Device("toy", is_software=True)]

    @classmethod
    def inspect(cls, file):
        model = json.loads(file.data)
        kind = TensorType("float32", (None, WIDTH)) if model["free"] else TENSOR
        return Inspection(Signature({"x": kind}, {"y": kind}, sum(model["weights"]) * MiB))

    @classmethod
    def prepare(cls, job):
        model = json.loads(job.file.data)
        groups = [[each] for each in model["weights"]] if job.segment_bytes else [model["weights"]]
        names = ["x", *(f"h{index}" for index in range(len(groups) - 1)), "y"]
        segments = tuple(
            Segment(
                f"{job.file.data} {index}/{len(groups)}",
                (names[index],),
                (names[index + 1],),
                sum(group) * MiB,
                carry_bytes=TENSOR.nbytes,
                cached=False,
                recipe={"work": int(model["work"] * model["greed"] * MiB), "add": model["add"] * len(group)},
            )
            for index, group in enumerate(groups)
        )
        timing = Timing(model["scaling"] and Scaling(*model["scaling"]))
        return ModelFacts(
            segments, model["work"] * MiB, TENSOR.nbytes, {"y": TENSOR}, seconds=model["seconds"], timing=timing
        )

    def identity(self):
        return "strict"

    def start(self):
        pass

    def open(self, file, segment, settings, threads):
        return StrictModel(self, segment)

    def resize_work(self, nbytes):
        BOOKS.require(not self.work_used, "work memory resized during a run")
        BOOKS.change(self.place, nbytes - self.work)
        self.work = nbytes

    def upload(self, array):
        return ToyTensor(array.copy())

    def download(self, tensor):
        return tensor.array.copy()

    def close(self):
        self.resize_work(0)
