"""A loopback proxy that can lose a reply: Redis runs the command, and the caller never hears."""

import socket
import threading
from contextlib import suppress

import redis

from tensorq_broker.queue import scripts

MARKS = {
    "submit": scripts.SUBMIT.sha.encode(),
    "claim": b"XREADGROUP",
    "start": scripts.START.sha.encode(),
    "settle": scripts.SETTLE.sha.encode(),
}
_NOT_NEWS = (b"*-1", b"-NOSCRIPT")


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._armed = []
        with redis.Redis("127.0.0.1", port) as server:  # So that they are called by their marks.
            for script in (scripts.SUBMIT, scripts.START, scripts.SETTLE):
                server.script_load(script.source)
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_next_reply(self, command):
        """Returns an event that is set once it has happened."""
        dropped = threading.Event()
        self._armed.append((MARKS[command], dropped))
        return dropped

    def _accept(self):
        with suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    caller.close()
                    continue
                marks = set()
                for ends, passes in (
                    ((caller, server), self._note),
                    ((server, caller), self._judge),
                ):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_pump, args=(*ends, passes, marks), daemon=True).start()

    def _note(self, data, marks):
        marks.update(mark for mark in MARKS.values() if mark in data[:100])
        return True

    def _judge(self, data, marks):
        sent = marks.copy()
        marks.clear()
        for armed in self._armed:
            if armed[0] in sent and not data.startswith(_NOT_NEWS):
                with suppress(ValueError):
                    self._armed.remove(armed)
                    armed[1].set()
                    return False
        return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _pump(source, sink, passes, marks):
    with suppress(OSError):
        while (data := source.recv(2**18)) and passes(data, marks):
            sink.sendall(data)
    for end in (source, sink):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    source.close()
