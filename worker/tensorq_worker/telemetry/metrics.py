"""The metrics port: Prometheus metrics, liveness and readiness."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from typing import Any, Protocol, get_args

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tensorq_broker.admin.inspector import Inspector
from tensorq_broker.admin.status import Status
from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.records import ErrorCode

from ..config.settings import SettingError
from .meter import Meter

_REDIS_WAIT = 0.5  # Seconds that a scrape waits for the figures that come from Redis.

_HISTOGRAMS = {
    "batch_rows": "Rows in a step.",
    "queue_seconds": "From a request's arrival in Redis to its start.",
    "step_seconds": "Time in the model, for one step.",
}
_GAUGES = {
    "version": "The version being served.",
    "model_up": "0 while the model is out of service, after it broke or crashed.",
    "redis_up": "1 if the last lease renewal reached Redis.",
    "step_age_seconds": "How long the oldest running step has run.",
    "backlog": "Unanswered requests, of all workers.",
    "oldest_queued_seconds": "The wait of the oldest request that no worker holds.",
    "dead_letters": "Requests in the dead stream.",
}


class Served(Protocol):
    """What is shown of one model."""

    name: str
    meter: Meter
    version: Any
    is_connected: bool
    failure: BaseException | None


class Watched(Protocol):
    """What is shown of a worker."""

    is_serving: bool

    @property
    def services(self) -> Sequence[Served]: ...


class MetricsPort(Collector):
    """Listens from the start, so that a worker is live, though not ready, while it loads."""

    def __init__(self, host: str, port: int, inspector: Inspector) -> None:
        self.worker: Watched | None = None
        self._inspector = inspector
        self._asking = threading.Lock()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, body = answer(self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_LATEST)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                """A scrape is not an event."""

        try:
            server = ThreadingHTTPServer((host, port), Handler)
        except OSError as error:
            raise SettingError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        services = self.worker.services if self.worker else []
        statuses = self._statuses([service.name for service in services])
        labels = ["model"]
        requests = CounterMetricFamily(
            "tensorq_requests", "Requests settled by this worker.", labels=["model", "outcome"]
        )
        reclaims = CounterMetricFamily("tensorq_reclaims", "Entries taken over.", labels=labels)
        busy = CounterMetricFamily(
            "tensorq_busy_seconds",
            "Time in steps; its rate is the devices' busy share.",
            labels=labels,
        )
        histograms = {
            n: HistogramMetricFamily(f"tensorq_{n}", h, labels=labels)
            for n, h in _HISTOGRAMS.items()
        }
        gauges = {
            n: GaugeMetricFamily(f"tensorq_{n}", h, labels=labels) for n, h in _GAUGES.items()
        }
        for service in services:
            model, meter = [service.name], service.meter
            for outcome in ("done", *get_args(ErrorCode)):
                requests.add_metric([*model, outcome], meter.outcomes[outcome])
            reclaims.add_metric(model, meter.reclaims)
            busy.add_metric(model, meter.busy_seconds)
            for name, family in histograms.items():
                histogram = getattr(meter, name)
                bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric(model, buckets, histogram.total)
            gauges["version"].add_metric(model, service.version.number)
            gauges["model_up"].add_metric(model, not service.failure)
            gauges["redis_up"].add_metric(model, service.is_connected)
            gauges["step_age_seconds"].add_metric(model, meter.timer.oldest_age())
            if status := statuses.get(service.name):
                gauges["backlog"].add_metric(model, status.backlog)
                gauges["oldest_queued_seconds"].add_metric(
                    model, (status.oldest_queued_ms or 0) / 1000
                )
                gauges["dead_letters"].add_metric(model, status.dead)
        yield from (requests, reclaims, busy, *histograms.values(), *gauges.values())

    def _statuses(self, models: list[str]) -> dict[str, Status]:
        """Those that Redis gives in time. While it is silent, only one thread waits for it."""
        statuses = {}

        def ask() -> None:
            if self._asking.acquire(timeout=_REDIS_WAIT):
                try:
                    for model in models:
                        with suppress(Unavailable, Refused):
                            statuses[model] = self._inspector.status(model)
                finally:
                    self._asking.release()

        asking = threading.Thread(target=ask, daemon=True)
        asking.start()
        asking.join(_REDIS_WAIT)
        return statuses

    def _answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self._registry)
        if path == "/livez":
            return HTTPStatus.OK, b"live\n"
        if path != "/readyz":
            return HTTPStatus.NOT_FOUND, b"try /metrics, /livez or /readyz\n"
        worker = self.worker
        if (
            worker
            and worker.is_serving
            and all(s.is_connected and not s.failure for s in worker.services)
        ):
            return HTTPStatus.OK, b"ready\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
