"""Frames and lists of dicts as inputs, and results as frames."""

import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tensorq import Ragged, Signature
from tensorq._tables import inputs_of, is_table
from tensorq_broker.errors import Malformed
from tests.support.models import Function, spec

BIG = 11400714819323198485
PEOPLE = {
    "age": spec(None, 1),
    "city": spec(None, 1, dtype="bytes"),
    "id": spec(None, dtype="uint64"),
    "member": spec(None, 1, dtype="bool"),
}
RECORDS = [
    {"note": "x", "Age": 30, "city": "Oslo", "id": BIG, "member": True},
    {"note": None, "Age": None, "city": "Bodø", "id": 7, "member": False},
]
FRAME = pd.DataFrame(RECORDS, index=["b", "a"])
ARROW = pa.Table.from_pandas(FRAME, preserve_index=False)
TABLES = {
    "records": RECORDS,
    "pandas": FRAME,
    "objects": FRAME.astype(object),
    "nullable": FRAME.convert_dtypes(),
    "categorical": FRAME.astype("category"),
    "arrow-backed": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "indexed": FRAME.set_index("city"),
    "arrow": pa.concat_tables([ARROW[:1], ARROW[1:]]),
    "batch": ARROW.to_batches()[0],
    "polars": pl.from_arrow(ARROW),
    "polars categorical": pl.from_arrow(ARROW).cast({"city": pl.Categorical}),
}


def fed(table, **inputs):
    assert is_table(table)
    return inputs_of(table, Signature(inputs, {}))


def listed(table, **inputs):
    return {name: tensor.tolist() for name, tensor in fed(table, **inputs).items()}


@pytest.mark.parametrize("has_arrow", [True, False])
@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_same_inputs(kind, has_arrow, monkeypatch):
    if not has_arrow and kind not in ("arrow", "batch"):
        monkeypatch.setitem(sys.modules, "tensorq._tables.arrow", None)
    inputs = fed(TABLES[kind], **PEOPLE)
    np.testing.assert_array_equal(inputs.pop("age"), np.float32([[30], [np.nan]]), strict=True)
    assert {name: array.tolist() for name, array in inputs.items()} == {
        "city": [[b"Oslo"], ["Bodø".encode()]],
        "id": [BIG, 7],
        "member": [[True], [False]],
    }


@pytest.mark.parametrize(
    "table",
    [
        [{"n": 1}, {}],
        pd.DataFrame({"n": pd.array([1, None], "Int64")}),
        pl.DataFrame({"n": [1, None]}),
        pd.DataFrame({"n": [1, np.nan]}),
    ],
)
def test_a_null_for_an_integer_names_its_cell(table):
    with pytest.raises(Malformed, match=r"row 1 of the table: .*column 'n'"):
        fed(table, n=spec(None, 1, dtype="int64"))


def test_columns_are_converted_before_they_are_joined():
    frame = pd.DataFrame({"a": [2**53 + 1], "b": [2.0], "c": [Decimal(3)], "d": [True]})
    assert listed(frame, x=spec(None, 4, dtype="int64")) == {"": [[2**53 + 1, 2, 3, 1]]}
    assert listed(frame, x=spec(None, 2, 2, dtype="int64")) == {"x": [[[2**53 + 1, 2], [3, 1]]]}


@pytest.mark.parametrize("build", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_of_lists(build):
    even = fed(build({"x": [[1.0, None], None, [3.0, 4.0]], "y": [1, 2, 3]}), x=spec(None, 2, 1))
    np.testing.assert_array_equal(even["x"][..., 0], [[1, np.nan], [np.nan] * 2, [3, 4]])
    uneven = build({"x": [[1, 2], [], [3], [4, 5]]})
    ragged = spec(None, None, dtype="int32", ragged=True)
    assert listed(uneven, x=ragged) == {"x": [[1, 2], [], [3], [4, 5]]}
    with pytest.raises(Malformed, match=r"shapes \(2\) and \(0\)"):
        fed(uneven, x=spec(None, None))


def test_a_column_of_images():
    images = np.arange(12.0).reshape(2, 2, 3)
    assert listed(pd.Series(list(images)), x=spec(None, 2, 3)) == {"x": images.tolist()}
    with pytest.raises(Malformed, match=r"shape \(2, 3\), and 'x' takes \(3, 2\); transpose"):
        fed(pd.Series(list(images)), x=spec(None, 3, 2))


def test_a_frame_or_series_that_has_the_inputs_shape_is_that_array():
    assert listed(pd.DataFrame({"a": [1], "x": [2]}), x=spec(None, 2)) == {"": [[1, 2]]}
    assert listed(pd.Series([1, 2, 3]), x=spec(None, 3)) == {"": [1, 2, 3]}
    assert listed(pl.Series([1, 2, 3]), x=spec(None, 1)) == {"x": [[1], [2], [3]]}
    masked = {"ids": spec(None, None), "mask": spec(None, None)}
    assert listed(pd.Series([1, 2, 3]), **masked) == {"": [1, 2, 3]}


def test_a_table_without_rows_and_one_without_the_columns():
    assert fed(FRAME[:0], **PEOPLE)["city"].shape == (0, 1)
    with pytest.raises(Malformed, match=r"no column 'a'; its columns are \['c'\]"):
        inputs_of(pd.DataFrame({"c": [1]}), Signature(dict.fromkeys("ab", spec(None, 1)), {}, ()))


def test_arrays_dicts_and_lists_are_not_tables():
    assert not any(map(is_table, [np.ones(2), {"x": [1]}, [[1]], [], "text", Ragged([1], [0, 1])]))


def test_importing_the_sdk_imports_no_frame_library():
    code = "import sys, tensorq; sys.exit(bool({'pandas', 'polars', 'pyarrow'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_result_as_a_frame_and_as_plain_values(serve, client):
    def function(x):
        words = np.array([[b"n\xc3\xa9"], [b"b"]], object)
        raw = np.array([b"\xff", b"a"], object)
        parts = Ragged([1, 2, 3], [0, 3, 3])
        return {"y": x, "wide": np.hstack([x, -x]), "word": words, "raw": raw, "parts": parts}

    outputs = {
        "y": spec(None, 1),
        "wide": spec(None, 2),
        "word": spec(None, 1, dtype="bytes"),
        "raw": spec(None, dtype="bytes"),
        "parts": spec(None, None, dtype="int64", ragged=True),
    }
    serve(Function(function, outputs=outputs), batching="off")
    result = client.predict("m", [[1], [2]])
    frame = result.to_pandas()
    assert frame[["y", "word", "raw"]].values.tolist() == [[1, "né", b"\xff"], [2, "b", b"a"]]
    assert [cell.tolist() for cell in (*frame["wide"], *frame["parts"])] == [
        *([1, -1], [2, -2]),
        *([1, 2, 3], []),
    ]
    assert json.loads(json.dumps(result.to_dict())) == {
        "y": [[1], [2]],
        "wide": [[1, -1], [2, -2]],
        "word": [["né"], ["b"]],
        "raw": [{"b64": "/w=="}, "a"],
        "parts": [[1, 2, 3], []],
    }
