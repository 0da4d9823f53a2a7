"""Deciding whether a new version may take traffic, and sharing the verdict through Redis."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from tensorq_broker.errors import Unavailable
from tensorq_broker.queue.rollouts import Fault, Verdict, Verdicts

from ..admission.served import Version
from ..telemetry import log
from .checking import find_fault, gives_only_finite_values

_MAX_PREDECESSORS = 3
_PASSED = Verdict(None)


class Vetting:
    """One model's. `is_strict` while it has a [rollout] table."""

    def __init__(self, verdicts: Verdicts) -> None:
        self.is_strict = False
        self._verdicts = verdicts
        self._known: dict[str, Verdict] = {}  # Written again if Redis loses them.

    def has_verdict(self, files: str) -> bool:
        return files in self._known

    def objection(self, files: str) -> str | None:
        """Why an earlier check, by any worker, holds the version back."""
        if stored := self._verdicts.read(files):
            self._known[files] = stored
        elif files in self._known:
            self._write(files, self._known[files], overrule=False)
        return self._reason(self._known.get(files, _PASSED).fault)

    def check(self, files: str, new: Version, predecessors: Iterable[Version]) -> str | None:
        """Compare `new` with the first of `predecessors`. Returns why it is held back."""
        fault = None
        for before in islice(predecessors, _MAX_PREDECESSORS):
            # If that one gives NaN as well, it may have been held back by a verdict that is lost.
            if (fault := find_fault(before, new)) or gives_only_finite_values(before):
                break
        if reason := self._reason(fault):
            self._write(files, Verdict(fault), overrule=True)
        elif fault:
            remedy = "with a [rollout] table, such a version is held back"
            which = {"model": new.model_name, "version": new.number}
            log.warning("version_breaks_callers", **which, cause=fault.reason, remedy=remedy)
        return reason

    def approve(self, files: str, is_pinned: bool = False) -> None:
        """Note that a version is served, so that a restart does not check it again."""
        known = self._known.get(files)
        if known != _PASSED:
            # Another worker's objection stands, unless a pin or this worker has overruled it.
            self._write(files, _PASSED, overrule=is_pinned or known is not None)

    def forget_all_but(self, numbers: Collection[int]) -> None:
        self._known = {f: v for f, v in self._known.items() if int(f.partition(":")[0]) in numbers}
        self._verdicts.forget_all_but(numbers)

    def _reason(self, fault: Fault | None) -> str | None:
        return fault.reason if fault and (fault.is_not_finite or self.is_strict) else None

    def _write(self, files: str, verdict: Verdict, overrule: bool) -> None:
        self._known[files] = verdict
        with suppress(Unavailable):
            self._verdicts.write(files, verdict, overrule)
