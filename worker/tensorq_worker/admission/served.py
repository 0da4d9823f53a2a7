"""A loaded version of a model, and its signatures as the loop calls them."""

from collections.abc import Sequence
from functools import partial

from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.signatures import choose as choose_name
from tensorq_broker.wire.tensors import Tensors

from ..config.settings import Settings
from ..model.merging import Merging, Verdict, by_rule
from ..model.protocol import Model, StepError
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
        self.share_sizes = _share_sizes(settings, self.share_rows)
        self.merging = Merging(
            by_rule(signature, settings.batching, self.writes_state),
            run=partial(self.replicas.run_whole, name),
            most_rows=self.share_rows,
            on_change=partial(_announce, self.model_name, self.version, name),
        )
        self.known_good: Tensors | None = None  # An input that has worked.
        self.refusal: str | None = None  # What it raised, if it accepted no made-up input.

    def check_outputs(self, names: Sequence[str]) -> None:
        for name in set(names) - self.signature.outputs.keys():
            has = sorted(self.signature.outputs)
            raise Malformed(f"there is no output {brief(name)}; {self.model_name} gives {has}")

    def is_broken(self) -> StepError | None:
        """The error, if an input that has worked now raises."""
        try:
            if self.known_good is not None and not self.writes_state:
                self.replicas.run_whole(self.name, self.known_good)
        except StepError as error:
            return error
        return None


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


def _share_sizes(settings: Settings, share_rows: int) -> tuple[int, ...]:
    sizes = settings.batch_sizes or (tuple(4**n for n in range(9)) if settings.xla else ())
    return (*(size for size in sizes if size < share_rows), share_rows) if sizes else ()
