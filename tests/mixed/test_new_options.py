from contextlib import suppress

import pytest

import tensorq
from tests.chaos import history as h
from tests.support.waiting import until


def test_notify_and_version_are_refused_while_a_released_worker_lives(
    released, fleet, client, spans
):
    old = released.worker()
    traced = client.predict("m", h.request(1000))
    assert (traced["y"], len(spans("predict m"))) == (h.answer(1000), 1)

    fleet.worker()
    options = {"notify": "orders", "version": traced.info.version}
    for name, value in options.items():
        with pytest.raises(tensorq.InvalidInput, match=f"too old for {name}="):
            client.submit("m", h.request(1001), **{name: value})
    assert (client.status("m").backlog, fleet.history.numbers("started")) == (0, [1000])

    def accepted():
        with suppress(tensorq.InvalidInput):
            return client.submit("m", h.request(1002), **options)

    old.stop()
    sent = until(accepted)
    handle = next(client.completions("m", "orders", idle_timeout=60))
    assert (handle.id, handle.result()["y"]) == (sent.id, h.answer(1002))
    assert released.sdk(f"answer = int(client.attach('m', '{sent.id}').result(60)['y'])") == 3007
