"""Which versions a worker serves, given the folder, the [rollout] table and the check."""

import shutil

import pytest

from tensorq_worker.config.settings import SettingError, Settings
from tensorq_worker.loading.sources import Source
from tensorq_worker.loading.versions import VersionLoader
from tensorq_worker.model.protocol import LoadError
from tests.support.folders import load, put
from tests.support.models import row, serving


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorq_worker.loading.versions._QUIET_SECONDS", 0)
    monkeypatch.setattr("tensorq_worker.loading.lineups._EDIT_SECONDS", 0)
    put(tmp_path / "m", 1)
    return tmp_path / "m"


@pytest.fixture
def start(model, looks):
    def start(folder=model, **settings):
        worker = looks(VersionLoader(Source(str(folder)), "m", Settings(**settings), load))
        worker.first()
        return worker

    return start


def table(model, *lines):
    (model / "tensorq.toml").write_text("\n".join(["[rollout]", *lines]))


def served(worker):
    worker.better()
    return worker.lineup.serve


@pytest.mark.parametrize("warm_up", [True, False])
def test_a_version_that_gives_nan_is_held_back_and_logged_once(model, start, logged, warm_up):
    worker = start(warm_up=warm_up)
    put(model, 2, "nan")
    assert (served(worker), served(worker)) == (1, 1)
    assert "output 'y' has NaN or infinity" in worker.lineup.held_back[2]
    assert [fields["version"] for fields in logged("version_held_back")] == [2]
    put(model, 3)
    assert (served(worker), worker.lineup.held_back) == (3, {})


@pytest.mark.parametrize("trait", ["nan-on-7", "raises-on-7"])
def test_the_check_uses_real_requests_and_its_verdict_binds_every_worker(
    model, start, server, namespace, client, tmp_path, trait
):
    table(model)
    busy, idle = start(), start()
    with serving(server.url, namespace, busy.lineup):
        list(client.map("m", map(row, range(40))))
    put(model, 2, trait)
    assert (served(idle), served(busy), served(idle)) == (2, 1, 1)
    assert start(shutil.copytree(model, tmp_path / "copy")).lineup.serve == 1
    (model / "2/saved_model.pb").write_text("mended")
    assert served(busy) == 2


@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("renamed", "refuses a request that version 1 answers: the request has the inputs ['x']"),
        ("dropped", "lacks the output 'y'"),
        ("double", "is float64 (?, 1), and that of version 1 is float32 (?, 1)"),
        ("flat", "is float32 (?), and"),
    ],
)
def test_a_version_that_breaks_callers_is_held_back_only_under_a_table(
    model, start, logged, trait, reason
):
    worker = start()
    put(model, 2, trait)
    table(model)
    assert served(worker) == 1
    assert reason in worker.lineup.held_back[2]
    (model / "tensorq.toml").unlink()
    assert served(worker) == 2
    assert reason in logged("version_breaks_callers")[0]["cause"]
    table(model)
    assert (served(worker), start().lineup.serve) == (2, 2)


def test_a_lost_verdict_is_made_again_against_the_versions_before(model, start, redis, key):
    put(model, 2, "nan")
    put(model, 3, "nan")
    assert (start().lineup.serve, len(redis.hkeys(key("model")))) == (1, 3)
    redis.delete(key("model"))
    assert list(start().lineup.held_back) == [3, 2]
    shutil.rmtree(model / "1")
    with pytest.raises(LoadError, match=r"NaN.*--serve 3"):
        start()


def test_a_pin_overrides_the_check_for_good(model, start):
    worker = start()
    put(model, 2, "nan")
    assert served(worker) == 1
    table(model, "serve = 2")
    assert served(worker) == 2
    table(model, 'serve = "latest"')
    assert (served(worker), start().lineup.serve) == (2, 2)


def test_a_rollback_is_not_checked(model, start):
    put(model, 2, "nan")
    put(model, 3)
    worker = start()
    shutil.rmtree(model / "3")
    assert served(worker) == 2


@pytest.mark.parametrize(("trait", "checks"), [("nan stateful", True), ("nan", False)])
def test_there_is_no_check_of_a_model_that_writes_state_or_if_it_is_off(
    model, start, trait, checks
):
    worker = start(check_versions=checks)
    put(model, 2, trait)
    assert (served(worker), start(check_versions=checks).lineup.serve) == (2, 2)


def test_the_table_says_what_is_loaded_and_a_version_on_trial_is_not_the_latest(model, start):
    for number in range(2, 7):
        put(model, number)
    trials = "canary = {version = 5, share = 0.1}", "shadow = {version = 6, share = 1}"
    table(model, "keep = [1]", "labels = {old = 2}", *trials)
    worker = start()
    assert (served(worker), sorted(worker.lineup.versions)) == (4, [1, 2, 4, 5])
    assert (worker.lineup.canary, worker.lineup.shadow.version.number) == ((5, 0.1), 6)
    before = worker.lineup
    worker.better()
    assert worker.lineup == before


@pytest.mark.parametrize(
    "line", ["serve = 9", "keep = [9]", "canary = {version = 2, share = 10}", "serve = ", "x = 1"]
)
def test_a_bad_table_leaves_the_last_good_one_and_stops_a_start(model, start, logged, line):
    put(model, 2)
    table(model, "serve = 1")
    worker = start()
    table(model, line)
    assert (served(worker), served(worker), len(logged("rollout_ignored"))) == (1, 1, 1)
    with pytest.raises(SettingError, match=r"tensorq\.toml"):
        start()


def test_a_version_that_does_not_load_blocks_nothing_else_in_the_table(model, start):
    put(model, 2)
    put(model, 3, "broken")
    table(model, "serve = 2", "labels = {next = 2}")
    worker = start()
    table(model, "serve = 1", "labels = {next = 3}", "canary = {version = 3, share = 0.5}")
    assert (served(worker), worker.lineup.labels, worker.lineup.canary) == (1, {"next": 2}, None)
    table(model, "serve = 3")
    assert (served(worker), worker.lineup.held_back) == (1, {3: "it is broken"})


@pytest.mark.parametrize(
    ("trait", "attempts", "reason"), [("stateful", 3, "writes state"), ("", 1, "max_attempts = 1")]
)
def test_a_shadow_is_refused_where_it_could_do_harm(model, start, trait, attempts, reason):
    put(model, 2, trait)
    table(model, "shadow = {version = 2, share = 1}")
    worker = start(max_attempts=attempts)
    assert (served(worker), served(worker), worker.lineup.shadow) == (1, 1, None)
    assert reason in worker.lineup.held_back[2]
