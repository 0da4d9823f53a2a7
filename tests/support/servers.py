"""Real servers on loopback: single, behind Sentinel, and as a cluster."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from .waiting import until

ROOT = Path(__file__).parents[2]


def program(name="redis-server"):
    found = shutil.which(name) or next(ROOT.glob(f".tools/servers/*/bin/{name}"), None)
    if not found:
        raise FileNotFoundError(f"no {name}; `make test` installs it")
    return str(found)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """Options are redis.conf's, with underscores for hyphens."""

    def __init__(self, binary=None, sentinel=(), **options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="tensorq-test-"))
        options = {"bind": "127.0.0.1", "port": self.port, **options}
        options |= {} if sentinel or "save" in options else {"save": '""'}
        lines = [f"{name.replace('_', '-')} {value}" for name, value in options.items()]
        (self.folder / "redis.conf").write_text("\n".join([*lines, *sentinel, ""]))
        self._command = [binary or program(), "redis.conf", *(["--sentinel"] if sentinel else [])]
        self.redis = redis.Redis.from_url(self.url, protocol=2, password=options.get("requirepass"))
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=subprocess.DEVNULL)
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def _answers(self):
        assert self.process.poll() is None, f"{self._command} has exited"
        with suppress(redis.ConnectionError):
            return self.redis.ping()
        return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.redis.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Cluster:
    def __init__(self, nodes):
        self.nodes = nodes
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes)

    def migrate(self, key):
        """Move the slot of `key` to the next node, a few keys at a time."""
        slot = int(self._ask(self.nodes[0], "KEYSLOT", key))
        spans = self._ask(self.nodes[0], "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in spans if first <= slot <= last)
        index = [node.port for node in self.nodes].index(port)
        source, target = self.nodes[index], self.nodes[(index + 1) % len(self.nodes)]
        source_id, target_id = self._ask(source, "MYID"), self._ask(target, "MYID")
        self._ask(target, "SETSLOT", slot, "IMPORTING", source_id)
        self._ask(source, "SETSLOT", slot, "MIGRATING", target_id)
        moved = 0
        while keys := self._ask(source, "GETKEYSINSLOT", slot, 200):
            source.redis.execute_command(
                "MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *keys
            )
            moved += len(keys)
        for node in dict.fromkeys([target, source, *self.nodes]):
            self._ask(node, "SETSLOT", slot, "NODE", target_id)
        return moved

    @staticmethod
    def _ask(node, *arguments):
        return node.redis.execute_command("CLUSTER", *arguments)


@contextmanager
def cluster(**options):
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [
            stack.enter_context(Server(cluster_enabled="yes", cluster_port=b, **options))
            for b in buses
        ]
        for index, node in enumerate(nodes):
            span = (index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
            node.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", *span)
            node.redis.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in nodes[1:]:
            node.redis.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        # Where full coverage is not required, a node is "ok" before it has heard of the others.
        for sign in (b"slots_ok:16384", b"state:ok"):
            for node in nodes:
                until(lambda s=sign, n=node: s in n.redis.execute_command("CLUSTER", "INFO"))
        yield Cluster(nodes)


class Replicated:
    def __init__(self, pair, sentinel):
        self.nodes, self._sentinel = pair, sentinel
        self.url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"

    def fail_over(self):
        """Kill the master, wait for its replica's promotion, and bring it back as the replica."""
        until(self._has_replica)
        old, new = sorted(self.nodes, key=lambda node: node.port != self._master_port())
        old.kill()
        until(lambda: self._master_port() == new.port)
        with (old.folder / "redis.conf").open("a") as config:
            config.write(f"\nreplicaof 127.0.0.1 {new.port}\n")
        old.start()

    def _master_port(self):
        return self._sentinel.redis.sentinel_master("main")["port"]

    def _has_replica(self):
        self._sentinel.redis.execute_command("SENTINEL", "DEBUG", "INFO-PERIOD", 200)
        replicas = self._sentinel.redis.sentinel_slaves("main")
        return any(r["flags"] == "slave" and r["master-link-status"] == "ok" for r in replicas)


@contextmanager
def replicated():
    quick = {"repl_diskless_sync_delay": 0}
    with (
        Server(**quick) as master,
        Server(replicaof=f"127.0.0.1 {master.port}", **quick) as replica,
    ):
        until(lambda: replica.redis.info("replication")["master_link_status"] == "up")
        watch = [
            f"sentinel monitor main 127.0.0.1 {master.port} 1",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 2000",
        ]
        with Server(sentinel=watch) as sentinel:
            yield Replicated([master, replica], sentinel)
