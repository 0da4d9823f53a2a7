"""A pack: the tensors of several small calls, stacked on a new first axis."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgpack
import numpy as np

from .tensors import BARE, Array, Tensors

# An extra output, present if some parts failed: an error code and a message for each part, both
# empty for a part that was answered. The other outputs then hold only the answered parts.
ERRORS = "#errors"

Failure = tuple[str, str]
# Each input's name, dtype and shape. The calls in one pack agree on them.
Forms = tuple[tuple[str, str, tuple[int, ...]], ...]


def split(encoded: bytes) -> tuple[Forms, Mapping[str, Any]] | None:
    """One call's names, dtypes and shapes, and its tensors. `None` unless all of them are dense."""
    document = msgpack.unpackb(encoded, use_list=False)
    if type(document.get("dtype")) is str:
        document = {BARE: document}
    forms = [(name, t["dtype"], t["shape"]) for name, t in document.items() if len(t) == 3]
    return (tuple(forms), document) if forms and len(forms) == len(document) else None


def encode(forms: Forms, parts: Sequence[Mapping[str, Any]]) -> bytes:
    """Stack what `split` gave for calls with the same forms."""
    document = {}
    for name, dtype, shape in forms:
        pieces = [part[name]["data"] for part in parts]
        data = list(chain.from_iterable(pieces)) if dtype == "bytes" else b"".join(pieces)
        document[name] = {"dtype": dtype, "shape": (len(parts), *shape), "data": data}
    return bytes(msgpack.packb(document.get(BARE, document)))


def with_failures(outputs: Tensors, failures: Mapping[int, Failure], parts: int) -> Tensors:
    """A pack's outputs, given those of the answered parts and the others' failures by place."""
    if not failures:
        return outputs
    texts = [text.encode() for place in range(parts) for text in failures.get(place, ("", ""))]
    return outputs | {ERRORS: np.array(texts, object).reshape(parts, 2)}


def unstack(outputs: Mapping[str, Array]) -> Sequence[Tensors | Failure]:
    """Each part's failure, or its outputs as arrays that own their memory."""
    answers: list[Tensors] = []
    for name in (name for name in outputs if name != ERRORS):
        stack = outputs[name]
        # The rows of a flat array come as scalars, so those are copied by index.
        rows = stack if stack.ndim > 1 else (stack[at, ...] for at in range(len(stack)))
        if answers:
            for answer, row in zip(answers, rows, strict=True):
                answer[name] = row.copy()
        else:
            answers = [{name: row.copy()} for row in rows]
    if ERRORS not in outputs:
        return answers
    answered = iter(answers)
    return [(c.decode(), m.decode()) if c else next(answered) for c, m in outputs[ERRORS].tolist()]
