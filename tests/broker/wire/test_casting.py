import math
from collections import deque
from decimal import Decimal, localcontext
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorq_broker.errors import Malformed
from tensorq_broker.wire import json_codec
from tensorq_broker.wire.tensors import DTYPES, as_array

# For each float dtype: its significant bits, and the exponents of its least step and its overflow.
FLOATS = {
    "float16": (11, -24, 16),
    "bfloat16": (8, -133, 128),
    "float32": (24, -149, 128),
    "float64": (53, -1074, 1024),
}
INTEGERS = [name for name in DTYPES if "int" in name]


def right_value(number, dtype):
    """What `dtype` must get for a number, worked out in fractions; None if it must be refused."""
    exact = Fraction(number)
    if dtype in INTEGERS:
        fits = exact.denominator == 1 and np.iinfo(dtype).min <= exact <= np.iinfo(dtype).max
        return exact if fits else None
    bits, least, overflow = FLOATS[dtype]
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent += abs(exact) >= Fraction(2) ** exponent
    step = Fraction(2) ** max(exponent - bits, least)
    nearest = round(exact / step) * step
    return nearest if abs(nearest) < 2**overflow else None


@st.composite
def almost_halfway(draw):
    """Numbers that go wrong if they are rounded twice."""
    bits = draw(st.sampled_from([8, 11, 24]))
    halfway = 2 * draw(st.integers(2 ** (bits - 1), 2**bits - 1)) + 1
    nudge = draw(st.sampled_from([-1, 0, 1]))
    if draw(st.booleans()):
        return (halfway << draw(st.integers(30, 60))) + nudge
    with localcontext(prec=200):
        return halfway * Decimal(2) ** draw(st.integers(-160, 0)) + nudge * Decimal("1e-70")


EDGES = st.builds(lambda p, d: 2**p + d, st.sampled_from([7, 24, 53, 63, 64]), st.integers(-2, 2))
WHOLE = st.integers(-3, 3) | EDGES | EDGES.map(lambda n: -n) | st.integers(-(2**64), 2**65)
NUMBERS = st.one_of(
    WHOLE,
    WHOLE.map(lambda n: Decimal(f"{n}.0")),
    st.floats(allow_nan=False, allow_infinity=False),
    almost_halfway(),
)


def through_json(numbers, dtype):
    text = ",".join(str(Decimal(number)) for number in numbers)
    return json_codec.as_tensor("x", json_codec.parse(f"[{text}]", exact=True), dtype)


@pytest.mark.parametrize("convert", [as_array, through_json])
@pytest.mark.parametrize("dtypes", [INTEGERS, list(FLOATS)])
@given(numbers=st.lists(NUMBERS, min_size=1, max_size=3))
def test_an_integer_arrives_exactly_and_a_float_is_the_nearest(convert, dtypes, numbers):
    for dtype in dtypes:
        right = [right_value(number, dtype) for number in numbers]
        if None in right:
            with pytest.raises(Malformed, match=dtype):
                convert(numbers, dtype)
        else:
            assert list(map(Fraction, convert(numbers, dtype).tolist())) == right


@given(st.lists(NUMBERS, min_size=1, max_size=3))
def test_without_a_dtype_nothing_is_lost(numbers):
    try:
        array = as_array(numbers)
    except Malformed:
        assert not any(
            [right_value(number, dtype) for number in numbers] == list(map(Fraction, numbers))
            for dtype in ("int64", "uint64", "float64")
        )
    else:
        assert list(map(Fraction, array.tolist())) == list(map(Fraction, numbers))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([11400714819323198485, 12345678901234567], "uint64"),
        ([2**53 + 1, 2.0], "int64"),
        (deque([2**63 + 1, 1]), "uint64"),
        ([np.uint64(2**63 + 1), np.int64(1)], "uint64"),
        ([np.int64([2**53 + 1]), np.float32([2])], "int64"),
        # Where NumPy's own choice is exact it stands, since the digest of a request depends on it.
        ([2**63, 1], "float64"),
        ([2**60, 0.5, math.nan], "float64"),
        ([1, True], "int64"),
        ([np.float32(1e30)], "float32"),
        ([], "float64"),
    ],
)
def test_the_dtype_that_a_list_gets(value, dtype):
    array = as_array(value)
    assert array.dtype == dtype
    np.testing.assert_equal(array.ravel().tolist(), [np.asarray(each).item() for each in value])


@pytest.mark.parametrize(
    ("value", "dtype", "right"),
    [
        (20000001, "float32", 20000000),
        (np.array(20000001), "float32", 20000000),
        (257, "bfloat16", 256),
        (np.inf, "float32", np.inf),
        (Decimal("-Infinity"), "float16", -np.inf),
        (Decimal("NaN"), "bfloat16", np.nan),
        (Decimal("0.1"), "float64", 0.1),
        (1, "bool", True),
        (True, "int8", 1),
        ([], "bytes", []),
    ],
)
def test_a_cast_that_keeps_the_meaning_is_made(value, dtype, right):
    np.testing.assert_equal(as_array(value, dtype).tolist(), right)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e39, "float32"),
        (3.4e38, "bfloat16"),
        (70000, "float16"),
        pytest.param(10**5000, "float64", id="5000 digits"),
        (Decimal("1e400"), "float64"),
        (Decimal("1e999999999"), "int64"),
        (Decimal("NaN"), "int8"),
        (np.nan, "int32"),
        (np.uint64(2**63), "int64"),
        (2, "bool"),
        (1j, "float32"),
        ("1", "int32"),
        (1, "bytes"),
        (Decimal(1), "bytes"),
    ],
)
def test_a_cast_that_would_change_it_is_refused(value, dtype):
    with pytest.raises(Malformed, match=dtype):
        as_array(value, dtype)


def test_json_of_ordinary_floats_needs_no_decimals():
    numbers = [*np.random.default_rng(0).random(200, np.float32).tolist(), 0.0, 255.0, 0.1]
    assert set(map(type, json_codec.parse(str(numbers), exact=True))) == {float}


def test_a_real_bfloat16_array_is_taken():
    array = np.array([[1.5, 3e38]], ml_dtypes.bfloat16)
    for value in (array, list(array), [list(array[0])]):
        assert as_array(value).tolist() == array.astype(np.float32).tolist()
