import numpy as np
import pyarrow.parquet as pq
import pytest

import tensorq
from tests.chaos import history as h
from tests.support.models import Function, Gated, spec
from tests.support.waiting import until

NUMBERS = range(1000, 3000)


def answers(client, numbers=NUMBERS):
    results = list(client.map("m", [h.request(n) for n in numbers], timeout=60))
    assert [int(result["y"]) for result in results] == list(map(h.answer, numbers))
    return results


def many_rows(first):
    """About 240 kB in, and 80 kB out."""
    return np.stack([h.request(n) for n in range(first, first + 10_000)])


def test_the_old_sdk_with_a_new_worker(released, fleet, client):
    fleet.worker("--max-batch-size", 4096)
    client.submit("m", many_rows(1000), id="large")
    program = """
results = client.map("m", ([n, 0, 0] for n in range(1000, 1300)))
answer = {
    "map": [int(result["y"]) for result in results],
    "submit": int(client.submit("m", [2000, 0, 0], id="a").result(60)["y"]),
    "attach": int(client.attach("m", "large").result(60)["y"][-1]),
    "inputs": list(client.describe("m")["serving_default"].inputs),
    "workers": len(client.status("m").workers),
}
"""
    assert released.sdk(program) == {
        "map": list(map(h.answer, range(1000, 1300))),
        "submit": h.answer(2000),
        "attach": h.answer(10_999),
        "inputs": ["x"],
        "workers": 1,
    }


def test_the_new_sdk_with_an_old_worker(released, client):
    released.worker("--max-batch-size", 4096)
    answers(client)
    for _ in range(2):
        assert client.predict("m", many_rows(1000))["y"][-1] == h.answer(10_999)
    assert client.submit("m", many_rows(2000), id="a").result(60)["y"][0] == h.answer(2000)
    with pytest.raises(tensorq.ModelError):
        client.predict("m", h.request(1000, h.RAISES))
    assert "invalid_input" not in client.status("m").counters


def test_both_workers_share_a_queue_and_take_over_from_each_other(released, fleet, client):
    flags = ("--lease", "1s", "--max-batch-size", 16)
    new = fleet.worker(*flags, STEP_SECONDS=0.002)
    answers(client)
    old = released.worker(*flags, STEP_SECONDS=0.002)
    assert len({result.info.worker for result in answers(client, range(4000, 6000))}) == 2
    old.stop(), new.stop()

    starts = (released.worker, fleet.worker)
    for number, (start_first, start_second) in ((7000, starts), (7001, starts[::-1])):
        doomed = start_first(*flags, "--no-warm-up", STEP_SECONDS=600)
        handle = client.submit("m", h.request(number))
        until(lambda: handle.state() == "running")  # noqa: B023
        doomed.kill()
        heir = start_second(*flags)
        assert (handle.result(60)["y"], handle.result().info.attempts) == (h.answer(number), 2)
        heir.stop()
    sent = [*NUMBERS, *range(4000, 6000), 7000, 7001]
    assert sorted(fleet.history.numbers("ran")) == sent
    # The history's settles include packs that the old worker refused, unrun, before the client
    # heard of it. Their parts are sent again singly, so count the answers that Redis took.
    assert client.status("m").counters["done"] == len(sent)


def test_a_retry_with_the_same_id_matches_across_the_upgrade(released, client):
    client.submit("m", {"b": [1], "a": [2.5]}, id="new")
    program = """
answer = [client.submit("m", {"b": [1], "a": [2.5]}, id=id).state() for id in ("new", "old")]
"""
    assert released.sdk(program) == ["queued", "queued"]
    client.submit("m", {"b": [1], "a": [2.5]}, id="old")
    assert client.status("m").backlog == 2


def test_a_bulk_job_begun_by_the_old_is_finished_by_the_new(released, serve, client, tmp_path):
    rows, source, out = 70_000, tmp_path / "in.csv", tmp_path / "out"
    source.write_text("Scores\nid;x\n" + "".join(f"k{n};{n},5\n;\n" for n in range(rows)))

    def double(x):
        if x.max() > 65_536:  # The second chunk.
            stopped.run("", [])
        return {"y": 2 * x}

    stopped = Gated()
    serve(Function(double, {"x": spec(None)}, {"y": spec(None)}), max_batch_size=8192)
    released.command("bulk", "run", "m", source, out, "--key", "id", "--detach").exit_code()
    old_worker = released.command("bulk", "worker")
    assert stopped.entered.wait(60)
    assert old_worker.stop() == 0
    stopped.gate.set()
    job = client.bulk("m", source, out, key="id", local=True)
    assert (job.status().rows_done, job.wait(120).state) == (65_536, "done")
    table = pq.read_table(out).to_pydict()
    assert table["id"] == [f"k{n}" for n in range(rows)]
    assert (table["row"], table["y"]) == ([*range(rows)], [2 * n + 1 for n in range(rows)])
