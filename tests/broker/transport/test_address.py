import pytest

from tensorq import Client, InvalidInput
from tensorq_broker.locations import shown
from tensorq_broker.transport.address import parse_address


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@h:1/2",
        "rediss://user:hunter2@h",
        "redis://h?password=hunter2",
        "unix://:hunter2@/run/redis.sock",
        "redis+sentinel://:hunter2@a:1,b/main/3",
        "redis+cluster://:hunter2@a:1",
    ],
)
def test_the_password_is_used_and_never_shown(url):
    address = parse_address(url)
    assert address.options["password"] == "hunter2"
    assert "hunter2" not in f"{address} {address!r} {Client(url)!r}"


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@h",
        "redis://:hunter2",
        "redis://:hunter2/x@h",
        "redis://:1#hunter2@h",
        "redis+sentinel://:hunter2@h",
        "redis://:hunter2@h/db",
        "redis://:p@hunter2?word@h",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(InvalidInput, match="URL is not valid") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)


def test_the_url_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("REDIS_URL", "redis://second")
    monkeypatch.setenv("TENSORQ_URL", "redis://first")
    assert str(parse_address()) == "redis://first"
    monkeypatch.delenv("TENSORQ_URL")
    assert str(parse_address()) == "redis://second"


def test_a_files_url_is_shown_without_its_credentials():
    assert shown("in s3://KEY:ab/cd@bucket/x.csv?sig=1 at") == "in s3://bucket/x.csv at"


def test_ssl_true_means_tls_and_a_sentinel_may_have_a_user():
    assert parse_address("redis://h?ssl=True").options == parse_address("rediss://h").options
    assert parse_address("redis://h?ssl=false").options == parse_address("redis://h").options
    address = parse_address("redis+sentinel://h/main?sentinel_username=u&sentinel_password=p")
    assert address.sentinel_login == {"username": "u", "password": "p"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@h?timeout_ms=5", "the option timeout_ms"),
        ("redis://:hunter2@h?ssl_cert_reqs=none", "need rediss://"),
        ("redis+cluster://:hunter2@h/2", "only database 0"),
    ],
)
def test_an_option_that_cannot_work_is_named(url, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)
