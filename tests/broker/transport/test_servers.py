"""The same work on each kind of server, and each way of reaching one."""

import subprocess

import pytest

from tensorq import BrokerUnavailable, Cancelled, Client, InvalidInput
from tensorq_broker.admin.failures import Failures
from tensorq_broker.admin.inspector import Inspector
from tensorq_broker.queue.keys import Keys
from tensorq_broker.transport.address import parse_address
from tensorq_broker.transport.link import Link
from tests.support import servers
from tests.support.models import Function, row, serving, value, version_of


def exercise(url, tls_verify=True):
    names = ["a", "b", "c"]  # In different slots of a cluster.
    with Client(url, tls_verify=tls_verify) as client:
        early = client.submit("a", row(1), id="early", notify="orders")
        doomed = client.submit("a", row(2), notify="orders")
        assert doomed.cancel()
        versions = [version_of(Function(), name) for name in names]
        with serving(url, "tq", *versions, tls_verify=tls_verify):
            assert value(early.result(30)) == 3
            for name in names:
                results = client.map(name, map(row, range(200)), timeout=30)
                assert list(map(value, results)) == [2 * n + 1 for n in range(200)]
            assert len(client.status("c").workers) == 1
            with pytest.raises(InvalidInput):
                client.submit("c", [[1, 2]], id="bad").result(30)
        noticed = client.completions("a", "orders", idle_timeout=0)
        assert [(h.id, h.state()) for h in noticed] == [(doomed.id, "cancelled"), ("early", "done")]
        purged = client.submit("b", row(3), priority="low")
        with Link(parse_address(url, tls_verify=tls_verify)) as link:
            assert Inspector(link, "tq").models() == names
            assert [each.id for each in Failures(link, Keys("tq", "c")).recent()] == ["bad"]
            assert Inspector(link, "tq").purge("b") == 1
        with pytest.raises(Cancelled):
            purged.result(30)


@pytest.mark.parametrize("package", ["redis-server", "valkey-server"])
def test_current_redis_and_valkey(package):
    binary = servers.ROOT / ".tools/servers" / package / "bin/redis-server"
    if not binary.exists():
        pytest.skip(f"conda-forge's {package} is not installed")
    with servers.Server(str(binary), maxmemory="1gb") as server:
        exercise(server.url)


def test_url_options_cannot_change_the_replies():
    with servers.Server() as server:
        exercise(f"{server.url}/3?protocol=3&decode_responses=true")


def test_a_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "r.sock"
    with servers.Server(unixsocket=path):
        exercise(f"unix://{path}")


def test_sentinel():
    with servers.replicated() as replicated:
        exercise(replicated.url)


def test_cluster():
    with servers.cluster() as cluster:
        exercise(cluster.url)
        with (
            Client(cluster.nodes[0].url) as client,
            pytest.raises(BrokerUnavailable, match="cluster://"),
        ):
            list(map(client.status, "abc"))


def test_tls_with_a_self_signed_certificate_and_a_password(tmp_path):
    key, cert, port = tmp_path / "key.pem", tmp_path / "cert.pem", servers.free_port()
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    tls = {"tls_port": port, "tls_cert_file": cert, "tls_key_file": key, "tls_auth_clients": "no"}
    url = f"rediss://:hunter2@127.0.0.1:{port}"
    with servers.Server(requirepass="hunter2", **tls):
        exercise(url, tls_verify=False)
        with Client(f"{url}?ssl_ca_certs={cert}") as trusting:
            assert trusting.status("a").backlog == 0
        with Client(url) as wary, pytest.raises(BrokerUnavailable, match="tls_verify=False"):
            wary.predict("a", row(1))
        wrong = Client(url.replace("hunter2", "hunter3"), tls_verify=False)
        with wrong, pytest.raises(BrokerUnavailable, match="refused the user name") as caught:
            wrong.submit("a", row(1))
        assert "hunter" not in str(caught.value)
