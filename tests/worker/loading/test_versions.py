import gc
import itertools
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import psutil
import pytest

from tensorq_worker.loading.sources import Source
from tensorq_worker.model.protocol import LoadError
from tests.support.processes import Process
from tests.support.servers import free_port
from tests.support.waiting import until


@pytest.fixture
def export_adder(tf, export):
    def export_adder(path, amount, size=1):
        module = tf.Module()
        module.amount = tf.Variable(tf.fill([size], float(amount)))
        spec = tf.TensorSpec([None, None])
        return export(lambda x: {"y": x + module.amount[0]}, spec, module=module, path=path)

    return export_adder


def test_versions_swap_under_load_and_a_half_copied_one_is_not_served(
    export_adder, tmp_path, client, at
):
    export_adder(tmp_path / "m/1", 1)
    export_adder(tmp_path / "other", 100)
    whole, new = export_adder(tmp_path / "staged", 10), tmp_path / "m/10"
    seen, stop = set(), threading.Event()

    def load():
        requests = itertools.takewhile(
            lambda _: not stop.is_set(), itertools.repeat(np.zeros((20, 1)))
        )
        for result in client.map("m", requests, max_in_flight=8):
            seen.add((result.info.version, *np.unique(result["y"])))

    flags = ("--reload-interval", "100ms", "--max-batch-size", 8, *at)
    worker = Process.module(
        "tensorq_cli", "worker", tmp_path / "m", f"o={tmp_path / 'other'}", *flags
    )
    with worker.ready(), ThreadPoolExecutor(1) as threads:
        loading = threads.submit(load)
        try:
            shutil.copytree(whole, new, ignore=shutil.ignore_patterns("variables"))
            worker.says("load_failed")
            assert until(lambda: seen) == {(1, 1)}
            shutil.copytree(whole / "variables", new / "variables")
            until(lambda: (10, 10) in seen or loading.done())
        finally:
            stop.set()
        loading.result()
        assert seen == {(1, 1), (10, 10)}
        assert client.predict("o", [[1]])["y"] == 101


def test_the_highest_version_that_loads_is_served_and_a_removed_one_rolls_back(
    export_adder, tmp_path, versions
):
    for number in (2, 9, 10):
        export_adder(tmp_path / f"m/{number}", number)
    next((tmp_path / "m/10/variables").glob("*.data-*")).write_bytes(b"")
    library = versions(tmp_path / "m")
    assert (library.first().number, library.better()) == (9, None)
    shutil.rmtree(tmp_path / "m/9")
    assert library.better().number == 2


def test_memory_levels_off_over_swaps_and_widths(
    tf, export_adder, tmp_path, versions, serve_path, client, monkeypatch
):
    path = export_adder(tmp_path / "m/1", 1, size=2_500_000)  # 10 MB.
    service, retired, sizes = serve_path(path).service, [], []
    for _ in range(50):
        retired.append(weakref.ref(service.version.model))
        service.swap(versions(path).first())
        assert client.predict("m", [[1]])["y"] == 2
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    assert not any(model() for model in retired[1:-1])
    assert sizes[-1] - sizes[10] < 100e6

    monkeypatch.setattr(tf.Graph, "__init__", None)  # Any retrace would now raise.
    results = client.map("m", (np.zeros(width, np.float32) for width in range(1, 3001)))
    assert [result["y"].sum() for result in results] == list(range(1, 3001))


def test_a_model_and_its_settings_can_live_on_s3(export_adder, tmp_path, versions, monkeypatch):
    port = free_port()
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    with Process.module("moto.server", "-H", "127.0.0.1", "-p", port).says("Running on"):
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("models")
        bucket.put(str(export_adder(tmp_path / "a", 1)), "models/m/1", recursive=True)
        bucket.pipe("models/m/tensorq.toml", b"max_batch_size = 5")
        library = versions("s3://models/m")
        first = library.first()
        assert (first.number, first.settings.max_batch_size, library.better()) == (1, 5, None)
        bucket.put(str(export_adder(tmp_path / "b", 2)), "models/m/2", recursive=True)
        outputs = library.better().replicas.run_whole("serving_default", {"x": np.zeros((1, 1))})
        assert outputs["y"] == 2
        with pytest.raises(LoadError, match="does not exist"):
            Source("s3://models/nothing").candidates()
