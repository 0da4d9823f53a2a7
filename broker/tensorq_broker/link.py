"""One command to Redis and its raw reply, on any topology, with failures sorted by what to do."""

import threading
from collections.abc import Sequence
from typing import Any, Self

import hiredis
from redis import exceptions

from .address import Address
from .errors import MemoryFull, MissingGroup, Refused, Unavailable
from .scripts import Script
from .topology import SOCKET_TIMEOUT, open_topology

Argument = bytes | str | int

# However many threads call, only this many commands are under way, besides blocking reads.
_CONNECTIONS = 2
# The socket timeout applies to each write, so a large command goes in pieces.
_WRITE_BYTES = 2**20
_PASSING_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.InvalidResponse,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    # While a slot moves, scripts cannot run on either node, so ASK is waited out like TRYAGAIN.
    exceptions.AskError,
    exceptions.TryAgainError,
    OSError,
)
_PASSING_REPLIES = ("BUSY ", "MISCONF", "NOREPLICAS", "READONLY", "UNBLOCKED")
_MISSING_GROUP = ("NOGROUP", "requires the key to exist", "no such key")


class _UnknownScript(Exception):
    pass


class Link:
    """Safe across threads. Does no I/O until the first command, and never repeats one."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.has_answered = False
        self._topology = open_topology(address)
        self._turns = threading.Semaphore(_CONNECTIONS)
        self._closed = False

    def call(self, key: str, *command: Argument) -> Any:
        """Send `command` to the server that holds `key`."""
        if not self._turns.acquire(timeout=2 * SOCKET_TIMEOUT):
            raise Unavailable(f"Redis at {self.address} is not keeping up")
        try:
            return self.call_blocking(key, *command)
        finally:
            self._turns.release()

    def call_blocking(self, key: str, *command: Argument) -> Any:
        """As `call`, on a connection of its own. Keep BLOCK well under the socket timeout."""
        try:
            reply = self._exchange(key, hiredis.pack_command(command))  # type: ignore[arg-type]
        except Exception as error:
            raise self._translate(error) from None
        self.has_answered = True
        return reply

    def run(self, script: Script, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        try:
            return self.call(keys[0], "EVALSHA", script.sha, len(keys), *keys, *arguments)
        except _UnknownScript:
            return self.call(keys[0], "EVAL", script.source, len(keys), *keys, *arguments)

    def close(self) -> None:
        """Also ends any blocking read."""
        self._closed = True
        self._topology.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, key: str, packed: bytes) -> Any:
        if self._closed:
            raise OSError
        pool = self._topology.pool(key)
        connection = pool.get_connection()
        try:
            view = memoryview(packed)
            pieces = [view[at : at + _WRITE_BYTES] for at in range(0, len(view), _WRITE_BYTES)]
            connection.send_packed_command(pieces, check_health=False)
            return connection.read_response()
        finally:
            pool.release(connection)

    def _translate(self, error: Exception) -> Exception:
        text = " ".join(str(error).split())
        where = f"Redis at {self.address}"
        if self._closed:
            return Unavailable(f"the connection to {where} is closed")
        if isinstance(error, exceptions.NoScriptError):
            return _UnknownScript()
        if isinstance(error, exceptions.OutOfMemoryError):
            return MemoryFull(f"{where} is over maxmemory")
        if isinstance(error.__cause__ or error, exceptions.AuthenticationError):
            return Refused(f"{where} refused the user name or password")
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return Refused(
                f"the certificate of {where} is not trusted; add ?ssl_ca_certs=FILE to the URL, "
                "or skip the check with --no-tls-verify or tls_verify=False"
            )
        if isinstance(error, exceptions.MovedError) and self.address.topology != "cluster":
            return Refused(f"{where} is part of a cluster; use a redis+cluster:// URL")
        if any(sign in text for sign in _MISSING_GROUP):
            return MissingGroup(text)
        if isinstance(error, _PASSING_ERRORS) or any(sign in text for sign in _PASSING_REPLIES):
            self._topology.forget()
            return Unavailable(f"cannot reach {where}: {text}")
        if isinstance(error, exceptions.RedisError):
            return Refused(f"{where} refused a command: {text}")
        return error
