"""Serving one model: the threads that claim, run and renew, from their start to a clean stop."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tensorq_broker.errors import Unavailable
from tensorq_broker.queue.consumer import Consumer
from tensorq_broker.queue.heartbeat import FEATURES, Heartbeat
from tensorq_broker.queue.keys import PRIORITIES

from ..admission.packs import takes_packs
from ..admission.requests import Checked
from ..admission.served import Version
from ..batching.handoff import Handoff
from ..batching.scheduler import BatchPolicy
from ..execution.attempts import Attempts
from ..execution.isolation import check_replicas
from ..execution.leases import Leases
from ..execution.runner import Runner
from ..telemetry import log
from ..telemetry.meter import Meter
from .gate import Gate
from .intake import Intake

# A quick step that began just before the end of the grace is waited for, so that it is not lost.
_LAST_STEP_SECONDS = 0.5


class Service:
    def __init__(self, consumer: Consumer, version: Version, gate: Gate, meter: Meter) -> None:
        settings = version.settings
        self.name = version.model_name
        self.settings = settings
        self.version = version
        self.consumer = consumer
        self.meter = meter
        version.replicas.timer = meter.timer
        self.failure: BaseException | None = None  # What ended one of its threads.
        self.is_connected = True
        self._gate = gate
        self._stopping = threading.Event()
        self._draining = threading.Lock()
        self._leases = Leases(consumer, settings)
        self._attempts = Attempts(consumer, self._leases, settings, self.meter)
        policy = BatchPolicy(
            settings.max_batch_size,
            settings.batch_timeout,
            settings.max_waiting_bytes,
            settings.concurrency,
        )
        self._handoff = Handoff(policy, consumer.now)
        self._handoff.one_at_a_time = version.model.writes_state
        self._runner = Runner(self._attempts, meter, policy)
        parts = (
            consumer,
            self._leases,
            self._attempts,
            self._handoff,
            self._runner,
            gate,
            self.meter,
        )
        intakes = [Intake(p, *parts, lambda: self.version, self._stopping) for p in PRIORITIES]
        self._intakes = [self._thread(f"claim-{each.priority}", each.run) for each in intakes]
        # One more than may step at once: it starts or settles a batch while the others step.
        self._runners = [self._thread("run", self._run) for _ in range(settings.concurrency + 1)]
        self._keeper = self._thread("renew", self._keep_leases)

    def start(self) -> None:
        self.consumer.join(self.version.published)
        self._leases.begin()
        self._renew()
        for thread in (self._keeper, *self._runners, *self._intakes):
            thread.start()
        self.version.announce()

    def swap(self, version: Version) -> None:
        """Requests that were admitted finish on the version that checked them."""
        self._handoff.one_at_a_time = version.model.writes_state
        version.replicas.timer = self.meter.timer
        self.version = version
        with suppress(Unavailable):  # The next heartbeat publishes it.
            self.consumer.join(version.published)
        version.announce()

    def check_model(self) -> None:
        """Raises `Broken` if an input that has worked now raises."""
        with self._gate:
            for served in self.version.signatures.values():
                check_replicas(served)

    def drain(self, deadline: float) -> None:
        """Finish what can be finished by `deadline`, and hand back the rest."""
        with self._draining:
            if not self._attempts.abandoned.is_set():
                self._stopping.set()
                self._finish(deadline)
                self._leave()

    def _finish(self, deadline: float) -> None:
        self._handoff.flush()
        self._join(self._intakes, deadline)
        self._hand_back([])
        while not self._handoff.wait_until_quiet(0.02) and self._has_time_for_a_step(deadline):
            pass
        left = self._handoff.withdraw(keep_begun=not (self._attempts.may_undo or self.failure))
        self._hand_back([request for request in left if not request.next_row])
        self._handoff.end()
        self._join(self._runners, max(deadline, time.monotonic() + _LAST_STEP_SECONDS))
        # A long request keeps its attempt only if the stop falls between two of its steps.
        if not self.failure and not any(thread.is_alive() for thread in self._runners):
            self._hand_back([request for request in left if request.next_row])

    def _leave(self) -> None:
        self._attempts.abandoned.set()
        with suppress(Unavailable):
            self._join([self._keeper], time.monotonic() + 1)
            if count := self.consumer.leave():
                log.warning("handed_back_unfinished", model=self.name, requests=count)

    def _has_time_for_a_step(self, deadline: float) -> bool:
        """Whether a step that begins when the running one ends would be done in time."""
        age = self.meter.timer.oldest_age()
        step = max(self._handoff.last_step_seconds or 0, age)
        rest_of_running = step - age if age else 0
        return not self.failure and time.monotonic() + rest_of_running + step < deadline

    def _hand_back(self, requests: list[Checked]) -> None:
        """Hand back `requests`, and every other entry that is owned but no longer held."""
        self._attempts.undo(requests)
        with suppress(Unavailable):
            if self.is_connected and (count := self._leases.hand_back_unheld()):
                log.info("handed_back", model=self.name, requests=count)

    def _join(self, threads: list[threading.Thread], deadline: float) -> None:
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _thread(self, role: str, body: Callable[[], None]) -> threading.Thread:
        name = f"{self.name}-{role}"
        return threading.Thread(target=self._guarded, args=(body,), name=name, daemon=True)

    def _guarded(self, body: Callable[[], None]) -> None:
        """Once anything has failed, no more requests are claimed."""
        try:
            body()
        except BaseException as error:
            if not self._attempts.abandoned.is_set():
                self.failure = self.failure or error
            self._stopping.set()

    def _run(self) -> None:
        while not self.failure and (batch := self._handoff.take()):
            step_ended = partial(self._handoff.step_ended, batch)
            with self._gate:  # A last attempt that waits at the gate must hear of a failure first.
                self._guarded(partial(self._runner.run, batch, step_ended))
            self._handoff.settled()
            del batch, step_ended  # Or an idle thread would keep a retired version alive.

    def _keep_leases(self) -> None:
        while not self._attempts.abandoned.wait(self._leases.renew_every):
            try:
                self._renew()
            except Unavailable as error:
                if self.is_connected:
                    log.warning("redis_unavailable", model=self.name, cause=error)
                self.is_connected = False
            else:
                if not self.is_connected:
                    log.info("redis_is_back", model=self.name)
                self.is_connected = True

    def _renew(self) -> None:
        version, since = self.version, self.meter.timer.oldest()
        self.consumer.heartbeat(
            Heartbeat(
                version=version.number,
                devices=list(version.model.devices),
                rows_per_replica=version.replicas.rows,
                max_batch_size=self.settings.max_batch_size,
                merging=[n for n, e in version.signatures.items() if e.merging.verdict.merges],
                features=FEATURES,
                packing=[
                    n for n, each in version.signatures.items() if takes_packs(each, self.settings)
                ],
                lease_ms=round(self.settings.lease * 1000),
                step_started_at=None if since is None else self.consumer.redis_ms(since),
            )
        )
        self._leases.renew()
