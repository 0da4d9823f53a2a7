"""Servers that move behind a name."""

import socket

import pytest

from tensorq import Client
from tests.support import servers
from tests.support.models import row


@pytest.fixture
def name(monkeypatch):
    """The host `moving` leads to the loopback port in `name["port"]`."""
    name, resolve = {}, socket.getaddrinfo

    def lead(host, port, *rest):
        return resolve(*(("127.0.0.1", name["port"]) if host == "moving" else (host, port)), *rest)

    monkeypatch.setattr(socket, "getaddrinfo", lead)
    return name


def test_a_name_is_resolved_again_when_its_primary_becomes_a_replica(name):
    with (
        servers.Server() as old,
        servers.Server() as new,
        Client("redis://moving", reconnect_timeout=10) as client,
    ):
        name["port"] = old.port
        client.submit("m", row(1))
        name["port"] = new.port
        old.redis.replicaof("127.0.0.1", new.port)
        client.submit("m", row(2))
        assert new.redis.xlen("tq:{m}:requests") == 1


def test_a_cluster_s_seed_is_resolved_again_when_every_node_has_moved(name):
    with Client("redis+cluster://moving/0", reconnect_timeout=10) as client:
        for _ in range(2):
            with servers.cluster() as cluster:
                name["port"] = cluster.nodes[0].port
                assert [client.submit(model, row(1)).state() for model in "abc"] == ["queued"] * 3
