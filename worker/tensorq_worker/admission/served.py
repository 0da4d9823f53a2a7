"""A loaded version of a model, and its signatures as the loop calls them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.signatures import choose as choose_name
from tensorq_broker.wire.tensors import Tensors

from ..config.settings import Settings
from ..model.merging import Merging, Verdict, by_rule
from ..model.protocol import Model
from ..model.replicas import Replicas
from ..telemetry import log
from .fitting import Fitter
from .padding import Padding, check_padding


class ServedSignature:
    """One signature of one version."""

    def __init__(self, version: "Version", name: str, signature: Signature) -> None:
        settings = version.settings
        self.model_name = version.model_name
        self.version = version.number
        self.name = name
        self.signature = signature
        self.replicas = version.replicas
        self.writes_state = version.model.writes_state
        self.padding = Padding(signature, settings)
        self.fitter = Fitter(version.model_name, signature, self.padding)
        self.share_rows = -(-settings.max_batch_size // self.replicas.count)
        self.share_sizes = _share_sizes(settings, self.share_rows, version.model.devices[0])
        self.merging = Merging(
            by_rule(signature, settings.batching, self.writes_state),
            run=partial(self.replicas.run_whole, name, replica=0),
            most_rows=self.share_rows,
            most_bytes=settings.max_waiting_bytes,
            on_change=partial(_announce, self.model_name, self.version, name),
        )
        self.known_good: Tensors | None = None  # An input that has worked.
        self.refusal: str | None = None  # What it raised, if it accepted no made-up input.

    def check_outputs(self, names: Sequence[str]) -> None:
        for name in set(names) - self.signature.outputs.keys():
            has = sorted(self.signature.outputs)
            raise Malformed(f"there is no output {brief(name)}; {self.model_name} gives {has}")


class Version:
    def __init__(self, model_name: str, number: int, model: Model, settings: Settings) -> None:
        check_padding(model.signatures, settings)
        self.model_name = model_name
        self.number = number
        self.model = model
        self.settings = settings
        self.replicas = Replicas(model)
        self.signatures = {
            name: ServedSignature(self, name, sig) for name, sig in model.signatures.items()
        }

    @property
    def published(self) -> dict[str, Signature]:
        """The signatures as clients see them, with what `tensorq.toml` adds."""
        return {
            name: replace(s.signature, optional=s.fitter.optional, padded=tuple(s.padding.fills))
            for name, s in self.signatures.items()
        }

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
                batching=describe(served.merging.verdict),
            )


def describe(verdict: Verdict) -> str:
    if not verdict.is_final:
        return f"undecided: {verdict.reason}"
    return f"requests {'merge' if verdict.merges else 'run alone'}: {verdict.reason}"


def _announce(model: str, version: int, signature: str, verdict: Verdict) -> None:
    log.info(
        "probed", model=model, version=version, signature=signature, batching=describe(verdict)
    )


def _share_sizes(settings: Settings, share_rows: int, device: str) -> tuple[int, ...]:
    """The row counts that a replica's share is filled up to; none, if any count will do.

    XLA compiles for each new count. On a GPU, cuDNN also tunes and some layers compile for each.
    """
    sizes = settings.batch_sizes
    if sizes == () and (settings.xla or device.startswith("gpu")):
        sizes = tuple((4 if settings.xla else 2) ** power for power in range(17))
    return (*(size for size in sizes if size < share_rows), share_rows) if sizes else ()
