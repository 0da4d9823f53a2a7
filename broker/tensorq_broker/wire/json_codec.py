"""Tensors as JSON, for people at a prompt: nested lists, with bytes as text or `{"b64": ...}`."""

import base64
import json
from collections.abc import Mapping
from itertools import accumulate, chain
from typing import Any

from ..errors import Malformed, brief
from .tensors import MAX_RANK, Ragged, Tensor, Tensors, as_tensors


def decode(text: bytes | str) -> Tensors:
    document = parse(text)
    if isinstance(document, dict):
        return as_tensors({name: _even_or_ragged(value) for name, value in document.items()})
    return as_tensors(_even_or_ragged(document))


def parse(text: bytes | str) -> object:
    """Parse JSON, turning `{"b64": ...}` into bytes and refusing a name that stands twice."""
    try:
        return json.loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise Malformed(f"the JSON is nested too deeply; the limit is {MAX_RANK} axes") from None
    except ValueError as error:
        raise Malformed(f"not valid JSON: {error}") from None


def encode(tensors: Mapping[str, Tensor]) -> str:
    return json.dumps({name: tensor.tolist() for name, tensor in tensors.items()}, default=_plain)


def _object(pairs: list[tuple[str, Any]]) -> object:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise Malformed(f"a name stands twice among {brief([name for name, _ in pairs])}")
    if fields.keys() == {"b64"} and isinstance(fields["b64"], str):
        return base64.b64decode(fields["b64"], validate=True)
    return fields


def _even_or_ragged(value: object) -> object:
    is_rows = isinstance(value, list) and all(isinstance(row, list) for row in value)
    if isinstance(value, list) and is_rows and len(set(map(len, value))) > 1:
        return Ragged(list(chain.from_iterable(value)), [0, *accumulate(map(len, value))])
    return value


def _plain(value: bytes | complex) -> object:
    if isinstance(value, complex):
        return [value.real, value.imag]
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}
