"""Finding the server that holds a key: a single Redis, a Sentinel's master, or a cluster's node."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from redis import ConnectionPool, Redis, RedisError
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.retry import Retry
from redis.sentinel import Sentinel

from ..errors import Unavailable
from .address import Address

SOCKET_TIMEOUT = 5.0


class Topology(Protocol):
    def pool(self, key: str) -> ConnectionPool: ...

    def forget(self) -> None:
        """Find out afresh, next time, which server holds what."""

    def close(self) -> None: ...


def open_topology(address: Address) -> Topology:
    """Does no I/O."""
    return _Cluster(address) if address.topology == "cluster" else _OneMaster(address)


def open_redis(address: Address) -> Redis:
    """A plain redis-py client, for a library that needs one. Not for a cluster."""
    options = _options(address)
    if address.topology == "single":
        return Redis.from_pool(ConnectionPool(**options))
    options = _with_ssl_flag(options)
    for_sentinels = {n: v for n, v in options.items() if n.startswith(("ssl", "socket", "retry"))}
    for_sentinels["password"] = address.sentinel_password
    sentinel = Sentinel(address.nodes, sentinel_kwargs=for_sentinels)
    master: Redis = sentinel.master_for(address.service, **options)
    return master


@contextmanager
def translating(address: Address) -> Iterator[None]:
    """For the errors of such a library."""
    try:
        yield
    except RedisError as error:
        raise Unavailable(f"cannot use Redis at {address}: {error}") from None


def _options(address: Address) -> dict[str, Any]:
    return {
        "socket_timeout": SOCKET_TIMEOUT,
        "socket_connect_timeout": SOCKET_TIMEOUT,
        **address.options,
        "protocol": 2,
        "max_connections": 2**16,  # The link bounds them, by waiting rather than raising.
        "retry": Retry(NoBackoff(), 0),  # Only the caller knows what is safe to repeat.
    }


def _with_ssl_flag(options: dict[str, Any]) -> dict[str, Any]:
    is_tls = options.pop("connection_class", None) is not None
    return {**options, "ssl": True} if is_tls else options


class _OneMaster:
    def __init__(self, address: Address) -> None:
        self._redis = open_redis(address)
        self._follows_sentinel = address.topology == "sentinel"

    def pool(self, key: str) -> ConnectionPool:
        return self._redis.connection_pool

    def forget(self) -> None:
        if self._follows_sentinel:  # Each new connection asks the sentinels.
            self._redis.connection_pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        self._redis.connection_pool.disconnect()


class _Cluster:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._cluster: RedisCluster | None = None
        self._stale = False

    def pool(self, key: str) -> ConnectionPool:
        with self._lock:
            if self._cluster is None:
                self._cluster = RedisCluster(
                    startup_nodes=[ClusterNode(*node) for node in self._address.nodes],
                    require_full_coverage=False,
                    **_with_ssl_flag(_options(self._address)),
                )
            elif self._stale:
                self._cluster.nodes_manager.initialize()
            self._stale = False
            node = self._cluster.get_node_from_key(key)
            return self._cluster.get_redis_connection(node).connection_pool

    def forget(self) -> None:
        self._stale = True

    def close(self) -> None:
        if self._cluster is not None:
            self._cluster.disconnect_connection_pools()
