"""Serving the highest version that loads, and never one that is still being copied."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..admission.served import Version
from ..config.settings import Settings, resolve
from ..model.protocol import Load, LoadError
from ..telemetry import log
from .sources import Candidate, Listing, Source
from .warm_up import warm_up

_QUIET_SECONDS = 0.5  # A new version's files must stand still this long.
# A load may fail for a passing reason, so the same files are tried again, after doubling waits.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 60.0, 3600.0


class _Failure(NamedTuple):
    listing: Listing
    wait: float
    retry_at: float


def load_once(
    argument: str, given: Mapping[str, Any], prepare: Callable[[Settings], Load]
) -> Version:
    """What a worker would serve from `[NAME=]PATH`, warmed up."""
    source = Source(argument)
    (settings,) = resolve(given, {source.name: source.config()}).values()
    source.candidates()  # A wrong path should not wait for TensorFlow's import.
    return VersionLoader(source, source.name, settings, prepare(settings)).first()


class VersionLoader:
    """Loads one model's first version, and then whichever should replace it."""

    def __init__(self, source: Source, name: str, settings: Settings, load: Load) -> None:
        self._source = source
        self._name = name
        self._settings = settings
        self._load = load
        self._served: tuple[Candidate, Listing] | None = None
        self._failures: dict[Candidate, _Failure] = {}
        self._complaints: dict[int, str] = {}
        self._ignored: set[str] = set()

    def first(self) -> Version:
        problems = []
        for candidate in self._source.candidates():
            self._warn_of_ignored(candidate)
            try:
                version = self._open(candidate, self._source.listing(candidate))
            except LoadError as error:
                problems.append((candidate.number, error))
                continue
            for number, problem in problems:
                self._complain(number, problem)
            return version
        raise LoadError(f"cannot serve {self._source.shown}: {problems[0][1]}")

    def better(self) -> Version | None:
        """A version to swap in, if there is one. A version that fails to load is logged."""
        try:
            candidates = self._source.candidates()
        except LoadError as error:
            self._complain(-1, error)
            return None
        for candidate in candidates:
            self._warn_of_ignored(candidate)
            try:
                listing = self._source.listing(candidate)
                if (candidate, listing) == self._served:
                    break
                if self._is_worth_trying(candidate, listing):
                    time.sleep(_QUIET_SECONDS)
                    self._check_unchanged(candidate, listing)
                    return self._open(candidate, listing)
            except LoadError as error:
                self._complain(candidate.number, error)
            if self._served and candidate == self._served[0]:
                break  # Its files are being replaced; what is loaded is still whole.
        return None

    def _is_worth_trying(self, candidate: Candidate, listing: Listing) -> bool:
        failure = self._failures.get(candidate)
        return not failure or failure.listing != listing or time.monotonic() >= failure.retry_at

    def _open(self, candidate: Candidate, listing: Listing) -> Version:
        before = self._failures.pop(candidate, None)
        try:
            return self._warmed_up(candidate, listing)
        except Exception:
            wait = 2 * before.wait if before and before.listing == listing else _FIRST_RETRY_SECONDS
            wait = min(wait, _LAST_RETRY_SECONDS)
            self._failures[candidate] = _Failure(listing, wait, time.monotonic() + wait)
            raise

    def _warmed_up(self, candidate: Candidate, listing: Listing) -> Version:
        copy = self._source.fetch(candidate, listing)
        model = self._load(copy.path, self._settings)
        if copy.folder:  # A model may read its assets at any time.
            weakref.finalize(model, copy.folder.cleanup)
        version = Version(self._name, candidate.number, model, self._settings)
        warm_up(version)
        self._check_unchanged(candidate, listing)
        self._served = (candidate, listing)
        return version

    def _check_unchanged(self, candidate: Candidate, listing: Listing) -> None:
        if self._source.listing(candidate) != listing:
            raise LoadError("its files are still changing")

    def _warn_of_ignored(self, candidate: Candidate) -> None:
        for path, remedy in self._source.ignored(candidate):
            if path not in self._ignored:
                self._ignored.add(path)
                log.warning("path_ignored", model=self._name, path=path, remedy=remedy)

    def _complain(self, number: int, error: LoadError) -> None:
        if self._complaints.get(number) != str(error):
            self._complaints[number] = str(error)
            which = {} if number < 0 else {"version": number}
            log.warning("load_failed", model=self._name, **which, cause=error)
