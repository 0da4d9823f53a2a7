"""A worker as a process: start-up, signals, reloading, and the last resort against a hang."""

import faulthandler
import gc
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorq_broker.admin import server_checks
from tensorq_broker.admin.inspector import Inspector
from tensorq_broker.errors import Refused
from tensorq_broker.queue.keys import Keys
from tensorq_broker.transport.backoff import persist
from tensorq_broker.transport.link import Link
from tensorq_broker.transport.server_facts import server_facts

from ..admission.lineup import Lineup
from ..config.settings import Settings, resolve
from ..loading.sources import Source
from ..loading.versions import VersionLoader
from ..model.protocol import Load, LoadError, Model
from ..telemetry import log
from .worker import Worker

_CONNECT_SECONDS = 3.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(
    arguments: Sequence[str],
    given: Mapping[str, Any],
    link: Link,
    namespace: str,
    prepare: Callable[[Settings], Load],
) -> int:
    """Serve `[NAME=]PATH` arguments until SIGTERM. Returns the exit code.

    `prepare` is slow, as it imports TensorFlow, so all that can fail quickly comes before it.
    """
    sources = _by_name([Source(argument) for argument in arguments])
    settings = resolve(given, {name: source.config() for name, source in sources.items()})
    shared = next(iter(settings.values()))
    log.configure(shared.log_format, sys.stderr)
    for name, source in sources.items():
        source.candidates()
        _check_server(link, Keys(namespace, name))
    port = None
    if shared.metrics_port:
        from ..telemetry.metrics import MetricsPort

        inspector = Inspector(Link(link.address), namespace)  # Scrapes must not delay requests.
        port = MetricsPort(shared.metrics_host, shared.metrics_port, inspector)

    signals = _Signals()
    log.info("loading", models=",".join(sources), redis=link.address, namespace=namespace)
    load = prepare(shared)
    libraries = [
        VersionLoader(source, name, settings[name], load) for name, source in sources.items()
    ]
    worker = Worker(link, namespace, [library.first() for library in libraries])
    if port:
        port.worker = worker
    for library, each in zip(libraries, worker.services, strict=True):
        if interval := each.settings.reload_interval:
            reloading = (library, worker, each.name, interval)
            threading.Thread(target=_reload, args=reloading, daemon=True).start()

    settle_heap()
    signals.is_serving = True
    watchdog = _Watchdog(max(each.step_timeout for each in settings.values()))

    def should_stop() -> bool:
        watchdog.feed()
        return signals.stop

    try:
        return worker.run(should_stop)
    finally:
        faulthandler.cancel_dump_traceback_later()
        signals.ignore()


class _Signals:
    """Sets a plain flag: a handler that took a lock could deadlock on a repeated signal."""

    def __init__(self) -> None:
        self.stop = self.is_serving = False
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)

    def ignore(self) -> None:
        """Python drops its handlers as it exits, and a late signal would then kill."""
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, number: int, frame: object) -> None:
        was_stopping, self.stop = self.stop, True
        if not self.is_serving and not was_stopping:
            raise SystemExit(0)  # Nothing is held yet.


class _Watchdog:
    """Ends the process from C if native code keeps the GIL, when no Python thread could."""

    def __init__(self, step_timeout: float) -> None:
        self._limit = step_timeout + 3
        self._feed_at = 0.0

    def feed(self) -> None:
        if time.monotonic() >= self._feed_at:
            self._feed_at = time.monotonic() + 1
            faulthandler.dump_traceback_later(self._limit, exit=True)


def _by_name(sources: list[Source]) -> dict[str, Source]:
    named: dict[str, Source] = {}
    for source in sources:
        if named.setdefault(source.name, source) is not source:
            raise LoadError(
                f"two models are called {source.name!r}; tell them apart with NAME=PATH"
            )
    return named


def _check_server(link: Link, keys: Keys) -> None:
    deadline = time.monotonic() + _CONNECT_SECONDS
    persist(
        lambda: link.call(keys.model, "EXISTS", keys.model), lambda: time.monotonic() > deadline
    )
    facts = server_facts(link, keys.model)
    if "redis_version" in facts:
        if (version := server_checks.judge_version(facts)).level != "ok":
            raise Refused(f"the server at {link.address} is {version.found}; {version.remedy}")
        if (eviction := server_checks.judge_eviction(facts)).level != "ok":
            log.warning("eviction", model=keys.name, found=eviction.found, remedy=eviction.remedy)


def settle_heap() -> None:
    """Free retired graphs, which are cycles, and spare later collections TensorFlow's objects."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # A batch allocates thousands of objects, and leaves no cycles.


def _reload(library: VersionLoader, worker: Worker, name: str, interval: float) -> None:
    retired: weakref.WeakSet[Model] = weakref.WeakSet()
    while True:
        time.sleep(interval)
        try:
            if version := library.better():
                retired.add(worker.service(name).version.model)  # type: ignore[union-attr]
                worker.swap(Lineup.of(version))
        except Exception as error:  # The version that is served is still good.
            log.failure("load_failed", error, expected=(), model=name)
        if retired:
            settle_heap()
