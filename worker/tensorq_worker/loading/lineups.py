"""Loading the versions that a model's folder and its `[rollout]` table call for."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from tensorq_broker.errors import Unavailable
from tensorq_broker.queue.rollouts import ShadowTurn
from tensorq_broker.transport.backoff import persist

from ..admission.lineup import Lineup, Shadow
from ..admission.served import Version
from ..config.rollout import Rollout, Trial
from ..config.settings import SettingError
from ..model.protocol import LoadError
from .versions import Files, VersionLoader
from .vetting import Vetting

_EDIT_SECONDS = 0.1  # An editor may leave the file empty for a moment.
_GIVE_BACK_SECONDS = 10


@dataclass
class _Look:
    """What one look at the folder goes by."""

    present: Version | None  # The version that serves, loaded or not.
    have: dict[int, Version]  # Those that need no load, unless their files have changed.
    held_back: dict[int, str] = field(default_factory=dict)


class LineupLoader:
    def __init__(self, versions: VersionLoader, vetting: Vetting) -> None:
        self.versions = versions
        self.awaits_shadow = False  # It could not be loaded yet, so look again soon.
        self._vetting = vetting
        self._table: Rollout | None = None  # The last good one.
        self._numbers: set[int] = set()

    def first(self) -> Lineup:
        """Raises if the table is invalid, or if there is no version to serve."""
        self._table = self.versions.rollout()
        lineup = self._lineup(_Look(None, {}), None, None)
        self.versions.has_served = True
        return lineup

    def next(self, present: Lineup, turn: ShadowTurn, must_be_loaded: bool) -> Lineup:
        """What should replace `present`; equal to it if nothing should."""
        self._read_table()
        have = {v.number: v for v in present.every_version if v.is_loaded or not must_be_loaded}
        is_waking = must_be_loaded and not present.is_loaded  # The shadow must not delay that.
        return self._lineup(_Look(present.serving, have), present, None if is_waking else turn)

    def _read_table(self) -> None:
        try:
            table = self.versions.rollout()
            if table != self._table:
                time.sleep(_EDIT_SECONDS)
                self._table = table if self.versions.rollout() == table else self._table
            self.versions.withdraw_complaint("rollout_ignored")
        except SettingError as error:
            self.versions.complain("rollout_ignored", None, error)

    def _lineup(self, look: _Look, present: Lineup | None, turn: ShadowTurn | None) -> Lineup:
        table, self._vetting.is_strict = self._table or Rollout(), self._table is not None
        numbers = [candidate.number for candidate in self.versions.candidates()]
        if present and self._numbers - {*numbers}:
            self._vetting.forget_all_but(numbers)
        self._numbers = {*numbers}
        if table.serve is None:
            serving = self._latest([n for n in numbers if n not in table.on_trial], look)
        else:
            serving = self._pinned(table.serve, look)
        versions = {n: version for n in table.answering if (version := self._named(n, look))}
        versions[serving.number] = serving
        labels = {label: n for label, n in table.labels.items() if n in versions}
        for label, number in present.labels.items() if present else ():
            # A label stays where it was while the version that it has moved to does not load.
            if label in table.labels.keys() - labels.keys() and number in look.have:
                labels[label], _ = number, versions.setdefault(number, look.have[number])
        canary = table.canary if table.canary and table.canary.version in versions else None
        self.awaits_shadow = False
        shadow = table.shadow and self._shadow(table.shadow, serving, look, turn)
        return Lineup(serving.number, versions, labels, canary, shadow, look.held_back)

    def _pinned(self, number: int, look: _Look) -> Version:
        if version := self._named(number, look):
            if version.settings.check_versions and isinstance(version.files, Files):
                self._vetting.approve(self.versions.fingerprint(version.files), is_pinned=True)
            return version
        return self._as_before(look)

    def _named(self, number: int, look: _Look) -> Version | None:
        try:
            return self._get(self.versions.files(number), look)
        except LoadError as error:
            self._hold_back(number, "load_failed", str(error), look)
            return look.have.get(number)  # What is loaded is still whole.

    def _latest(self, numbers: list[int], look: _Look) -> Version:
        for place, number in enumerate(numbers):
            is_unchanged = False
            try:
                files = self.versions.files(number)
                is_unchanged = look.present is not None and look.present.files == files
                if is_unchanged and len(numbers) == 1:
                    return self._get(files, look)
                if version := self._vetted(files, numbers[place + 1 :], look):
                    return version
            except LoadError as error:
                self._hold_back(number, "load_failed", str(error), look)
            is_present = look.present is not None and look.present.number == number
            if is_present and number in look.have and not is_unchanged:
                break  # Its files are being replaced; what is loaded is still whole.
        return self._as_before(look)

    def _vetted(self, files: Files, lower: list[int], look: _Look) -> Version | None:
        if not self.versions.settings.check_versions:
            return self._get(files, look)
        number, fingerprint = files.candidate.number, self.versions.fingerprint(files)
        reason = self._vetting.objection(fingerprint)
        if not reason:
            version = self._get(files, look, keep=False)
            if predecessors := self._predecessors(version, fingerprint, lower, look):
                reason = self._vetting.check(fingerprint, version, predecessors)
            if not reason:
                self._vetting.approve(fingerprint)
                look.have[number] = version
                return version
        self._hold_back(number, "version_held_back", reason, look)
        return None

    def _predecessors(
        self, new: Version, fingerprint: str, lower: list[int], look: _Look
    ) -> Iterator[Version] | None:
        """What to check `new` against; `None` if it needs no check."""
        present = look.present
        is_rollback = present and (new.number < present.number or new.files == present.files)
        if is_rollback or new.model.writes_state:
            return None
        if present and present.is_loaded:
            return None if present.model.writes_state else iter([present])
        return None if self._vetting.has_verdict(fingerprint) else self._loaded(lower, look)

    def _loaded(self, numbers: list[int], look: _Look) -> Iterator[Version]:
        for number in numbers:
            with suppress(LoadError):
                files = self.versions.files(number)
                if not self._vetting.objection(self.versions.fingerprint(files)):
                    if number in look.have and not look.have[number].is_loaded:
                        del look.have[number]
                    if (version := self._get(files, look)).model.writes_state:
                        return
                    yield version

    def _shadow(
        self, trial: Trial, serving: Version, look: _Look, turn: ShadowTurn | None
    ) -> Shadow | None:
        try:
            if serving.model.writes_state:
                raise LoadError("a model that writes state cannot have a shadow")
            if serving.settings.max_attempts == 1:
                raise LoadError("with max_attempts = 1, a shadow that kills would fail requests")
            files = self.versions.files(trial.version)
            fingerprint = self.versions.fingerprint(files)
            if turn and turn.is_off(fingerprint):
                raise LoadError("a worker died while it ran this shadow, so it is switched off")
            version = self._get_in_turn(files, fingerprint, look, turn) if turn else None
            if version and version.model.writes_state:
                raise LoadError("it writes state, so it cannot be a shadow")
        except LoadError as error:
            self._hold_back(trial.version, "shadow_off", str(error), look)
            return None
        self.awaits_shadow = version is None
        return Shadow(version, trial.share, fingerprint) if version else None

    def _get_in_turn(
        self, files: Files, fingerprint: str, look: _Look, turn: ShadowTurn
    ) -> Version | None:
        """A shadow may kill its worker as early as its warm-up."""
        if (version := look.have.get(files.candidate.number)) and version.files == files:
            return version
        if self.versions.writes_state(files):
            raise LoadError("it writes state, so it cannot be a shadow")
        try:
            return self._get(files, look) if turn.take(fingerprint) == "taken" else None
        finally:
            deadline = time.monotonic() + _GIVE_BACK_SECONDS
            with suppress(Unavailable):
                persist(turn.give_back, give_up=lambda: time.monotonic() > deadline)

    def _get(self, files: Files, look: _Look, keep: bool = True) -> Version:
        version = look.have.get(files.candidate.number)
        if not (version and version.files == files):
            version = self.versions.load(files)
        if keep:
            look.have[version.number] = version
        return version

    def _as_before(self, look: _Look) -> Version:
        if look.present and look.present.number in look.have:
            return look.have[look.present.number]
        if look.present and isinstance(look.present.files, Files):
            with suppress(LoadError):
                return self._get(look.present.files, look)
        reason = next(iter(look.held_back.values()), "it has no version to serve")
        raise LoadError(f"cannot serve {self.versions.source.shown}: {reason}")

    def _hold_back(self, number: int, event: str, reason: str, look: _Look) -> None:
        if event == "version_held_back":
            reason += f"; to serve it anyway: tensorq rollout PATH --serve {number}"
        look.held_back[number] = reason
        if look.present or event != "load_failed" or len(self._numbers) > 1:
            self.versions.complain(event, number, reason)
