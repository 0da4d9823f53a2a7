"""A worker: one service for each of its models, watched until it is told to stop or all fail."""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.consumer import Consumer
from tensorq_broker.queue.keys import Keys
from tensorq_broker.transport.link import Link

from ..admission.lineup import Lineup
from ..admission.served import Version
from ..config.settings import Settings
from ..execution.fairness import Devices, Turn
from ..execution.gate import Gate
from ..execution.isolation import Broken
from ..telemetry import log
from ..telemetry.meter import Meter
from .resting import FEW_MODELS, Resting
from .service import Service

_TICK = 0.05
_BURST_EVERY = 0.2
_FAILED_GRACE = 0.5  # Seconds for a failed service's blocked claims to return.
_LAST_WORDS = 2.0  # Seconds past the grace for handing back, if Redis is slow.
_FIRST_RESTART, _SLOWEST_RESTART = 0.5, 30.0


class Worker:
    """Given `settings` for the whole process, it may begin with no model, and gain them later."""

    def __init__(
        self,
        link: Link,
        namespace: str,
        versions: Sequence[Version | Lineup],
        settings: Settings | None = None,
    ) -> None:
        lineups = list(map(Lineup.of, versions))
        self.name = _unique_name()
        self.is_serving = self.has_stopped = False
        self.is_loading = False  # Models are on their way, so it is too early to give up or burst.
        self._link, self._namespace = link, namespace
        self._renewal_link = Link(link.address)  # So that a slow settle cannot cost a lease.
        self._settings = settings or lineups[0].serving.settings
        self._gate = Gate()
        self._devices = Devices() if settings or len(lineups) > 1 else None
        self._replacing = threading.Lock()
        self._reported: dict[str, Service] = {}  # Each model's last failed service.
        self._services = {each.serving.model_name: self._new_service(each) for each in lineups}

    @property
    def services(self) -> list[Service]:
        return list(self._services.values())

    def service(self, model: str) -> Service | None:
        return self._services.get(model)

    def run(self, should_stop: Callable[[], bool]) -> int:
        """Serve until `should_stop()`, which is asked every few ms. Returns the exit code."""
        with self._renewal_link:
            for service in self.services:
                self._open(service, len(self._services) > FEW_MODELS)
            self.is_serving = True
            if self._devices or self._settings.idle_unload:
                Resting(self, self._link).start()
            log.info("ready", worker=self.name)
            burst_at = 0.0
            while not should_stop() and self._can_go_on():
                if self._settings.burst and time.monotonic() >= burst_at:
                    burst_at = time.monotonic() + _BURST_EVERY
                    if self._is_drained():
                        break
                time.sleep(_TICK)
            with self._replacing:
                self.is_serving, self.has_stopped = False, True
            log.info("stopping", worker=self.name)
            self._drain(should_stop)
            self._can_go_on()  # Logs what failed during the drain.
            log.info("stopped", worker=self.name)
        return int(any(service.failure for service in self.services))

    def add(self, lineup: Lineup) -> None:
        """Serve one more model. It rests until it has a request."""
        with self._replacing:
            if self.is_serving:
                service = self._new_service(lineup)
                self._open(service, at_rest=True)
                self._services[service.name] = service

    def remove(self, model: str) -> None:
        """Stop serving a model. Its requests wait for another worker."""
        with self._replacing:
            service = self._services.pop(model)
            self._reported.pop(model, None)
        service.drain(time.monotonic() + self._settings.grace)

    def swap(self, lineup: Lineup) -> bool:
        """Serve other versions of a model. Refused if they are unloaded, and it is active."""
        with self._replacing:
            service = self._services[lineup.serving.model_name]
            if service.is_active and not lineup.is_loaded:
                return False
            service.swap(lineup)
        if service.is_wanted:
            with suppress(Unavailable):  # It is woken again.
                self.wake(service)
        return True

    def wake(self, service: Service) -> None:
        """Start a resting model, or ask for an unloaded one to be loaded."""
        with self._replacing:
            if not self._is_current(service) or service.is_active:
                return
            service.meter.note_request()
            service.is_wanted = not service.lineup.is_loaded
            try:
                if not service.is_wanted:
                    service.start()
            except Refused as error:
                service.failure = error

    def rest(self, service: Service) -> None:
        service.drain(time.monotonic() + self._settings.grace, leave=False)
        with self._replacing:
            if self._is_current(service):
                self._services[service.name] = self._successor(service)

    def _new_service(self, lineup: Lineup) -> Service:
        keys = Keys(self._namespace, lineup.serving.model_name)
        ttl_ms = round(lineup.serving.settings.result_ttl * 1000)
        consumer = Consumer(self._link, keys, self.name, ttl_ms, self._renewal_link)
        turn = Turn(self._devices) if self._devices else nullcontext()
        return Service(consumer, lineup, self._gate, Meter(), turn)

    def _successor(self, old: Service) -> Service:
        return Service(old.consumer, old.lineup, self._gate, old.meter, old.turn)

    def _open(self, service: Service, at_rest: bool) -> None:
        if at_rest or not service.lineup.is_loaded:
            service.stay_listed()
        else:
            service.start()
        service.lineup.announce()

    def _is_current(self, service: Service) -> bool:
        return self.is_serving and self._services.get(service.name) is service

    def _can_go_on(self) -> bool:
        """A failed model is restarted while another serves. A stuck step ends the process, since
        nothing else can end its thread."""
        is_stuck, services = False, self.services
        for service in services:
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
                threading.Thread(target=self._restart, args=(service,), daemon=True).start()
        have_all_failed = services and all(service.failure for service in services)
        return not is_stuck and (self.is_loading or not have_all_failed)

    def _restart(self, failed: Service) -> None:
        """Hand back what a failed service holds, and replace it once its model works again."""
        pause = _FIRST_RESTART
        failed.drain(time.monotonic() + _FAILED_GRACE)
        while self._is_current(failed):
            time.sleep(pause)
            pause = min(2 * pause, _SLOWEST_RESTART)
            try:
                failed.check_model()
                with self._replacing:
                    if self._is_current(failed):
                        service = self._successor(failed)
                        if service.lineup.is_loaded:
                            service.start()
                        self._services[service.name] = service
            except Exception as error:
                log.warning("still_failing", model=failed.name, cause=error)

    def _is_drained(self) -> bool:
        if self.is_loading:
            return False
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
