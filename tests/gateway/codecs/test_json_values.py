import json

import numpy as np
import pytest

from tensorq_gateway.codecs import json_values
from tensorq_gateway.errors import BadRequest


def read(text, dtype):
    return json_values.to_array("x", json.loads(text), dtype, lambda _: None)


@pytest.mark.parametrize(
    ("text", "dtype", "right"),
    [
        ("[18446744073709551615, 1]", "uint64", [2**64 - 1, 1]),
        ("[9007199254740993, 2.0]", "int64", [2**53 + 1, 2]),
        ("[20000001, 0.5]", "float32", [20000000, 0.5]),
        ("[[], []]", "int32", [[], []]),
        ("true", "bool", True),
        ('["a", {"b64": "+/8="}, {"b64": "-_\\n8"}]', "bytes", [b"a", b"\xfb\xff", b"\xfb\xff"]),
    ],
)
def test_values_are_read_exactly(text, dtype, right):
    array = read(text, dtype)
    assert (array.tolist(), array.dtype) == (right, np.dtype(object if dtype == "bytes" else dtype))


@pytest.mark.parametrize(
    ("text", "dtype", "words"),
    [
        ("[256]", "uint8", "uint8 cannot"),
        ("[-1]", "uint64", "uint64 cannot"),
        ("[1e39]", "float32", "float32 cannot"),
        (f"[{10**39}]", "float32", "float32 cannot"),
        (f"[{10**400}]", "float64", "float64 cannot"),
        ("[70000]", "float16", "float16 cannot"),
        ("[1.5]", "int32", "1.5"),
        ("[9007199254740993.0]", "int64", "not int64"),
        ("[NaN]", "int32", "nan"),
        ("[true]", "float32", "True"),
        ("[null]", "float32", "None"),
        ("[1]", "bool", "not bool"),
        ("[1]", "bytes", "use a string"),
        ('["\\ud800"]', "bytes", "surrogates"),
        ('[{"b64": "*"}]', "bytes", "base64"),
        ("[[1], 2]", "int32", "axis 1"),
        ("[[[1], [2]], [[3], [4, 5]]]", "int32", "axis 2"),
        ("[" * 33 + "]" * 33, "int32", "32 axes"),
    ],
    ids=lambda value: value[:24],
)
def test_what_would_change_is_refused(text, dtype, words):
    with pytest.raises(BadRequest, match=words):
        read(text, dtype)
