"""A worker: some models' services under one name, watched until something ends them."""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence

from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.consumer import Consumer
from tensorq_broker.queue.keys import Keys
from tensorq_broker.transport.link import Link

from ..admission.served import Version
from ..execution.isolation import Broken
from ..telemetry import log
from .gate import Gate
from .service import Service

_TICK = 0.05
_BURST_EVERY = 0.2
_LAST_WORDS = 2.0  # Seconds past the deadline for handing back, if Redis is slow.


class Worker:
    def __init__(self, link: Link, namespace: str, versions: Sequence[Version]) -> None:
        self.name = _unique_name()
        self.is_serving = False
        self._settings = versions[0].settings  # For those that all models share.
        gate = Gate()
        self.services = [
            Service(self._consumer(link, namespace, version), version, gate) for version in versions
        ]

    def run(self, should_stop: Callable[[], bool]) -> int:
        """Serve until `should_stop()`, which is asked every few ms. Returns the exit code."""
        for service in self.services:
            service.start()
        self.is_serving = True
        log.info("ready", worker=self.name)
        has_failed, burst_at = False, 0.0
        while not should_stop() and not (has_failed := self._has_failed()):
            if self._settings.burst and time.monotonic() >= burst_at:
                burst_at = time.monotonic() + _BURST_EVERY
                if self._is_drained():
                    break
            time.sleep(_TICK)
        self.is_serving = False
        log.info("stopping", worker=self.name)
        self._drain(0 if has_failed else self._settings.grace)
        log.info("stopped", worker=self.name)
        return int(has_failed or self._has_failed())

    def _consumer(self, link: Link, namespace: str, version: Version) -> Consumer:
        ttl_ms = round(version.settings.result_ttl * 1000)
        return Consumer(link, Keys(namespace, version.model_name), self.name, ttl_ms)

    def _has_failed(self) -> bool:
        for service in self.services:
            failure = service.failure
            if service.meter.timer.oldest_age() > service.settings.step_timeout:
                log.error("step_timeout", model=service.name, seconds=service.settings.step_timeout)
                return True
            if failure is not None:
                log.failure(
                    "broken" if isinstance(failure, Broken) else "crashed",
                    failure,
                    expected=(Broken, Refused),
                    model=service.name,
                )
                return True
        return False

    def _is_drained(self) -> bool:
        try:
            return not any(service.consumer.backlog() for service in self.services)
        except Unavailable:
            return False

    def _drain(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        drains = [
            threading.Thread(target=service.drain, args=(deadline,), daemon=True)
            for service in self.services
        ]
        for drain in drains:
            drain.start()
        for drain in drains:
            drain.join(max(0, deadline + _LAST_WORDS - time.monotonic()))


def _unique_name() -> str:
    # Neither a dyno's name nor a container's process id is unique across restarts.
    host = re.sub(r"[^A-Za-z0-9_.-]", "-", os.environ.get("DYNO") or socket.gethostname())
    return f"{host[:32]}-{os.getpid()}-{secrets.token_hex(3)}"
