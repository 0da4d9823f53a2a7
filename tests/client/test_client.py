import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorq
from tensorq import Client
from tensorq_broker.wire import codec
from tests.support.models import Gated, row, value
from tests.support.servers import Server, free_port
from tests.support.waiting import until


def test_a_result_is_a_mapping_of_arrays_that_are_its_own(serve, client):
    running = serve()
    result = client.predict("m", {"x": [[1], [2]]})
    assert result["y"].tolist() == [[3], [5]]
    assert (result["y"].flags.writeable, result["y"].flags.owndata) == (True, True)
    info = result.info
    assert (info.worker, info.version, info.attempts, info.batch_rows) == (
        running.worker.name,
        1,
        1,
        2,
    )
    assert info.submitted_at <= info.started_at <= info.settled_at
    assert client.describe("m")["serving_default"].inputs["x"].shape == (None, 1)


def test_requests_wait_for_the_first_worker(serve, client, server, namespace):
    handles = [client.submit("m", row(n), id=f"r{n}") for n in range(20)]
    assert (handles[0].state(), client.status("m").backlog) == ("queued", 20)
    serve()
    assert [value(handle.result(30)) for handle in handles] == [2 * n + 1 for n in range(20)]
    with Client(server.url, namespace=namespace) as other:
        assert value(other.attach("m", "r7").result(0)) == 15


def test_an_id_may_be_repeated_only_with_the_same_inputs(client):
    client.submit("m", row(1), id="a")
    client.submit("m", {"x": row(1)}, id="a")
    with pytest.raises(tensorq.InvalidInput, match="taken") as caught:
        client.submit("m", row(2), id="a")
    assert (caught.value.request_id, client.status("m").backlog) == ("a", 1)


def test_an_id_that_is_used_again_never_gives_the_old_result(serve, client, redis, key):
    serve()
    old = client.submit("m", row(1), id="a", result_ttl=0.05)
    until(lambda: not redis.exists(key("request:a")))
    assert value(client.submit("m", row(2), id="a").result(30)) == 5
    with pytest.raises(tensorq.UnknownRequest):
        old.result(30)


def test_an_old_handle_cannot_cancel_its_ids_next_request(client, redis, key):
    old = client.submit("m", row(1), id="a", result_ttl=0.01)
    old.cancel()
    until(lambda: not redis.exists(key("request:a")))
    new = client.submit("m", row(2), id="a")
    assert (old.cancel(), new.state()) == (False, "queued")


def test_a_timeout_leaves_a_handle_alone_and_cancels_a_predict(serve, client):
    handle = client.submit("m", row(1))
    for wait in (lambda: handle.result(0), lambda: client.predict("m", row(2), timeout=0.05)):
        with pytest.raises(TimeoutError):
            wait()
    assert client.status("m").backlog == 1
    serve()
    assert value(handle.result(30)) == 3


def test_a_timeout_says_what_it_can_see(serve, client):
    running = serve()
    with pytest.raises(tensorq.WaitTimeout, match="no worker has ever served 'n'; known models: m"):
        client.predict("n", row(1), timeout=0)
    running.stop()
    with pytest.raises(tensorq.WaitTimeout, match="no worker is serving 'm' now"):
        client.predict("m", row(1), timeout=0)


def test_calls_that_time_out_leave_nothing_behind(serve, client, redis, namespace):
    def time_out(n):
        with pytest.raises(tensorq.WaitTimeout):
            client.predict("m", row(n), timeout=0.001)

    with ThreadPoolExecutor(20) as threads:
        list(threads.map(time_out, range(1000)))
    serve()
    assert [value(client.predict("m", row(n))) for n in range(100)] == list(range(1, 200, 2))
    until(lambda: not redis.keys(f"{namespace}:*:request:*"))
    assert not client._session.channel("m")._waiting


def test_cancel_reaches_a_waiter_in_another_client(client, server, namespace):
    handle = client.submit("m", row(1))
    with Client(server.url, namespace=namespace) as other:
        assert other.attach("m", handle.id).cancel()
        assert not other.attach("m", "never").cancel()
    with pytest.raises(tensorq.Cancelled):
        handle.result(30)


def test_a_request_expires_unless_it_starts_in_time(serve, client):
    late, in_time = (
        client.submit("m", row(1), expires_in=0),
        client.submit("m", row(2), expires_in=600),
    )
    serve()
    with pytest.raises(tensorq.Expired):
        late.result(30)
    assert value(in_time.result(30)) == 5


