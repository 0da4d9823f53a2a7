"""Loading one version of a model, and never one that is still being copied."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..admission.served import Version
from ..config.rollout import Rollout
from ..config.settings import Settings, resolve
from ..model.protocol import Load, LoadError, Model
from ..telemetry import log
from .sources import Candidate, Listing, Source
from .warm_up import warm_up

_QUIET_SECONDS = 0.5  # A new version's files must stand still this long.
# A load may fail for a passing reason, so the same files are tried again, after doubling waits.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 60.0, 3600.0


class Files(NamedTuple):
    """A version's folder, as it was at one moment."""

    candidate: Candidate
    listing: Listing


class _Failure(NamedTuple):
    files: Files
    message: str
    wait: float
    retry_at: float


def load_once(
    argument: str, given: Mapping[str, Any], prepare: Callable[[Settings], Load]
) -> Version:
    """The pinned version of `[NAME=]PATH`, or else the highest that loads, warmed up."""
    source = Source(argument)
    (settings,) = resolve(given, {source.name: source.config()}).values()
    source.candidates()  # A wrong path should not wait for TensorFlow's import.
    return VersionLoader(source, source.name, settings, prepare(settings)).first()


class VersionLoader:
    """One model's."""

    def __init__(self, source: Source, name: str, settings: Settings, load: Load) -> None:
        self.source = source
        self.settings = settings
        self.has_served = False  # From then on, there is time to wait for new files to stand still.
        self.models: weakref.WeakSet[Model] = weakref.WeakSet()  # Those that still take memory.
        self._name = name
        self._load = load
        self._candidates: dict[int, Candidate] = {}
        # By version:
        self._loaded: dict[int, tuple[Files, bool]] = {}  # And whether it writes state.
        self._failures: dict[int, _Failure] = {}
        self._fingerprints: dict[int, tuple[Files, str]] = {}
        self._complaints: dict[tuple[str, int | None], str] = {}
        self._ignored: set[str] = set()

    def first(self) -> Version:
        """Unlike a worker's first version, it is not checked against the one before."""
        table, problems = self.rollout() or Rollout(), []
        for number in (candidate.number for candidate in self.candidates()):
            if number not in table.on_trial and table.serve in (None, number):
                try:
                    version = self.load(self.files(number))
                except LoadError as error:
                    problems.append((number, error))
                    continue
                for failed, problem in problems:
                    self.complain("load_failed", failed, problem)
                return version
        raise LoadError(f"cannot serve {self.source.shown}: {problems[0][1]}")

    def rollout(self) -> Rollout | None:
        """Raises `SettingError` if the table is invalid, or names a version that is missing."""
        if table := self.source.rollout():
            numbers = [candidate.number for candidate in self.source.candidates()]
            table.check_against(numbers, self.source.config_shown)
        return table

    def candidates(self) -> list[Candidate]:
        """The highest version first."""
        candidates = self.source.candidates()
        self._candidates = {candidate.number: candidate for candidate in reversed(candidates)}
        return candidates

    def files(self, number: int) -> Files:
        """Of one of the last `candidates`."""
        if (candidate := self._candidates.get(number)) is None:
            raise LoadError("its folder is gone")
        self._warn_of_ignored(candidate)
        return Files(candidate, self.source.listing(candidate))

    def fingerprint(self, files: Files) -> str:
        number = files.candidate.number
        if number not in self._fingerprints or self._fingerprints[number][0] != files:
            self._fingerprints[number] = (files, f"{number}:{self.source.digest(*files)}")
        return self._fingerprints[number][1]

    def writes_state(self, files: Files) -> bool:
        """Whether an earlier load has shown that."""
        return self._loaded.get(files.candidate.number) == (files, True)

    def load(self, files: Files) -> Version:
        """Load and warm up. Files that have failed lately fail again without being tried."""
        number = files.candidate.number
        before = self._failures.get(number)
        before = before if before and before.files == files else None
        if before and time.monotonic() < before.retry_at:
            raise LoadError(before.message)
        if self.has_served and files not in self._loaded.get(number, ()):
            time.sleep(_QUIET_SECONDS)
            self._check_unchanged(files)
        try:
            version = self._warmed_up(files)
        except Exception as error:
            wait = min(2 * before.wait if before else _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            self._failures[number] = _Failure(files, str(error), wait, time.monotonic() + wait)
            raise
        self._failures.pop(number, None)
        self._loaded[number] = (files, version.model.writes_state)
        return version

    def complain(self, event: str, number: int | None, cause: object) -> None:
        """Log a warning, unless it is the same as the last one."""
        if self._complaints.get((event, number)) != str(cause):
            self._complaints[event, number] = str(cause)
            which = {} if number is None else {"version": number}
            log.warning(event, model=self._name, **which, cause=str(cause))

    def withdraw_complaint(self, event: str) -> None:
        self._complaints.pop((event, None), None)

    def _warmed_up(self, files: Files) -> Version:
        copy = self.source.fetch(*files)
        model = self._load(copy.path, self.settings)
        self.models.add(model)
        if copy.folder:  # A model may read its assets at any time.
            weakref.finalize(model, copy.folder.cleanup)
        version = Version(self._name, files.candidate.number, model, self.settings)
        version.files = files
        warm_up(version)
        self._check_unchanged(files)
        return version

    def _check_unchanged(self, files: Files) -> None:
        if self.source.listing(files.candidate) != files.listing:
            raise LoadError("its files are still changing")

    def _warn_of_ignored(self, candidate: Candidate) -> None:
        for path, remedy in self.source.ignored(candidate):
            if path not in self._ignored:
                self._ignored.add(path)
                log.warning("path_ignored", model=self._name, path=path, remedy=remedy)
