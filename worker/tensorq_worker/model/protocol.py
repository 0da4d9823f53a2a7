"""All that the worker knows of a model. `runtime` fits SavedModels to it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.tensors import Tensors

from ..config.settings import Settings

ModelCall = Callable[[Tensors], Tensors]


class LoadError(Exception):
    """The model cannot be served. The message is one line that says why."""


class StepError(Exception):
    """The model raised."""


class OutOfMemory(StepError):
    """The step may succeed with fewer rows."""


class Model(Protocol):
    @property
    def signatures(self) -> Mapping[str, Signature]: ...

    @property
    def devices(self) -> Sequence[str]:
        """One for each replica."""

    @property
    def writes_state(self) -> bool: ...

    def examples(self) -> Sequence[tuple[str, Tensors]]:
        """Warm-up requests that came with the model, each with its signature's name."""

    def compiled(self, signature: str) -> ModelCall | None:
        """The signature on the only replica, through a compiler, if that is known to be safe."""

    def run(self, signature: str, shares: Sequence[Tensors | None]) -> Sequence[Tensors | None]:
        """One step: each replica runs its share, or rests if that is `None`. Thread-safe."""


Load = Callable[[Path, Settings], Model]
