import asyncio

import pytest

import tensorq
from tests.support.models import row, value


def test_handles_come_as_they_settle_however_they_do(client, serve):
    slow, cancelled = client.submit("other", row(0)), client.submit("m", row(0))
    done, invalid = client.submit("m", row(2)), client.submit("m", [[1, 2]])
    unknown = client.attach("m", "never-sent")
    completed = tensorq.as_completed([slow, done, invalid, cancelled, unknown, done], timeout=60)
    assert next(completed) is unknown
    cancelled.cancel()
    assert next(completed) is cancelled
    serve()
    assert {next(completed), next(completed)} == {done, invalid}
    slow.cancel()
    assert list(completed) == [slow]
    client.close()
    assert value(done.result()) == 5


def test_a_timeout_yields_what_has_settled_and_leaves_the_rest_alone(client, serve):
    serve()
    waiting, read = client.submit("other", row(0)), client.submit("m", row(1))
    read.result(60)
    unread, seen = client.attach("m", read.id), []
    with pytest.raises(tensorq.WaitTimeout, match=r"1 request\(s\) left"):
        seen.extend(tensorq.as_completed([waiting, unread, read], timeout=0))
    assert (set(seen), waiting.state()) == ({read, unread}, "queued")


def test_closing_the_client_ends_the_wait(client):
    first, second = client.submit_many("m", [row(1), row(2)])
    first.cancel()
    completed = tensorq.as_completed([first, second])
    assert next(completed) is first
    client.close()
    with pytest.raises(tensorq.TensorqError, match="closed"):
        next(completed)


def test_async_handles_come_in_an_async_for(server, namespace, serve):
    serve()

    async def main():
        async with tensorq.AsyncClient(server.url, namespace=namespace) as client:
            handles = await client.submit_many("m", map(row, range(50)))
            values = [value(await each) async for each in tensorq.as_completed(handles)]
            assert sorted(values) == list(range(1, 100, 2))
            assert [each async for each in tensorq.as_completed([])] == []
            with pytest.raises(tensorq.WaitTimeout):
                await anext(tensorq.as_completed([await client.submit("other", 1)], timeout=0.01))

    asyncio.run(main())
    assert list(tensorq.as_completed([])) == []
