"""Rollouts and repositories, on workers in processes of their own."""

import itertools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import psutil
import pytest
from typer.testing import CliRunner

from tensorq import Client
from tensorq_broker.admin.versions import versions_of
from tensorq_cli.main import app
from tests.support.folders import Workers, put
from tests.support.models import row, value
from tests.support.servers import Server, free_port
from tests.support.waiting import until


def command(*arguments):
    said = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert said.exit_code == 0, said.output
    return said.stdout


@pytest.fixture
def workers(at):
    with Workers(*at, "--lease", "1s") as workers:
        yield workers


def test_a_whole_rollout_under_load_fails_no_request(workers, client, tmp_path, at):
    model, stop, answers = tmp_path / "m", threading.Event(), []
    put(model, 1)
    both = [workers.launch(model, "--metrics-port", port := free_port()), workers.launch(model)]

    def call(version):
        for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(range(999))):
            result = client.predict("m", row(n), version=version, timeout=60)
            assert value(result) == n + 1000 * result.info.version
            assert not version or result.info.version == 1
            answers.extend([] if version else [result.info.version])
            time.sleep(0.002)

    def change(*flags, count, **expected):
        """Returns the versions of the next answers, once every worker has followed."""
        command("rollout", model, *flags)
        wait(lambda: [{k: getattr(w, k) for k in expected} for w in live()] == [expected] * count)
        start = len(answers) + 8  # Some were under way.
        wait(lambda: len(answers) > start + 250)
        return answers[start : start + 250]

    def live():
        return client.status("m").workers

    def wait(condition):
        until(lambda: [each.result() for each in callers if each.done()] or condition())

    for worker in both:
        worker.ready()
    with ThreadPoolExecutor(6) as threads:
        callers = [threads.submit(call, version) for version in (None, None, None, None, 1)]
        try:
            pin = ("--serve", 1, "--label", "first=1")
            assert set(change(*pin, count=2, labels={"first": 1})) == {1}
            callers.append(threads.submit(call, "first"))
            put(model, 2)
            put(model, 3)
            assert 5 < change("--canary", 2, "--share", "10%", count=2, canary=2).count(2) < 60
            both[1].kill()
            assert set(change("--promote", count=1, version=2, canary=None)) == {2}
            assert set(change("--serve", 1, count=1, version=1, versions=[1])) == {1}
            assert set(change("--shadow", 3, "--share", "50%", count=1, shadow=3)) == {1}
            wait(lambda: versions_of(live())[-1].shadow.rows > 20)
        finally:
            stop.set()
        for caller in callers:
            caller.result()

    status = json.loads(command("status", "m", "--json", *at))["models"][0]
    served, shadow = status["versions"]
    assert "failed" not in status["counters"]
    assert (served["roles"], served["share"], served["error_rate"]) == (["serve"], 1, 0)
    assert (shadow["shadow"]["largest_difference"], shadow["requests"]) == (2000, 0)
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        metrics = reply.read().decode()
    assert 'tensorq_requests_total{model="m",outcome="done"}' in metrics
    assert 'tensorq_version_requests_total{model="m",outcome="done",version="1"}' in metrics
    assert 'tensorq_shadow_largest_difference{model="m",version="3"} 2000.0' in metrics


def test_status_and_a_metric_say_that_a_version_is_held_back(workers, client, tmp_path, at):
    put(tmp_path / "m", 1)
    put(tmp_path / "m", 2, "nan")
    workers.launch(tmp_path / "m", "--metrics-port", port := free_port()).ready()
    assert value(client.predict("m", row(1))) == 1001
    assert "version 2 is held back: its output 'y' has NaN" in command("status", *at)
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        assert b'tensorq_version_held_back{model="m",version="2"} 1.0' in reply.read()


@pytest.mark.parametrize("trait", ["kills", "kills-on-7"])
def test_a_shadow_kills_one_worker_at_most(workers, client, tmp_path, trait):
    put(model := tmp_path / "m", 1)
    put(model, 2, trait)
    command("rollout", model, "--shadow", 2, "--share", "100%")
    both = [workers.launch(model) for _ in range(2)]

    def is_switched_off():
        assert value(client.predict("m", row(7), timeout=30)) == 1007
        return any("switched off" in w.held_back.get("2", "") for w in client.status("m").workers)

    until(is_switched_off)
    assert sorted(worker.is_alive for worker in both) == [False, True]


def test_a_repository_is_followed_and_its_bad_models_stay_apart(workers, client, tmp_path):
    for name in ("a", "b", "c", "d", "e"):
        put(tmp_path / f"a-slow-{name}", 1, "slow")
    put(tmp_path / "broken", 1, "broken")
    put(tmp_path / "m", 1)
    put(tmp_path / "misspelt", 1)
    (tmp_path / "misspelt/tensorq.toml").write_text("max_bach_size = 1")
    for folder in ("empty", "no name", ".hidden"):
        (tmp_path / folder).mkdir()
    (tmp_path / "README").touch()
    worker = workers.launch("--repository", tmp_path)
    assert value(client.predict("m", row(1), timeout=30)) == 1001
    put(tmp_path / "late", 2)
    (tmp_path / "broken/1/saved_model.pb").write_text("mended")
    assert [value(client.predict(m, row(1), timeout=30)) for m in ("late", "broken")] == [
        2001,
        1001,
    ]
    shutil.rmtree(tmp_path / "m")
    until(lambda: not client.status("m").workers)
    waiting = client.submit("m", row(1))
    put(tmp_path / "m", 3)
    assert value(waiting.result(30)) == 3001
    assert worker.stop() == 0
    assert [worker.log.count(text) for text in ("model=empty", "did you mean", "no name")] == [
        1
    ] * 3
    assert "Traceback" not in worker.log


def test_an_unloaded_model_stays_listed_and_a_request_loads_it(workers, client, tmp_path):
    def states():
        return [(worker.state, worker.version) for worker in client.status("m").workers]

    put(tmp_path / "m", 1)
    worker = workers.launch(tmp_path / "m", "--idle-unload", "300ms").ready()
    assert (states(), list(client.describe("m"))) == ([("unloaded", 1)], ["serving_default"])
    assert value(client.predict("m", row(1), timeout=30)) == 1001
    until(lambda: states() == [("unloaded", 1)])
    put(tmp_path / "m", 2)
    put(tmp_path / "m", 3, "nan")
    until(lambda: states() == [("unloaded", 2)])
    assert value(client.predict("m", row(1), timeout=30)) == 2001
    assert worker.stop() == 0
    assert not states()


def test_two_hundred_idle_models_take_few_threads_and_few_calls(tmp_path):
    for number in range(200):
        put(tmp_path / f"m{number}", 1)
    with Server() as server, Client(server.url) as client, Workers("--url", server.url) as workers:
        worker = workers.launch(
            "--repository", tmp_path, "--reload-interval", "10s", "--no-warm-up"
        )
        until(lambda: server.redis.scard("tq:models") == 200)

        def calls():
            stats = server.redis.info("commandstats")
            sent = ("evalsha", "eval", "xread", "xreadgroup", "hget", "sadd", "xlen")
            return sum(stats.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in sent)

        before, began = calls(), time.monotonic()
        seen = client.status("m199").workers[0].seen_at
        until(lambda: time.sleep(0.5) or client.status("m199").workers[0].seen_at > seen)
        rate = (calls() - before) / (time.monotonic() - began)
        threads = psutil.Process(worker.pid).num_threads()
        print(f"{rate:.0f} calls a second, {threads} threads")
        assert (rate < 100, threads < 40) == (True, True)
        assert value(client.predict("m7", row(1), timeout=30)) == 1001
