"""What a model takes and gives, as workers publish it in the `model` hash."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import Malformed, brief

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `None` in `shape` is a free axis; a `shape` of `None` is any rank."""

    dtype: str
    shape: Shape | None
    ragged: bool = False

    @property
    def has_free_rows(self) -> bool:
        return self.shape is not None and self.shape[:1] == (None,)

    def __str__(self) -> str:
        return f"{'ragged ' if self.ragged else ''}{self.dtype} {format_shape(self.shape)}"


@dataclass(frozen=True)
class Signature:
    """One way to call a model."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {spec}" for name, spec in specs.items()) or "nothing"
            for specs in (self.inputs, self.outputs)
        )
        return f"{inputs} -> {outputs}"


def format_shape(shape: Shape | None) -> str:
    if shape is None:
        return "(any shape)"
    return f"({', '.join('?' if size is None else str(size) for size in shape)})"


def choose(names: Collection[str], wanted: str | None) -> str:
    """The signature that a request means: the one it names, `serving_default`, or the only one."""
    if wanted is None and len(names) == 1:
        return next(iter(names))
    name = "serving_default" if wanted is None else wanted
    if name not in names:
        raise Malformed(f"there is no signature {brief(name)}; name one of {sorted(names)}")
    return name


def dumps(signatures: Mapping[str, Signature]) -> str:
    return json.dumps({name: asdict(signature) for name, signature in signatures.items()})


def loads(text: bytes | str) -> dict[str, Signature]:
    return {name: from_fields(fields) for name, fields in json.loads(text).items()}


def from_fields(fields: dict[str, Any]) -> Signature:
    return Signature(_specs(fields["inputs"]), _specs(fields["outputs"]))


def _specs(specs: dict[str, Any]) -> dict[str, TensorSpec]:
    return {
        name: TensorSpec(
            spec["dtype"], None if spec["shape"] is None else tuple(spec["shape"]), spec["ragged"]
        )
        for name, spec in specs.items()
    }
