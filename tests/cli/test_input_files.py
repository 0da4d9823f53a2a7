"""The files that `tensorq predict` takes."""

import json

import numpy as np
import pytest

from tensorq import Signature
from tensorq_broker.errors import Malformed
from tensorq_cli.input_files import read_inputs, signature_named_in
from tests.support.models import Function, spec
from tests.support.processes import tensorq

PAIR = {"n": spec(None, 1, dtype="uint64"), "s": spec(None, 1, dtype="bytes")}
BOTH = {"n": [[2**64 - 1], [2]], "s": [[b"a"], [b"b"]]}
ROWS = [{"n": [2**64 - 1], "s": ["a"]}, {"n": [2], "s": [{"b64": "Yg=="}]}]


@pytest.mark.parametrize(
    ("name", "content", "inputs", "expected"),
    [
        ("t.csv", f"s;other;N\na;x;{2**64 - 1}\nb;y;2\n", PAIR, BOTH),
        ("t.json", json.dumps({"instances": ROWS, "signature_name": "other"}), PAIR, BOTH),
        ("t.json", json.dumps(ROWS), PAIR, BOTH),
        ("t.json", '{"instances": [[1], [2]]}', {"x": spec(None, 1)}, {"": [[1], [2]]}),
        ("t.json", '{"inputs": {"x": [1]}}', {"x": spec(None)}, {"x": [1]}),
        ("t.json", '{"instances": [1]}', {"instances": spec(None)}, {"instances": [1]}),
        ("t.jpg", "\0image\0", {"x": spec(None, dtype="bytes")}, {"x": [b"\0image\0"]}),
        ("t.txt", "text", {"x": spec(None, 1, dtype="bytes")}, {"x": [[b"text"]]}),
        ("t", "text", {"x": spec(dtype="bytes")}, {"x": b"text"}),
    ],
)
def test_each_kind_of_file(tmp_path, name, content, inputs, expected):
    (file := tmp_path / name).write_text(content)
    tensors = read_inputs(file, Signature(inputs, {}))
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == expected
    assert signature_named_in(file) == ("other" if "signature_name" in content else None)


def test_an_image_for_a_model_that_takes_numbers_is_refused(tmp_path):
    (tmp_path / "t.jpg").write_bytes(b"\xff")
    with pytest.raises(Malformed, match="unless the model has one input of bytes"):
        read_inputs(tmp_path / "t.jpg", Signature({"x": spec(None)}, {}))


def test_predict_takes_a_csv_file_with_a_gap(serve, tmp_path, at):
    serve(Function(lambda x: {"y": np.nan_to_num(x, nan=7)}))
    (tmp_path / "t.csv").write_text("id,x\na,1\nb,\n")
    assert json.loads(tensorq("predict", "m", tmp_path / "t.csv", *at).stdout) == {"y": [[1], [7]]}
