"""Jobs that are held to one version of the model."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import tensorq
from tensorq_worker.admission.lineup import Lineup
from tensorq_worker.config.rollout import Trial
from tests.support.models import Function, serving, version_of


def adder(number):
    model = Function(lambda x: {"y": x + 1000 * number})
    return version_of(model, number=number, batching="on", warm_up=False)


@pytest.fixture
def paths(tmp_path):
    np.save(tmp_path / "in.npy", np.arange(1.0, 21.0))
    return tmp_path / "in.npy", tmp_path / "out"


def test_a_label_is_resolved_once(server, namespace, client, paths, small_chunks):
    def lineup(stable):
        return Lineup(2, {1: adder(1), 2: adder(2)}, labels={"stable": stable})

    with serving(server.url, namespace, lineup(stable=1)):
        with pytest.raises(tensorq.UnknownVersion, match="no version 'next'"):
            client.bulk("m", *paths, version="next")
        client.bulk("m", *paths, version="stable", local=True)
    with serving(server.url, namespace, lineup(stable=2)):
        with pytest.raises(tensorq.InvalidInput, match="other options"):
            client.bulk("m", *paths, version=2)
        client.bulk("m", *paths, version="stable", local=True).wait(60)
    out = pq.read_table(paths[1]).to_pydict()
    assert (out["y"], out["version"]) == ([[1000 + n] for n in range(1, 21)], [1] * 20)


def test_a_version_that_goes_away_fails_the_job_and_not_its_rows(server, namespace, client, paths):
    with serving(server.url, namespace, adder(1)):
        job = client.bulk("m", *paths, version=1, local=True)
    with serving(server.url, namespace, adder(2)):
        status = job.wait(60)
    assert (status.state, status.rows_failed) == ("failed", 0)
    assert "no version '1'" in status.message


@pytest.mark.parametrize("version", [2, None])
def test_rows_go_singly_if_another_version_may_mix_them(server, namespace, client, paths, version):
    mixer = version_of(Function(lambda x: {"y": x / x.sum()}), number=2)
    lineup = Lineup(1, {1: adder(1), 2: mixer}, canary=None if version else Trial(2, 1.0))
    with serving(server.url, namespace, lineup):
        client.bulk("m", *paths, version=version, local=True).wait(60)
    assert pq.read_table(paths[1])["y"].to_pylist() == [[1]] * 20
