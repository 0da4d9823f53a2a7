"""A worker: one service for each of its models, watched until it is told to stop or all fail."""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.consumer import Consumer
from tensorq_broker.queue.keys import Keys
from tensorq_broker.transport.link import Link

from ..admission.served import Version
from ..execution.isolation import Broken
from ..telemetry import log
from ..telemetry.meter import Meter
from .gate import Gate
from .service import Service

_TICK = 0.05
_BURST_EVERY = 0.2
_FAILED_GRACE = 0.5  # Seconds for a failed service's blocked claims to return.
_LAST_WORDS = 2.0  # Seconds past the grace for handing back, if Redis is slow.
_FIRST_RESTART, _SLOWEST_RESTART = 0.5, 30.0


class Worker:
    def __init__(self, link: Link, namespace: str, versions: Sequence[Version]) -> None:
        self.name = _unique_name()
        self.is_serving = False
        self._settings = versions[0].settings  # For those that all models share.
        self._gate = Gate()
        self._links = ExitStack()
        self._replacing = threading.Lock()
        self._reported: dict[str, Service] = {}  # Each model's last failed service.
        self.services = [
            Service(self._consumer(link, namespace, version), version, self._gate, Meter())
            for version in versions
        ]

    def run(self, should_stop: Callable[[], bool]) -> int:
        """Serve until `should_stop()`, which is asked every few ms. Returns the exit code."""
        with self._links:
            for service in self.services:
                service.start()
            self.is_serving = True
            log.info("ready", worker=self.name)
            burst_at = 0.0
            while not should_stop() and self._can_go_on():
                if self._settings.burst and time.monotonic() >= burst_at:
                    burst_at = time.monotonic() + _BURST_EVERY
                    if self._is_drained():
                        break
                time.sleep(_TICK)
            with self._replacing:
                self.is_serving = False
            log.info("stopping", worker=self.name)
            self._drain(should_stop)
            self._can_go_on()  # Logs what failed during the drain.
            log.info("stopped", worker=self.name)
        return int(any(service.failure for service in self.services))

    def swap(self, version: Version) -> Version:
        """Serve another version of one of the models. Returns the version that it replaces."""
        with self._replacing:
            (service,) = (each for each in self.services if each.name == version.model_name)
            retired = service.version
            service.swap(version)
        return retired

    def _consumer(self, link: Link, namespace: str, version: Version) -> Consumer:
        keys, ttl_ms = Keys(namespace, version.model_name), version.settings.result_ttl * 1000
        renewal_link = self._links.enter_context(Link(link.address))
        return Consumer(link, keys, self.name, round(ttl_ms), renewal_link)

    def _can_go_on(self) -> bool:
        """A failed model is restarted while another serves. A stuck step ends the process, since
        nothing else can end its thread."""
        is_stuck = False
        for place, service in enumerate(self.services):
            limit = service.settings.step_timeout
            if service.meter.timer.oldest_age() > limit:
                is_stuck = True
                if not isinstance(service.failure, TimeoutError):
                    log.error("step_timeout", model=service.name, seconds=limit)
                service.failure, self._reported[service.name] = TimeoutError(), service
            elif service.failure and self._reported.get(service.name) is not service:
                self._reported[service.name] = service
                event = "broken" if isinstance(service.failure, Broken) else "crashed"
                log.failure(event, service.failure, (Broken, Refused), model=service.name)
                threading.Thread(target=self._restart, args=(place,), daemon=True).start()
        return not is_stuck and not all(service.failure for service in self.services)

    def _restart(self, place: int) -> None:
        """Hand back what a failed service holds, and replace it once its model works again."""
        failed, pause = self.services[place], _FIRST_RESTART
        failed.drain(time.monotonic() + _FAILED_GRACE)
        while self.is_serving and self.services[place] is failed:
            time.sleep(pause)
            pause = min(2 * pause, _SLOWEST_RESTART)
            try:
                failed.check_model()
                with self._replacing:
                    if self.is_serving:
                        service = Service(failed.consumer, failed.version, self._gate, failed.meter)
                        service.start()
                        self.services[place] = service
            except Exception as error:
                log.warning("still_failing", model=failed.name, cause=error)

    def _is_drained(self) -> bool:
        try:
            return not any(each.consumer.backlog() for each in self.services if not each.failure)
        except Unavailable:
            return False

    def _drain(self, keep_alive: Callable[[], object]) -> None:
        now, drains = time.monotonic(), []
        for service in self.services:
            deadline = now + (_FAILED_GRACE if service.failure else self._settings.grace)
            drain = threading.Thread(target=service.drain, args=(deadline,), daemon=True)
            drain.start()
            drains.append((drain, deadline + _LAST_WORDS))
        for drain, limit in drains:
            while drain.is_alive() and time.monotonic() < limit:
                keep_alive()
                drain.join(_TICK)


def _unique_name() -> str:
    # Neither a dyno's name nor a container's process id is unique across restarts.
    host = re.sub(r"[^A-Za-z0-9_.-]", "-", os.environ.get("DYNO") or socket.gethostname())
    return f"{host[:32]}-{os.getpid()}-{secrets.token_hex(3)}"
