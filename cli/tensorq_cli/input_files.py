"""One request's inputs, from a file."""

import zipfile
from pathlib import Path

import numpy as np

from tensorq import Signature
from tensorq_broker.errors import Malformed, brief
from tensorq_broker.wire import codec, json_codec
from tensorq_broker.wire.tensors import Tensors, as_array, as_tensors

_ARRAYS, _TABLES = (".npy", ".npz"), (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")


def check_file(file: Path) -> None:
    if not file.is_file():
        raise Malformed(f"{file} is a folder" if file.is_dir() else f"{file} does not exist")
    if file.stat().st_size > 8 * codec.MAX_REQUEST_BYTES:
        raise Malformed(f"{file} is too large for one request; use `tensorq bulk run`")


def needs_signature(file: Path) -> bool:
    return file.suffix.lower() not in (*_ARRAYS, ".json")


def read_inputs(file: Path, signature: Signature | None = None) -> Tensors:
    """Arrays, JSON or a table. Any other file is one row of bytes, such as an encoded image."""
    check_file(file)
    suffix = file.suffix.lower()
    if signature and {suffix, Path(file.stem).suffix.lower()} & {*_TABLES}:
        from tensorq import bulk

        return bulk.read(file, signature)
    try:
        if suffix == ".json":
            return _from_json(json_codec.parse(file.read_bytes(), exact=True), signature)
        if suffix not in _ARRAYS:
            return _from_bytes(file.read_bytes(), signature)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return as_tensors(loaded)
        return as_tensors(loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        is_pickle = suffix in _ARRAYS and "pickle" in str(error)
        cause = "it is no plain NumPy file, and pickles are never loaded" if is_pickle else error
        raise Malformed(f"cannot read {file}: {cause}") from None


def signature_named_in(file: Path) -> str | None:
    """The `signature_name` of a request body for TensorFlow Serving."""
    if file.suffix.lower() != ".json" or b'"signature_name"' not in (text := file.read_bytes()):
        return None
    body = json_codec.parse(text)
    name = body.get("signature_name") if isinstance(body, dict) and _is_body(body) else None
    return str(name) if name else None


def _is_body(document: dict[str, object]) -> bool:
    return document.keys() - {"signature_name"} in ({"instances"}, {"inputs"})


def _from_json(document: object, signature: Signature | None) -> Tensors:
    specs = signature.inputs if signature else {}
    if isinstance(document, dict) and _is_body(document):
        inner = document.get("instances", document.get("inputs"))
        # With no signature to ask, "inputs" is more likely the name of an input.
        is_name = document.keys() <= specs.keys() if signature else document.keys() == {"inputs"}
        if not is_name or isinstance(inner, dict):
            document = inner
    if isinstance(document, list) and document and isinstance(document[0], dict):
        document = _columns(document)
    values = json_codec.by_name(document)
    dtypes = {name: spec.declared_dtype for name, spec in specs.items()}
    only = next(iter(dtypes.values())) if len(dtypes) == 1 else None
    return {n: json_codec.as_tensor(n, value, dtypes.get(n, only)) for n, value in values.items()}


def _columns(rows: list[object]) -> dict[str, list[object]]:
    columns: dict[str, list[object]] = {}
    for place, row in enumerate(rows):
        if not isinstance(row, dict) or (place and row.keys() != columns.keys()):
            raise Malformed(
                f"row {place} does not have the names of the first, {brief([*columns])}"
            )
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def _from_bytes(content: bytes, signature: Signature | None) -> Tensors:
    specs = signature.inputs if signature else {}
    names = [name for name, spec in specs.items() if spec.dtype == "bytes"]
    if len(names) != 1:
        raise Malformed(
            f"it must be a {', '.join([*_ARRAYS, '.json', *_TABLES])} file, unless the model has "
            "one input of bytes"
        )
    shape = specs[names[0]].shape
    return {names[0]: as_array(content).reshape([1] * (1 if shape is None else len(shape)))}
