"""One process's metrics, for Prometheus."""

import os
from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    """Processes share a port, so each series names its `process`."""

    def __init__(self, in_flight: Callable[[], int], held_bytes: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()
        process = os.getpid()
        for name, help, read in (
            ("tensorq_gateway_in_flight", "Calls being answered.", in_flight),
            ("tensorq_gateway_held_bytes", "The size of their requests.", held_bytes),
        ):
            Gauge(name, help, ["process"], registry=registry).labels(process).set_function(read)
        seconds = Histogram(
            "tensorq_gateway_call_seconds",
            "From a call's start to its reply. A status of 499 is a caller who hung up.",
            ["process", "api", "model", "status"],
            buckets=_BUCKETS,
            registry=registry,
        )

        @cache
        def calls(api: str, model: str, status: int) -> Histogram:
            return seconds.labels(process, api, model, status)

        self.calls = calls

    def page(self) -> bytes:
        return generate_latest(self._registry)
