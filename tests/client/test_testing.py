import re
import subprocess
import sys
import tomllib
from importlib import import_module

import numpy as np
import pytest

import tensorq
from tensorq._pytest_plugin import tensorq_serve  # noqa: F401
from tensorq.testing import serve
from tests.support.models import spec
from tests.support.processes import environment
from tests.support.servers import ROOT

SCORES = tensorq.Signature({"x": spec(None, 2)}, {"sum": spec(None)})


def double(x):
    if np.any(x < 0):
        raise ValueError("negative")
    x *= 2
    return {"y": x, "rows": len(x)}


@pytest.fixture(scope="module")
def served():
    models = {
        "double": double,
        "greet": lambda name, greeting=b"hello ": {"text": greeting + name},
        "echo": lambda **inputs: inputs,
        "list": lambda x: [x],
        "scores": lambda x: {"sum": x.sum(axis=1, dtype=float)},
        "misdeclared": lambda x: {"sum": x},
    }
    with serve(models, signatures={"scores": SCORES, "misdeclared": SCORES}) as client:
        yield client


def test_a_function_gets_its_inputs_as_they_were_sent(served):
    large = np.array([2**60 + 1])
    np.testing.assert_array_equal(served.predict("double", large)["y"], 2 * large, strict=True)
    assert served.predict("greet", ["Åsa"]).to_dict() == {"text": ["hello Åsa"]}
    assert served.predict("greet", {"name": ["a"], "greeting": ["hi "]})["text"] == [b"hi a"]
    assert served.predict("echo", {"a": 1, "b": [True]}).to_dict() == {"a": 1, "b": [True]}
    assert served.predict("double", [1, 2], outputs=["rows"]).to_dict() == {"rows": 2}
    assert [r["y"].item() for r in served.map("double", ([n] for n in range(5)))] == [0, 2, 4, 6, 8]


def test_a_declared_signature_checks_and_casts(served):
    assert served.describe("scores") == {"serving_default": SCORES}
    np.testing.assert_array_equal(
        served.predict("scores", [1, 2])["sum"], np.float32(3), strict=True
    )


@pytest.mark.parametrize(
    ("model", "inputs", "options", "error", "message"),
    [
        ("double", [-1], {}, tensorq.ModelError, "ValueError: negative"),
        ("double", {"z": [1]}, {}, tensorq.InvalidInput, r"double takes \['x'\]"),
        ("double", [1], {"outputs": ["z"]}, tensorq.InvalidInput, "there is no output 'z'"),
        ("double", [1], {"expires_in": 0}, tensorq.Expired, "within 0 ms"),
        ("list", [1], {}, tensorq.ModelError, "must return a dict"),
        ("scores", [[1, 2, 3]], {}, tensorq.InvalidInput, r"has shape \(1, 3\)"),
        ("misdeclared", [1, 2], {}, tensorq.ModelError, "its signature gives float32"),
    ],
)
def test_it_gives_the_real_errors_and_goes_on(served, model, inputs, options, error, message):
    with pytest.raises(error, match=message):
        served.predict(model, inputs, **options)
    assert served.predict("double", [1])["y"] == [2]


def test_the_fixture_is_found_by_a_default_client_and_runs_each_request_once(tensorq_serve):  # noqa: F811
    entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert import_module(entry["pytest11"]["tensorq"]).tensorq_serve
    calls = []

    def works_once(x):
        calls.append(x.item())
        return {"y": 1 // (len(calls) == 1)}

    tensorq_serve({"m": works_once}, max_batch_size=4)
    with tensorq.Client() as client:
        assert (client.predict("m", 1)["y"], client.status("m").workers[0].max_batch_size) == (1, 4)
        for number in (2, 3):
            with pytest.raises(tensorq.ModelError, match="ZeroDivisionError"):
                client.predict("m", number)
    assert calls == [1, 2, 3]


def test_a_function_needs_only_the_embedded_extra():
    program = """
import sys
others = "tensorflow fsspec tomlkit prometheus_client pyarrow rq aiohttp opentelemetry pytest"
sys.modules.update(dict.fromkeys(others.split()))
import tensorq
assert "tensorq_worker" not in sys.modules
with tensorq.testing.serve({"m": lambda x: {"y": 1 // x.item()}}, keep_failed_inputs=99) as client:
    client.submit_many("m", [1, 0], "ab", notify="n")
    settled = client.completions("m", "n", idle_timeout=30)
    print(*sorted(next(settled).state() for _ in "ab"), client.predict("m", 1)["y"])
"""
    env = environment() | {"PATH": ""}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout == "done failed 1\n", done.stderr


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({"a b": double}, {}, "model name 'a b'"),
        ({"m": double}, {"signatures": {"n": SCORES}}, "signatures has 'n'"),
        ({"m": double}, {"batch": 1}, "'batch' is not one of"),
        ({"m": double}, {"lease": "soon"}, "lease is 'soon'"),
        ({"m": "no/such/folder"}, {}, "did not start: .*no/such/folder"),
    ],
)
def test_a_mistake_is_named_and_does_not_hang(models, options, message):
    with pytest.raises(tensorq.TensorqError, match=message), serve(models, **options):
        pass


def test_a_saved_model_is_served_though_the_test_has_used_tensorflow(tf, tmp_path):
    half = tf.function(lambda x: {"y": x / 2}, input_signature=[tf.TensorSpec([None], name="x")])
    tf.saved_model.save(tf.Module(), tmp_path, signatures=half.get_concrete_function())
    with serve({"half": tmp_path, "double": double}, warm_up=False) as client:
        assert client.predict("double", client.predict("half", [3])["y"])["y"] == [3]


def test_a_result_can_be_made_by_hand():
    result = tensorq.Result({"y": [[1.5]], "label": ["cat"]})
    assert (result["y"].shape, result["label"].tolist()) == ((1, 1), [b"cat"])
    assert result.to_dict() == {"y": [[1.5]], "label": ["cat"]}
    assert result.info == tensorq.ResultInfo("", "", 0, 0, 0, 0, 0, 0)
    with pytest.raises(tensorq.InvalidInput, match="a dict of arrays"):
        tensorq.Result([1])


def test_the_manuals_examples_pass(tensorq_serve):  # noqa: F811
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)
    exec("\n".join(blocks), tests := {})
    tests["test_scoring"]()
    tests["test_a_model_that_raises"](tensorq_serve)
    tests["test_shapes"](tensorq_serve)
