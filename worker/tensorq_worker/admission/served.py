"""One loaded version of a model."""

from collections.abc import Hashable
from dataclasses import replace

from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.signatures import choose as choose_name

from ..config.settings import Settings
from ..model.protocol import Model
from ..model.replicas import Replicas
from ..model.unloaded import Unloaded
from ..telemetry import log
from .padding import check_padding
from .served_signature import ServedSignature as ServedSignature


class Version:
    """The model with its settings, its replicas and its signatures."""

    def __init__(self, model_name: str, number: int, model: Model, settings: Settings) -> None:
        check_padding(model.signatures, settings)
        self.model_name = model_name
        self.number = number
        self.model = model
        self.settings = settings
        self.files: Hashable = None  # Differs once the files that it came from have changed.
        self.replicas = Replicas(model)
        self.signatures = {
            name: ServedSignature(model_name, number, name, model, self.replicas, settings)
            for name in model.signatures
        }

    @property
    def published(self) -> dict[str, Signature]:
        """The signatures as clients see them, with what `tensorq.toml` adds."""
        return {
            name: replace(s.signature, optional=s.fitter.optional, padded=tuple(s.padding.fills))
            for name, s in self.signatures.items()
        }

    @property
    def is_loaded(self) -> bool:
        return not isinstance(self.model, Unloaded)

    def unloaded(self) -> "Version":
        """A stand-in that says the same of itself, and holds none of the model's memory."""
        if not self.is_loaded:
            return self
        twin = Version(self.model_name, self.number, Unloaded(self.model), self.settings)
        twin.files = self.files
        twin.replicas.output_row_bytes = self.replicas.output_row_bytes
        for name, served in self.signatures.items():
            twin.signatures[name].merging.verdict = served.merging.verdict
        return twin

    def choose(self, signature: str | None) -> ServedSignature:
        return self.signatures[choose_name(self.signatures, signature)]

    def announce(self) -> None:
        for name, served in self.signatures.items():
            log.info(
                "serving",
                model=self.model_name,
                version=self.number,
                devices=",".join(self.model.devices),
                signature=name,
                shapes=served.signature,
                batching=served.merging.verdict.description,
            )
