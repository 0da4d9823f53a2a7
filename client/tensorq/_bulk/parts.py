"""The output: a Parquet data set of one part for each chunk, beside the plan that made them."""

import math
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown
from tensorq_broker.wire.signatures import TensorSpec
from tensorq_broker.wire.tensors import DTYPES, Array, Ragged, Tensor

from .feeding import has_rows_axis, row_shape
from .plan import Chunk, Plan
from .scoring import Answer
from .sources import filesystem

# Parquet readers pass over names that begin with "_" or ".".
_PLAN_FILE, _UNFINISHED = "_tensorq.json", ".unfinished-"
_OWN_COLUMNS = ("row", "version", "error")


class Parts:
    def __init__(self, location: str) -> None:
        self._shown = shown(location)
        self._fs, self._root = filesystem(location)

    def stored_plan(self) -> Plan | None:
        names = self._names()
        if _PLAN_FILE in names:
            return Plan.loads(self._fs.cat_file(f"{self._root}/{_PLAN_FILE}"))
        if any(not name.startswith(".") for name in names):
            raise Malformed(
                f"{self._shown} is not empty, and is no bulk job's output; choose another"
            )
        return None

    def begin(self, plan: Plan) -> None:
        self._fs.makedirs(self._root, exist_ok=True)
        without_secrets = replace(plan, source=shown(plan.source), out=shown(plan.out))
        self._put(_PLAN_FILE, without_secrets.dumps().encode())

    def failed_rows(self, chunks: int) -> dict[int, int]:
        """For each chunk whose part is there."""
        names = self._names()
        return {index: self.failed_in(index) for index in range(chunks) if _part(index) in names}

    def has(self, index: int) -> bool:
        return bool(self._fs.exists(f"{self._root}/{_part(index)}"))

    def failed_in(self, index: int) -> int:
        with self._fs.open(f"{self._root}/{_part(index)}", "rb") as file:
            return int(pq.read_schema(file).metadata[b"failed_rows"])

    def write(self, index: int, table: pa.Table) -> int:
        failed = len(table) - table["error"].null_count
        sink = pa.BufferOutputStream()
        # Dictionaries cost most of the writing time, and rarely help with scores.
        table = table.replace_schema_metadata({"failed_rows": str(failed)})
        pq.write_table(table, sink, use_dictionary=["version", "error"], write_statistics=["row"])
        self._put(_part(index), sink.getvalue().to_pybytes())
        return int(failed)

    def sweep(self) -> None:
        for name in self._names():
            if name.startswith(_UNFINISHED):
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._root}/{name}")

    def _put(self, name: str, data: bytes) -> None:
        draft = f"{self._root}/{_UNFINISHED}{secrets.token_hex(8)}"
        with self._fs.open(draft, "wb") as file:
            file.write(data)
            if "file" in self._fs.protocol:  # Or a power cut could leave a part named, and empty.
                file.flush()
                os.fsync(file.fileno())
        self._fs.mv(draft, f"{self._root}/{name}")

    def _names(self) -> set[str]:
        if not self._fs.exists(self._root):
            return set()
        return {
            path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._root, detail=False)
        }


def _part(index: int) -> str:
    return f"part-{index:07}.parquet"


def build_part(
    plan: Plan,
    chunk: Chunk,
    keys: pa.Array | None,
    answers: Sequence[Answer],
    errors: Mapping[int, str],
) -> pa.Table:
    """Every part has the same schema, which the signature decides, even if all its rows failed."""
    answered = np.concatenate([np.empty(0, np.int64), *(answer.places for answer in answers)])
    order = np.full(chunk.rows, -1)
    order[answered] = np.arange(len(answered))
    in_order = pa.array(order, mask=order < 0)

    columns = {"row": pa.array(np.arange(chunk.first_row, chunk.first_row + chunk.rows))}
    if plan.key:
        columns[f"key_{plan.key}" if plan.key in _OWN_COLUMNS else plan.key] = keys
    for name, spec in plan.signature.outputs.items():
        pieces = [_as_arrow(answer.result[name], len(answer.places), spec) for answer in answers]
        column = pa.chunked_array(pieces, _arrow_type(spec)).take(in_order)
        columns[f"output_{name}" if name in (*_OWN_COLUMNS, *columns) else name] = column
    versions = [answer.result.info.version for answer in answers]
    repeated = np.repeat(np.array(versions, np.int64), [len(answer.places) for answer in answers])
    columns["version"] = pa.array(repeated).take(in_order)
    messages = [errors.get(place) for place in range(chunk.rows)] if errors else None
    columns["error"] = (
        pa.array(messages, pa.string()) if messages else pa.nulls(chunk.rows, pa.string())
    )
    return pa.table(columns)


def _depth(spec: TensorSpec) -> int:
    """How deeply a row's values are nested in lists. Those of unknown rank are flattened."""
    shape = row_shape(spec)
    return 1 if shape is None else len(shape)


def _arrow_type(spec: TensorSpec) -> pa.DataType:
    kind = pa.binary() if spec.dtype == "bytes" else pa.from_numpy_dtype(DTYPES[spec.dtype])
    for _ in range(_depth(spec)):
        kind = pa.list_(kind)
    return kind


def _as_arrow(tensor: Tensor, rows: int, spec: TensorSpec) -> pa.Array:
    if isinstance(tensor, Ragged):
        lists = pa.ListArray.from_arrays(tensor.row_splits.astype(np.int32), _nested(tensor.values))
    elif spec.shape is None:
        lists = _nested(tensor.reshape(rows, tensor.size // rows))
    else:
        lists = _nested(tensor if has_rows_axis(spec) else tensor[None])
    if len(lists) != rows:
        raise Malformed(f"an output has {len(lists)} rows for {rows}; leave it out with --outputs")
    return lists


def _nested(array: Array) -> pa.Array:
    nested = pa.array(array.ravel(), pa.binary() if array.dtype.hasobject else None)
    for axis in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested
