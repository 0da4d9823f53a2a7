"""Letting idle models rest. They then have no threads, and one thread watches all their queues."""

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from tensorq_broker.errors import Refused, Unavailable
from tensorq_broker.queue.watching import with_requests
from tensorq_broker.transport.link import Link

from ..telemetry import log
from .reporting import RESTING_REPORT_SECONDS
from .service import Service

# With more models than this, their idle threads and claims would add up.
FEW_MODELS = 4
REST_AFTER_SECONDS = 5.0
_TICK = 0.1


class _Worker(Protocol):
    is_serving: bool

    @property
    def services(self) -> Sequence[Service]: ...

    def rest(self, service: Service) -> None: ...

    def wake(self, service: Service) -> None: ...


class Resting:
    def __init__(self, worker: _Worker, link: Link) -> None:
        self._worker = worker
        self._link = link
        self._tired: set[Service] = set()  # On their way to rest.

    def start(self) -> None:
        for body in (self._watch, self._tend):
            threading.Thread(target=body, name="resting", daemon=True).start()

    def _watch(self) -> None:
        while self._worker.is_serving:
            services = self._worker.services
            watched = {s.name: s for s in services if not (s.is_active or s.is_wanted or s.failure)}
            if not watched:
                time.sleep(_TICK)
                continue
            try:
                keys = [service.consumer.keys for service in watched.values()]
                for name in with_requests(self._link, keys, _TICK):
                    self._worker.wake(watched[name])
            except Unavailable:
                time.sleep(_TICK)

    def _tend(self) -> None:
        """Send the heartbeats of resting models, and put idle ones to rest."""
        while self._worker.is_serving:
            services = self._worker.services
            for service in services:
                try:
                    if service.failure or service in self._tired:
                        continue
                    if service.is_active:
                        self._rest_if_idle(service, len(services) > FEW_MODELS)
                    elif time.monotonic() >= service.reported_at + RESTING_REPORT_SECONDS:
                        service.stay_listed()
                except Unavailable:
                    pass
                except Refused as error:
                    service.failure = error
            time.sleep(_TICK)

    def _rest_if_idle(self, service: Service, is_one_of_many: bool) -> None:
        limits = [service.settings.idle_unload, is_one_of_many * REST_AFTER_SECONDS]
        if not any(limit and service.meter.idle_seconds() >= limit for limit in limits):
            return
        if service.consumer.backlog():
            service.meter.note_request()
        else:
            self._tired.add(service)
            threading.Thread(target=self._rest, args=(service,), daemon=True).start()

    def _rest(self, service: Service) -> None:
        try:
            self._worker.rest(service)
            self._link.drop_idle_connections()
        except Refused as error:
            log.warning("rest_failed", model=service.name, cause=error)
        finally:
            self._tired.remove(service)
