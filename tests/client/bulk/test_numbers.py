"""An integer input's value arrives exactly or is refused; a float input's is the nearest."""

import tempfile
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorq import InvalidInput, Signature, bulk
from tests.support.models import spec

EDGES = [2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), 2**53 + 2**29 + 1, 16777217]
NUMBERS = st.one_of(
    st.sampled_from(EDGES).map(Decimal),
    st.integers(-(2**64), 2**65).map(Decimal),
    st.integers(-300, 300).map(lambda n: Decimal(f"{n}.0")),
    st.decimals(-(10**6), 10**6, places=25),
)


def as_arrow(number):
    if number.as_tuple().exponent == 0 and -(2**63) <= number < 2**64:
        return pa.array([int(number)], pa.int64() if number < 0 else pa.uint64())
    return pa.array([number])


WRITERS = {
    "t.csv": lambda path, a, b: path.write_text(f"a,b\n{a:f},{b:f}\n"),
    "list.jsonl": lambda path, a, b: path.write_text(f'{{"x": [{a:f}, {b:f}]}}'),
    "fields.jsonl": lambda path, a, b: path.write_text(f'{{"a": {a:f}, "b": {b:f}}}'),
    "t.parquet": lambda path, a, b: pq.write_table(
        pa.table({"a": as_arrow(a), "b": as_arrow(b)}), path
    ),
}


def is_held(number, dtype):
    if "float" in dtype:
        return abs(number) < 65520 or dtype != "float16"
    return number == int(number) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=60)
@given(
    NUMBERS, NUMBERS, st.sampled_from(["int8", "int64", "uint64", "float16", "float32", "float64"])
)
@example(Decimal(11400714819323198485), Decimal(12345678901234567), "uint64")
@example(Decimal(2**53 + 1), Decimal("2.0"), "int64")
@example(Decimal(f"{2**53 + 1}.0"), Decimal(1), "int64")
@example(Decimal("1.0000000596046447753906251"), Decimal(2**53 + 2**29 + 1), "float32")
@example(Decimal("1.0004882812500000000000001"), Decimal(1), "float16")
def test_numbers_arrive_as_they_were_written(name, a, b, dtype):
    signature = Signature({"x": spec(None, 2, dtype=dtype)}, {})
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[name](path := Path(folder, name), a, b)
        if not (is_held(a, dtype) and is_held(b, dtype)):
            with pytest.raises(InvalidInput, match=dtype):
                bulk.read(path, signature)
            return
        (row,) = bulk.read(path, signature)["x"]
    assert row.dtype == dtype
    for written, arrived in zip(map(Fraction, (a, b)), row, strict=True):
        if "float" not in dtype:
            assert int(arrived) == written
            continue
        with np.errstate(over="ignore"):
            around = np.nextafter(arrived, np.array([-np.inf, np.inf], dtype))
        distances = [
            abs(Fraction(float(n)) - written) for n in (arrived, *around) if np.isfinite(n)
        ]
        assert distances[0] == min(distances)