def test_map_is_lazy_and_keeps_failures_in_their_place(serve, client):
    serve()
    drawn = []
    endless = (drawn.append(n) or row(n) for n in range(10**9))
    results = client.map("m", endless, max_in_flight=4)
    assert value(next(results)) == 1
    assert len(drawn) <= 4
    results.close()
    outcomes = list(client.map("m", [row(1), None, [["a"]], row(2)], return_exceptions=True))
    assert [type(each).__name__ for each in outcomes] == ["Result", *["InvalidInput"] * 2, "Result"]
    with pytest.raises(tensorq.InvalidInput, match="is bytes; the model takes float32"):
        list(client.map("m", [[["a"]]]))


def test_a_full_backlog_refuses_a_submit_and_makes_map_wait(serve, server, namespace):
    with Client(server.url, namespace=namespace, max_backlog=3) as client:
        for n in range(3):
            client.submit("m", row(n))
        with pytest.raises(tensorq.QueueFull, match="max_backlog=3"):
            client.submit("m", row(3))
        client.submit("m", row(4), priority="low")
        serve()
        assert list(map(value, client.map("m", map(row, range(50))))) == list(range(1, 100, 2))


def test_the_size_limit_is_exact(serve, server, namespace):
    serve(max_batch_size=1000)
    inputs = np.zeros((1000, 1), np.float32)
    limit = len(codec.encode_inputs(inputs))
    with Client(server.url, namespace=namespace, max_request_bytes=limit) as client:
        assert len(client.predict("m", inputs)["y"]) == 1000
        with pytest.raises(tensorq.InvalidInput, match=f"max_request_bytes={limit}"):
            client.predict("m", np.zeros((1001, 1), np.float32))


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": "a b"},
        {"id": "{x}"},
        {"priority": "high"},
        {"expires_in": -1},
        {"result_ttl": 0},
        {"outputs": []},
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_sent(client, wrong):
    with pytest.raises(tensorq.InvalidInput, match=next(iter(wrong))):
        client.submit(**{"model": "m", "inputs": row(1), **wrong})


def test_closing_ends_waits_and_refuses_more(serve, client):
    serve(model := Gated())
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(client.predict, "m", row(1), timeout=None)
        assert model.entered.wait(30)
        client.close()
        client.close()
        assert "closed" in str(waiting.exception(30))
    model.gate.set()
    for call in (client.submit, client.predict):
        with pytest.raises(tensorq.TensorqError, match="closed"):
            call("m", row(1))


def test_a_forgotten_client_ends_its_threads(serve, server, namespace):
    serve()
    before = set(threading.enumerate())
    assert value(Client(server.url, namespace=namespace).submit("m", row(1)).result(30)) == 3
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before)


def test_no_redis_is_a_named_error():
    client = Client(f"redis://127.0.0.1:{free_port()}")
    for call in (client.submit, client.predict):
        with pytest.raises(tensorq.BrokerUnavailable, match="cannot reach Redis"):
            call("m", row(1))


def test_an_outage_past_the_limit_ends_even_an_endless_wait():
    with Server() as server, Client(server.url, reconnect_timeout=0.3) as client:
        handle = client.submit("m", row(1))
        server.kill()
        with pytest.raises(tensorq.BrokerUnavailable):
            handle.result(timeout=None)


FORKING = """
import os, sys, threading, tensorq
client = tensorq.Client(sys.argv[1], namespace=sys.argv[2])
handle = client.submit("m", [[1]])
def work(first):
    return all(client.predict("m", [[n]])["y"] == 2 * n + 1 for n in range(first, first + 50))
busy = threading.Thread(target=work, args=(0,)); busy.start()
def child(first):
    sys.exit(not (work(first) and handle.result()["y"] == 3))
children = [os.fork() or child(100 * n) for n in (1, 2, 3)]
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0] and work(900)
assert not {"tensorflow", "tensorq_worker", "rq", "pyarrow"} & sys.modules.keys()
"""


def test_a_client_works_on_both_sides_of_a_fork(serve, server, namespace):
    serve()
    assert (
        subprocess.run(
            [sys.executable, "-c", FORKING, server.url, namespace], timeout=100
        ).returncode
        == 0
    )
