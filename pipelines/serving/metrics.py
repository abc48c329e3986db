"""What `/metrics` reports, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tightrope.serving.request_memory import RequestMemory
from tightrope.serving.served import Served


class Metrics:
    """Counts requests as they end, and reads all other figures when Prometheus asks."""

    def __init__(self, served: Mapping[str, Served], memory: RequestMemory, streams: Sized, budget: int | None) -> None:
        self._served, self._memory, self._streams, self._budget = served, memory, streams, budget
        self.registry = registry = CollectorRegistry()
        labels = ["pipeline", "protocol", "status"]
        self._requests = Counter("tightrope_requests", "Inference requests.", labels, registry=registry)
        self._seconds = Histogram("tightrope_request_seconds", "Time to an answer.", ["pipeline"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, name: str, protocol: str, status: int, seconds: float) -> None:
        """Count one inference request that has ended."""
        name = name if name in self._served else ""  # Or clients could add series without end.
        self._requests.labels(name, protocol, int(status)).inc()
        if status == 200:
            self._seconds.labels(name).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Give the figures that are read afresh. Prometheus' client calls this."""
        memory = self._memory
        yield GaugeMetricFamily("tightrope_requests_under_way", "Requests admitted or waiting.", memory.requests)
        yield GaugeMetricFamily("tightrope_request_memory_bytes", "What requests hold.", memory.held)
        yield GaugeMetricFamily("tightrope_request_memory_limit_bytes", "What they may hold.", memory.capacity)
        yield GaugeMetricFamily("tightrope_streams", "Open sequences.", len(self._streams))
        if self._budget:
            yield GaugeMetricFamily("tightrope_budget_bytes", "The budget on the host.", self._budget)
        loads = CounterMetricFamily("tightrope_model_loads", "Loads of weights.", labels=["pipeline", "model"])
        steps = CounterMetricFamily("tightrope_step_seconds", "Time in each step.", labels=["pipeline", "step"])
        for name, served in self._served.items():
            stats = served.pipeline.stats()
            for model, count in stats.loads.items():
                loads.add_metric([name, model], count)
            for step, seconds in stats.seconds.items():
                steps.add_metric([name, step], seconds)
        yield from (loads, steps)
