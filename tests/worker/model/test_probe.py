import time

import numpy as np
import pytest

from tensorq_worker.model.protocol import StepError
from tests.support.models import Function, spec, version_of

random = np.random.default_rng(0)
ROWS = {"x": spec(None, 4)}, {"y": spec(None, 4)}


def verdict(function, **settings):
    model = Function(lambda x: {"y": np.asarray(function(x), np.float32)}, *ROWS)
    return version_of(model, **settings).choose(None).merging.verdict


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x + 1e-5 * x.mean(axis=0),
        lambda x: x / x.max(),
        lambda x: x / max(1, np.linalg.norm(x) / 100),
        lambda x: x - min(0, x.min()),
        lambda x: np.cumsum(x, axis=0),
        lambda x: x[::-1],
        lambda x: x * len(x),
        lambda x: x + (len(x) > 32),
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x + random.random(x.shape),
        lambda x: x[:3],
        np.squeeze,
    ],
)
def test_rows_that_affect_each_other_are_caught(function):
    found = verdict(function)
    assert (found.merges, found.is_final) == (False, True)


@pytest.mark.parametrize(
    "function",
    [np.tanh, np.zeros_like, lambda x: x * np.nan, lambda x: x * (1 + 1e-5 * (len(x) == 1))],
)
def test_independent_rows_merge_despite_rounding(function):
    assert verdict(function).merges


def test_on_skips_the_probe_and_off_never_merges():
    assert verdict(lambda x: x[::-1], batching="on").merges
    assert not verdict(np.tanh, batching="off").merges


def test_a_model_that_writes_state_is_never_run_unasked():
    model = Function(writes_state=True)
    assert not version_of(model, batching="on").choose(None).merging.verdict.merges
    assert model.steps == []


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("made_up", ["raises", "all unknown"])
def test_where_made_up_input_shows_nothing_real_requests_decide(serve, client, mixes, made_up):
    def function(x):
        if made_up == "raises" and not all(text.isdigit() for text in x):
            raise StepError("not a number")
        numbers = np.array([int(text) if text.isdigit() else 0 for text in x], np.float32)
        return {"y": numbers.cumsum() if mixes else numbers}

    handles = [client.submit("m", [str(n)]) for n in range(1, 41)]
    serve(
        Function(function, {"x": spec(None, dtype="bytes")}, {"y": spec(None)}),
        batching="auto",
        warm_up=True,
    )
    results = [handle.result(30) for handle in handles]
    assert [result["y"].item() for result in results] == list(range(1, 41))
    assert (max(result.info.batch_rows for result in results) > 1) != mixes


def test_warm_up_pads_past_a_cliff(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def function(x):
        clock[0] += 7 if len(x) == 1 else 0.02 * len(x)
        return {"y": x}

    assert version_of(Function(function)).choose(None).share_sizes == (2,)
    assert version_of(Function()).choose(None).share_sizes == ()
