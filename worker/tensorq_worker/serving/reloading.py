"""Keeping a worker's models as their folders say: loading, swapping and unloading them."""

import math
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from tensorq_broker.errors import Refused, Unavailable

from ..config.settings import SettingError
from ..loading.lineups import LineupLoader
from ..model.protocol import LoadError, Model
from ..telemetry import log
from .heap import settle_heap
from .repository import Repository
from .service import Service
from .worker import Worker

_TICK = 0.05
_SOON = 0.5
# A few tasks run at once. One that is slow stops counting, so that it delays no other; but each may
# hold a model, so there is a limit to those too. Some places are kept for models with requests.
_FEW_TASKS, _SLOW_SECONDS, _MOST_TASKS, _MOST_URGENT_TASKS = 4, 1.0, 16, 24


@dataclass
class _Followed:
    loader: LineupLoader | None = None  # None until a folder of the repository has been read.
    look_at: float = 0.0
    retry_at: float = 0.0  # Before then, not even a waiting request gets it another load.
    busy_since: float | None = None  # It has one task at a time.
    is_new: bool = False  # Its first load has not been tried.
    has_requests: bool = False  # Only for a new one.
    is_gone: bool = False
    complaint: str = ""


class Reloader:
    def __init__(
        self, worker: Worker, loaders: Mapping[str, LineupLoader], repository: Repository | None
    ) -> None:
        self._worker = worker
        self._repository = repository
        self._followed = {name: _Followed(each, _next_look(each)) for name, each in loaders.items()}
        self._retired: weakref.WeakSet[Model] = weakref.WeakSet()
        self._lock = threading.Lock()  # For `_retired`.
        self._task_ended = threading.Event()
        worker.is_loading = repository is not None
        for name, loader in loaders.items():
            self._note_retired(name, loader)

    def start(self) -> None:
        bodies = [self._deal_tasks, self._free_memory, *([self._scan] if self._repository else [])]
        for body in bodies:
            threading.Thread(target=body, name="reload", daemon=True).start()

    def _deal_tasks(self) -> None:
        while not self._worker.has_stopped:
            self._task_ended.wait(_TICK)
            self._task_ended.clear()
            now, followed = time.monotonic(), list(self._followed.items())
            ages = [now - each.busy_since for _, each in followed if each.busy_since is not None]
            for name, each in sorted(followed, key=lambda pair: pair[1].look_at):
                is_free = each.busy_since is None and self._followed.get(name) is each
                if not (is_free and self._worker.is_serving):
                    continue
                service = self._worker.service(name)
                is_urgent = (service.is_wanted if service else each.has_requests) or each.is_gone
                if is_urgent and now >= each.retry_at:
                    has_place = len(ages) < _MOST_URGENT_TASKS
                elif now >= each.look_at or (service and _is_due_to_unload(service)):
                    quick = sum(age < _SLOW_SECONDS for age in ages)
                    has_place = quick < _FEW_TASKS and len(ages) < _MOST_TASKS
                else:
                    continue
                if has_place:
                    each.busy_since = now
                    ages.append(0)
                    threading.Thread(target=self._task, args=(name, each), daemon=True).start()

    def _task(self, name: str, followed: _Followed) -> None:
        try:
            self._update(name, followed)
            followed.complaint = ""
        except Exception as error:  # What is served is still good.
            followed.retry_at = time.monotonic() + _SOON
            if followed.complaint != str(error) and not isinstance(error, Unavailable):
                followed.complaint = str(error)
                if isinstance(error, LoadError | SettingError | Refused):
                    log.warning("load_failed", model=name, cause=followed.complaint)
                else:
                    log.failure("load_failed", error, expected=(), model=name)
        if followed.loader:
            self._note_retired(name, followed.loader)
            followed.look_at = _next_look(followed.loader)
        elif self._repository:
            followed.look_at = time.monotonic() + (self._repository.scan_interval or math.inf)
        followed.is_new, followed.has_requests, followed.busy_since = False, False, None
        self._task_ended.set()

    def _update(self, name: str, followed: _Followed) -> None:
        service, loader = self._worker.service(name), followed.loader
        if followed.is_gone:
            if service:
                self._worker.remove(name)
                log.info("model_removed", model=name)
            del self._followed[name]
        elif service and loader and _is_due_to_unload(service):
            if self._worker.swap(service.lineup.unloaded()):
                log.info("unloaded", model=name)
        elif service and loader:
            self._reload(service, loader)
        elif self._repository:
            followed.loader = self._repository.loader(name, loader)
            self._worker.add(self._repository.first_lineup(name, followed.loader))

    def _reload(self, service: Service, loader: LineupLoader) -> None:
        present, is_wanted = service.lineup, service.is_wanted
        must_be_loaded = present.is_loaded or is_wanted
        lineup = loader.next(present, service.consumer.shadow_turn, must_be_loaded)
        if lineup != present:
            self._worker.swap(lineup if must_be_loaded else lineup.unloaded())
        if is_wanted:
            log.info("loaded", model=service.name)

    def _scan(self) -> None:
        """Follow the repository's folders. A new model that has requests is loaded first."""
        assert self._repository
        scan_at = 0.0
        while not self._worker.has_stopped:
            if time.monotonic() >= scan_at:
                scan_at = time.monotonic() + (self._repository.scan_interval or math.inf)
                self._follow(self._repository)
            new = {name: each for name, each in self._followed.copy().items() if each.is_new}
            self._worker.is_loading = bool(new)
            with suppress(Unavailable):
                for name in self._repository.with_requests(list(new)):
                    new[name].has_requests = new[name].is_new
            time.sleep(_TICK)

    def _follow(self, repository: Repository) -> None:
        if (names := repository.names()) is not None:
            for name in names:
                self._followed.setdefault(name, _Followed(is_new=True))
            for name, each in self._followed.copy().items():
                each.is_gone |= name not in names and name not in repository.taken

    def _note_retired(self, name: str, loader: LineupLoader) -> None:
        service = self._worker.service(name)
        in_use = {version.model for version in service.lineup.every_version} if service else set()
        with self._lock:
            self._retired.update(set(loader.versions.models) - in_use)

    def _free_memory(self) -> None:
        """A collection stops every thread, so at most a twentieth of the time goes to them."""
        pause = _SOON
        while not self._worker.has_stopped:
            time.sleep(pause)
            began, count = time.monotonic(), len(self._retired)
            if count:
                settle_heap()
            is_stuck = 0 < count == len(self._retired)  # A long request may hold one.
            pause = min(2 * pause, 60) if is_stuck else max(_SOON, 20 * (time.monotonic() - began))


def _next_look(loader: LineupLoader) -> float:
    interval = loader.versions.settings.reload_interval or math.inf
    return time.monotonic() + (min(interval, _SOON) if loader.awaits_shadow else interval)


def _is_due_to_unload(service: Service) -> bool:
    limit = service.settings.idle_unload
    if not limit or service.is_active or service.failure:
        return False
    return service.meter.idle_seconds() >= limit and service.lineup.is_loaded
