"""Where Redis is: a parsed URL that never shows its password."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from redis import RedisError
from redis.connection import ConnectionPool, parse_url

from ..errors import Malformed

DEFAULT_URL = "redis://127.0.0.1:6379"
# Raw replies are parsed here, so a URL may not change their shape.
_FIXED_OPTIONS = ("protocol", "decode_responses", "legacy_responses", "max_connections", "ssl")
_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"


@dataclass(frozen=True)
class Address:
    topology: Literal["single", "sentinel", "cluster"]
    shown: str
    nodes: tuple[tuple[str, int], ...]  # The sentinels, or a cluster's seeds.
    service: str
    tls_verify: bool
    options: dict[str, Any] = field(repr=False)  # For redis-py; may hold the password.
    sentinel_login: dict[str, str | None] = field(repr=False)

    def __str__(self) -> str:
        return self.shown


def parse_address(url: str | None = None, *, tls_verify: bool = True) -> Address:
    """`url`, else TENSORQ_URL, else REDIS_URL, else localhost."""
    url = url or os.environ.get("TENSORQ_URL") or os.environ.get("REDIS_URL") or DEFAULT_URL
    try:
        return _parse(url.strip(), tls_verify)
    except Malformed:
        raise
    except ValueError:
        # The cause is dropped, since it may quote the password.
        raise Malformed(
            f"the Redis URL is not valid: it must start with {_SCHEMES}, have numbers for port "
            "and database, name a sentinel's service, and percent-encode its password"
        ) from None


def _parse(url: str, tls_verify: bool) -> Address:
    parts = urlsplit(url)
    scheme, _, variant = parts.scheme.partition("+")
    if scheme == "redis" and re.search(r"(^|&)ssl=(true|yes|1)(&|$)", parts.query, re.I):
        scheme = "rediss"
    credentials, at, hosts = parts.netloc.rpartition("@")
    # An @ after the host means that a password with / ? or # in it was cut short.
    stray_at = "@" in parts.path + parts.query + parts.fragment and bool(parts.netloc)
    if variant not in ("", "sentinel", "cluster") or (stray_at and "password=" not in parts.query):
        raise ValueError
    service, path = "", parts.path
    if variant == "sentinel":
        service, slash, database = path.lstrip("/").partition("/")
        path = slash + database
        if not service:
            raise ValueError
    if scheme != "unix" and path.strip("/") and not path.strip("/").isdigit():
        raise ValueError
    nodes = tuple(_node(host, variant) for host in hosts.split(",")) if variant else ()
    host = "" if variant else hosts
    options = dict(parse_url(f"{scheme}://{credentials}{at}{host}{path}?{parts.query}"))
    for name in _FIXED_OPTIONS:
        options.pop(name, None)
    if scheme == "rediss" and not tls_verify:
        options |= {"ssl_cert_reqs": None, "ssl_check_hostname": False}
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    if variant == "cluster" and options.pop("db", 0):
        raise Malformed("a Redis Cluster has only database 0; leave the number out of the URL")
    _check_options(options)
    return Address(
        topology="sentinel" if service else "cluster" if variant else "single",
        shown=f"{parts.scheme}://{hosts}{parts.path}",
        nodes=nodes,
        service=service,
        tls_verify=tls_verify,
        options=options,
        sentinel_login=login,
    )


def _check_options(options: dict[str, Any]) -> None:
    try:
        ConnectionPool(**options).make_connection()  # It does no I/O.
    except (TypeError, RedisError) as error:
        name = re.search(r"argument '(\w+)'", str(error))
        which = f"the option {name[1]}" if name else "an option"
        hint = "; TLS options need rediss://" if name and name[1].startswith("ssl_") else ""
        raise Malformed(f"the Redis URL has {which}, which redis-py does not take{hint}") from None


def _node(host: str, variant: str) -> tuple[str, int]:
    parts = urlsplit(f"//{host}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or (26379 if variant == "sentinel" else 6379)
