"""Where Redis is: a parsed URL that never shows its password."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from redis.connection import parse_url

from ..errors import Malformed

DEFAULT_URL = "redis://127.0.0.1:6379"
# Raw replies are parsed here, so a URL may not change their shape.
_FIXED_OPTIONS = ("protocol", "decode_responses", "legacy_responses", "max_connections")
_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"


@dataclass(frozen=True)
class Address:
    topology: Literal["single", "sentinel", "cluster"]
    shown: str
    nodes: tuple[tuple[str, int], ...]  # The sentinels, or a cluster's seeds.
    service: str
    tls_verify: bool
    options: dict[str, Any] = field(repr=False)  # For redis-py; may hold the password.
    sentinel_password: str | None = field(repr=False)

    def __str__(self) -> str:
        return self.shown


def parse_address(url: str | None = None, *, tls_verify: bool = True) -> Address:
    """`url`, else TENSORQ_URL, else REDIS_URL, else localhost."""
    url = url or os.environ.get("TENSORQ_URL") or os.environ.get("REDIS_URL") or DEFAULT_URL
    try:
        return _parse(url.strip(), tls_verify)
    except ValueError:
        # The cause is dropped, since it may quote the password.
        raise Malformed(
            f"the Redis URL is not valid: it must start with {_SCHEMES}, have numbers for port "
            "and database, name a sentinel's service, and percent-encode its password"
        ) from None


def _parse(url: str, tls_verify: bool) -> Address:
    parts = urlsplit(url)
    scheme, _, variant = parts.scheme.partition("+")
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
    sentinel_password = options.pop("sentinel_password", None)
    return Address(
        topology="sentinel" if service else "cluster" if variant else "single",
        shown=f"{parts.scheme}://{hosts}{parts.path}",
        nodes=nodes,
        service=service,
        tls_verify=tls_verify,
        options=options,
        sentinel_password=sentinel_password,
    )


def _node(host: str, variant: str) -> tuple[str, int]:
    parts = urlsplit(f"//{host}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or (26379 if variant == "sentinel" else 6379)
