"""What is remembered of a model while it is not loaded."""

from collections.abc import Sequence

from tensorq_broker.wire.tensors import Tensors

from .protocol import Model


class Unloaded:
    """Describes the model as before, and cannot run."""

    def __init__(self, model: Model) -> None:
        self.signatures = dict(model.signatures)
        self.devices = model.devices
        self.writes_state = model.writes_state

    def examples(self) -> Sequence[tuple[str, Tensors]]:
        return []

    def compiled(self, signature: str) -> None:
        return None

    def run(self, signature: str, shares: Sequence[Tensors | None]) -> Sequence[Tensors | None]:
        raise RuntimeError("the model is not loaded")
