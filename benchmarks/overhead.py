"""What tensorq itself costs, on simulated models."""

import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import median

import numpy as np
import psutil
import redis

import tensorq

from . import loads, servers
from .report import ratio, row


def load(url, in_flight, seconds, width=64):
    inputs = np.random.default_rng(0).random((min(4099, 2**24 // width), width), np.float32)
    run = loads.tensorq_threads(url, "simulated", inputs, in_flight, seconds)
    np.testing.assert_array_equal(
        run.answers, inputs[np.arange(len(run.answers)) % len(inputs), 0] + 1
    )
    return run


def _steady_rate(run):
    """Over the middle of a run, leaving out its ramp and its tail."""
    first, last = len(run.answered) // 5, len(run.answered) * 4 // 5
    return (last - first) / (run.answered[last] - run.answered[first])


def busy_share(rounds):
    with servers.redis() as url, servers.simulated(url, 64, 0.005, 0.0001) as worker:
        shares = []
        for _ in range(rounds):
            load(url, 256, 3)
            shares.append(worker.busy_share())
    row(
        "simulated accelerator: busy share",
        f"{median(shares):.1%}",
        f"({min(shares):.1%} to {max(shares):.1%})",
    )


def scaling(rounds):
    slow = (32, 0.05, 0.001)
    with ExitStack() as stack:
        one, eight = (stack.enter_context(servers.redis()) for _ in range(2))
        for url in (one, *[eight] * 8):
            stack.enter_context(servers.simulated(url, *slow))
        pairs = [
            (_steady_rate(load(eight, 8 * 256, 4)), 8 * _steady_rate(load(one, 256, 4)))
            for _ in range(min(rounds, 3))
        ]
        bursts = [_burst_seconds(eight, 8 * slow[0]) for _ in range(rounds)]
    ratio("simulated accelerator: 8 workers / 8 x one", *zip(*pairs, strict=True))
    step = slow[1] + slow[0] * slow[2]
    ratio("simulated accelerator: 8 batches at once / one step", bursts, [step] * rounds)


def _burst_seconds(url, calls):
    """After some lone calls, which must not lead a worker to claim the whole burst."""
    item = np.zeros(64, np.float32)
    with tensorq.Client(url) as client:
        for _ in range(10):
            client.predict("simulated", item)
        began = time.perf_counter()
        assert all(each["y"] == 1 for each in client.map("simulated", [item] * calls))
        return time.perf_counter() - began


def costs(rounds):
    cases = [(64, 256), (640, 256), (64, 2560), (150_000, 32)]
    with servers.redis() as url, servers.simulated(url, 128, 0, 0) as worker:
        parts = (psutil.Process(), servers.redis_process(url), worker)

        def measure(width, in_flight):
            before = servers.cpu_us(parts)
            count = len(load(url, in_flight, 2, width).answers)
            return (servers.cpu_us(parts) - before) / count

        medians = np.median(
            [[measure(*case) for case in cases] for _ in range(min(rounds, 5))], axis=0
        )
    for (width, in_flight), (client, server_us, worker_us) in zip(cases, medians, strict=True):
        row(
            f"CPU us a request, {4 * width:,} bytes, {in_flight} in flight",
            *(f"client {client:.0f}", f"Redis {server_us:.0f}", f"worker {worker_us:.0f}"),
            f"one Redis: {1e6 / server_us:,.0f}/s, {4 * width / server_us:,.0f} MB/s",
        )


def durability(rounds):
    modes = {
        "off": ("no", "everysec"),
        "everysec": ("yes", "everysec"),
        "always": ("yes", "always"),
    }
    with ExitStack() as stack:
        urls = {name: stack.enter_context(servers.redis()) for name in modes}
        for name, (enabled, fsync) in modes.items():
            redis.from_url(urls[name]).config_set("appendonly", enabled, "appendfsync", fsync)
            stack.enter_context(servers.simulated(urls[name], 128, 0, 0))
        rates = [
            {n: load(url, 256, 1.5).rate for n, url in urls.items()} for _ in range(min(rounds, 5))
        ]
    for name in ("everysec", "always"):
        ratio(
            f"throughput with AOF {name} / without",
            [r[name] for r in rates],
            [r["off"] for r in rates],
        )


def backlog(rounds):
    def drain_rate(count):
        with servers.redis() as url, tensorq.Client(url) as client:
            with redis.from_url(url).pipeline(transaction=False) as pipe:
                for _ in range(count):
                    pipe.xadd("tq:{simulated}:requests", {"inputs_json": "[1]"})
                pipe.execute()
            with servers.simulated(url, 128, 0, 0):
                first = client.status("simulated")
                while (last := client.status("simulated")).backlog:
                    time.sleep(0.02)
            assert last.counters["done"] == count
        return first.backlog / (last.at - first.at)

    pairs = [(drain_rate(200_000), drain_rate(20_000)) for _ in range(min(rounds, 3))]
    ratio("drain rate, backlog of 200,000 / of 20,000", *zip(*pairs, strict=True))


def import_time(rounds):
    def seconds(statement):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", statement], check=True)
        return time.perf_counter() - began

    pairs = [(seconds("import tensorq"), seconds("import numpy, redis")) for _ in range(3 * rounds)]
    ratio("import tensorq / import numpy, redis", *zip(*pairs, strict=True))
