"""Jobs through RQ, with real bulk workers."""

import inspect
import json
import signal

import fsspec
import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
import rq

import tensorq
from tests.support import servers
from tests.support.models import Function, Gated
from tests.support.processes import Process
from tests.support.processes import tensorq as command
from tests.support.waiting import until


@pytest.fixture
def paths(tmp_path):
    np.save(tmp_path / "in.npy", np.arange(50.0))
    return tmp_path / "in.npy", tmp_path / "out"


@pytest.fixture
def bulk_worker(at):
    return lambda: Process.module("tensorq_cli", "bulk", "worker", *at).ready()


def assert_complete(out):
    table = pq.read_table(out).to_pydict()
    assert (table["row"], table["y"]) == ([*range(50)], [[2 * n + 1] for n in range(50)])


def test_a_killed_workers_chunk_is_retried_with_no_help(
    serve, client, paths, bulk_worker, small_chunks
):
    serve(model := Gated())
    job = client.bulk("m", *paths)
    with bulk_worker() as doomed:
        assert model.entered.wait(30)
        doomed.kill()
    model.gate.set()
    with bulk_worker(), bulk_worker():
        assert job.wait(120).rows_done == 50
    assert_complete(paths[1])


def test_sigterm_stops_a_worker_in_mid_chunk_and_another_finishes(
    serve, client, paths, bulk_worker
):
    serve(model := Gated())
    job = client.bulk("m", *paths)
    with bulk_worker() as leaving:
        assert model.entered.wait(30)
        leaving.signal(signal.SIGTERM)
        assert leaving.stop() == 0
        assert "stopped" in leaving.log
    model.gate.set()
    with bulk_worker():
        assert job.wait(120).state == "done"
    assert_complete(paths[1])


def test_running_again_resumes_and_refuses_a_changed_input(
    serve, client, paths, small_chunks, redis, namespace
):
    serve(model := Function())
    client.bulk("m", *paths, local=True).wait()
    (paths[1] / "part-0000002.parquet").unlink()
    redis.delete(*redis.keys(f"{namespace}:bulk:*"))
    job = client.bulk("m", *paths, local=True)
    assert (job.status().rows_done, job.wait().state, sum(model.rows)) == (43, "done", 57)
    assert_complete(paths[1])
    with pytest.raises(tensorq.InvalidInput, match="is not empty"):
        client.bulk("m", paths[0], paths[0].parent)
    np.save(paths[0], np.arange(50.0) + 1)
    with pytest.raises(tensorq.InvalidInput, match="has changed"):
        client.bulk("m", *paths, local=True)


def test_an_input_that_changes_under_a_job_fails_it(serve, client, paths):
    serve()
    job = client.bulk("m", *paths, local=True)
    np.save(paths[0], np.arange(51.0))
    assert "has changed" in job.wait().message


def test_detach_status_and_cancel_work_from_anywhere(serve, paths, at, bulk_worker):
    serve()
    begun = command("bulk", "run", "m", *paths, "--detach", *at)
    assert "no bulk worker is running" in begun.stderr
    assert command("bulk", "cancel", begun.stdout.strip(), *at).stdout.startswith(
        "cancelled: 0 of 50"
    )
    (job,) = json.loads(command("bulk", "status", paths[1], "--json", *at).stdout)["jobs"]
    assert job["state"] == "cancelled"
    with bulk_worker():
        resumed = command("bulk", "run", "m", *paths, *at)
    assert (resumed.returncode, "no bulk worker" in resumed.stderr) == (0, False)
    assert "50/50" in command("bulk", "status", *at).stdout


def test_the_exit_code_tells_of_bad_rows(serve, tmp_path, at):
    serve()
    (tmp_path / "t.csv").write_text("x\n1\noops\n")
    done = command("bulk", "run", "m", tmp_path / "t.csv", tmp_path / "out", "--local", *at)
    assert (done.returncode, "1 with an error" in done.stdout) == (3, True)


def test_input_and_output_may_be_urls(serve, client, paths):
    serve()
    memory = fsspec.filesystem("memory")
    memory.put_file(str(paths[0]), "/in.npy")
    client.bulk("m", "memory://in.npy", "memory://out", local=True).wait()
    assert len(pq.read_table("/out", filesystem=memory)) == 50


def test_a_worker_runs_nothing_but_our_function(redis, namespace, tmp_path, bulk_worker):
    class Msgpack:
        dumps, loads = staticmethod(msgpack.packb), staticmethod(msgpack.unpackb)

    name, target = f"{namespace}-bulk", str(tmp_path / "made")
    pickled = rq.Queue(name, redis).enqueue("os.mkdir", target)
    named = rq.Queue(name, redis, serializer=Msgpack).enqueue("os.mkdir", target)
    with bulk_worker():
        until(lambda: pickled.get_status() == named.get_status() == "failed")
    assert not (tmp_path / "made").exists()


def test_on_a_cluster_rq_needs_its_own_redis(server, paths, namespace):
    from tests.support.models import serving, version_of

    with servers.cluster() as cluster, serving(cluster.url, namespace, version_of(Function())):
        at = ("--url", cluster.url, "--namespace", namespace)
        assert "RQ cannot use Redis Cluster" in command("bulk", "run", "m", *paths, *at).stderr
        with Process.module(
            "tensorq_cli", "bulk", "worker", *at, env={"TENSORQ_RQ_URL": server.url}
        ):
            assert command("bulk", "run", "m", *paths, *at, "--rq-url", server.url).returncode == 0
    assert_complete(paths[1])


def test_the_private_hook_of_rq_that_we_override_is_still_called():
    assert "self._install_signal_handlers()" in inspect.getsource(rq.SimpleWorker.work)
