"""Logging failed requests so that a flood stays readable: each cause once, and then a count."""

import threading
from dataclasses import dataclass

from tensorq_broker.causes import cause_of

from . import log

_COUNT_EVERY = 10.0  # Seconds.
_MAX_CAUSES = 10  # For each error code. Any others are counted together.
_OTHERS = "other causes"


@dataclass
class _Cause:
    message: str  # Of its latest failure.
    unlogged: int = 0


class FailureLog:
    """One model's. The last counts are logged when `ended` is set."""

    def __init__(self, model: str, ended: threading.Event) -> None:
        self._model = model
        self._ended = ended
        self._lock = threading.Lock()
        self._causes: dict[str, dict[str, _Cause]] = {}  # By error code.
        self._is_counting = False

    def add(self, code: str, request_id: str, message: str) -> None:
        with self._lock:
            causes, key = self._causes.setdefault(code, {}), cause_of(message)
            if cause := causes.get(key):
                cause.message, cause.unlogged = message, cause.unlogged + 1
            elif len(causes) >= _MAX_CAUSES:
                causes.setdefault(_OTHERS, _Cause(_OTHERS)).unlogged += 1
            else:
                causes[key] = _Cause(message)
                log.warning(code, model=self._model, id=request_id, message=message)
            if not self._is_counting:
                self._is_counting = True
                threading.Thread(target=self._keep_counting, daemon=True).start()

    def log_counts(self) -> bool:
        """A cause that has not come again is forgotten. Returns whether any is left."""
        with self._lock:
            for code, causes in self._causes.items():
                self._causes[code] = {k: cause for k, cause in causes.items() if cause.unlogged}
                for cause in self._causes[code].values():
                    log.warning(code, model=self._model, more=cause.unlogged, message=cause.message)
                    cause.unlogged = 0
            self._is_counting = any(self._causes.values())
            return self._is_counting

    def _keep_counting(self) -> None:
        while True:
            self._ended.wait(_COUNT_EVERY)
            if not self.log_counts():
                return
