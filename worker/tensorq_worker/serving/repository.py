"""Opening models: those that a worker is given, and those that it finds in a repository."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorq_broker.errors import brief
from tensorq_broker.queue.keys import Keys, is_name
from tensorq_broker.queue.rollouts import Verdicts
from tensorq_broker.queue.watching import with_requests
from tensorq_broker.transport.link import Link

from ..admission.lineup import Lineup
from ..config.settings import SETTINGS, Settings
from ..loading.lineups import LineupLoader
from ..loading.sources import Source
from ..loading.versions import VersionLoader
from ..loading.vetting import Vetting
from ..model.protocol import Load, LoadError
from ..telemetry import log

_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class Opener:
    link: Link
    namespace: str
    load: Load

    def loader(self, source: Source, name: str, settings: Settings) -> LineupLoader:
        vetting = Vetting(Verdicts(self.link, Keys(self.namespace, name)))
        return LineupLoader(VersionLoader(source, name, settings, self.load), vetting)

    def first_lineup(self, name: str, loader: LineupLoader) -> Lineup:
        """Under `idle_unload` it is loaded too, to find its signatures, and then unloaded."""
        lineup = loader.first()
        if lineup.serving.settings.idle_unload and not self.with_requests([name], 0):
            return lineup.unloaded()
        return lineup

    def with_requests(self, names: list[str], seconds: float) -> set[str]:
        keys = [Keys(self.namespace, name) for name in names]
        return with_requests(self.link, keys, seconds) if names else set()


@dataclass
class Repository:
    """A folder in which each folder is a model."""

    folder: Source
    opener: Opener
    given: Mapping[str, Any]  # What flags and variables set.
    shared: Settings
    taken: Collection[str]  # The names of models that the worker was given by path.
    _warned: set[tuple[str, str]] = field(default_factory=set)

    @property
    def scan_interval(self) -> float:
        return self.shared.reload_interval

    def names(self) -> list[str] | None:
        """`None` if the folder cannot be read just now."""
        try:
            names = self.folder.folders()
        except LoadError as error:
            self._warn("repository_unreadable", str(error))
            return None
        for name in names:
            if not is_name(name):
                self._warn("path_ignored", f"{brief(name)} is not 1 to 128 of A-Z a-z 0-9 _ . : -")
            elif name in self.taken:
                self._warn("path_ignored", f"the worker was given another model called {name!r}")
        return [name for name in names if is_name(name) and name not in self.taken]

    def with_requests(self, names: list[str]) -> set[str]:
        return self.opener.with_requests(names, _WATCH_SECONDS)

    def loader(self, name: str, last: LineupLoader | None) -> LineupLoader:
        """The one of the last try remembers what has failed, so it stays if the settings have."""
        source = self.folder.child(name)
        settings = self._settings(source)
        if last and last.versions.settings == settings:
            return last
        return self.opener.loader(source, name, settings)

    def first_lineup(self, name: str, loader: LineupLoader) -> Lineup:
        lineup = self.opener.first_lineup(name, loader)
        if self._settings(loader.versions.source) != loader.versions.settings:
            raise LoadError("its files are still changing")
        return lineup

    def _settings(self, source: Source) -> Settings:
        config = source.config()
        shared = {n: getattr(self.shared, n) for n, each in SETTINGS.items() if each.per_process}
        for key in (config.keys() & shared.keys()) - self.given.keys():
            if config[key] != shared[key]:
                cause = f"{source.config_shown} sets {key}, which a worker has only once"
                self._warn("setting_ignored", f"{cause}; pass {SETTINGS[key].flag}")
        return Settings(**{**config, **shared, **self.given})

    def _warn(self, event: str, cause: str) -> None:
        if (event, cause) not in self._warned:
            self._warned.add((event, cause))
            log.warning(event, repository=self.folder.shown, cause=cause)
