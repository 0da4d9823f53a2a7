"""A Redis on loopback, for development."""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from ..errors import Refused, Unavailable
from .address import parse_address
from .link import Link

_EMBEDDED = """
import sys, fakeredis
fakeredis.TcpFakeServer(("127.0.0.1", int(sys.argv[1]))).serve_forever()
"""


class LocalServer(NamedTuple):
    url: str
    program: str | None  # None for the embedded fallback.


@contextmanager
def local_server(port: int) -> Iterator[LocalServer]:
    """Run a server that keeps nothing once it stops. Port 0 picks a free one."""
    port = _free(port)
    program = next(filter(shutil.which, ("redis-server", "valkey-server")), None)
    if program:
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    elif find_spec("fakeredis") and find_spec("lupa"):
        command = [sys.executable, "-c", _EMBEDDED, str(port)]
    else:
        raise Refused(
            "neither redis-server nor valkey-server is on PATH; install one, or tensorq's "
            "`embedded` extra"
        )
    url = f"redis://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="tensorq-") as folder:
        # In a session of its own, so that Ctrl-C reaches only the worker, which needs it to stop.
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            _await_answer(url, process)
            yield LocalServer(url, program)
        finally:
            process.kill()
            process.wait()


def _await_answer(url: str, process: subprocess.Popen[bytes]) -> None:
    """Asks at short, even intervals, since a test suite waits for this once in every test."""
    deadline = time.monotonic() + 20
    with Link(parse_address(url)) as link:
        while True:
            try:
                link.call("", "PING")
                return
            except Unavailable:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def _free(port: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        raise Refused(
            f"port {port} is in use; pass another with --port, or use `tensorq worker` if that is "
            "your Redis"
        ) from None
