"""Bulk jobs: their speed, their memory, and what they do to live requests."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

import tensorq

from . import servers
from .models import LENET, MLP
from .report import ratio, row


@contextmanager
def _data_set(inputs, rows):
    """A .npy file that repeats `inputs`, in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in.npy")
        array = np.lib.format.open_memmap(path, "w+", np.float32, (rows, *inputs.shape[1:]))
        for start in range(0, rows, len(inputs)):
            array[start : start + len(inputs)] = inputs[: rows - start]
        array.flush()
        del array
        yield path


def speed(rounds):
    for workload, rows in ((LENET, 40_000), (MLP, 800_000)):
        with (
            servers.redis() as url,
            servers.tensorq(url, workload),
            servers.bare(workload) as bare,
            servers.bulk_worker(url),
            servers.bulk_worker(url),
            _data_set(workload.inputs, rows) as source,
            tensorq.Client(url) as client,
        ):
            pairs = []
            for turn in range(min(rounds, 3)):
                began, out = time.perf_counter(), source.with_name(f"out{turn}")
                client.bulk(workload.name, source, out).wait()
                pairs.append((rows / (time.perf_counter() - began), bare(workload.batch, 3)[0]))
                scores = pq.read_table(out).column(1).combine_chunks().flatten()
                workload.check(scores.to_numpy().reshape(rows, -1))
        row(f"bulk {workload.name}", f"{median(ours for ours, _ in pairs):,.0f} rows/s")
        ratio(f"bulk {workload.name} / bare model", *zip(*pairs, strict=True))


def memory(rounds):
    inputs = np.random.default_rng(0).random((100_000, 16), np.float32)
    with servers.redis() as url, servers.simulated(url, 1024, 0, 0):
        for rows in (1_000_000, 10_000_000):
            with _data_set(inputs, rows) as source:
                command = ["bulk", "run", "simulated", source, source.with_name("out"), "--local"]
                with servers.running("tensorq_cli", *command, "--url", url) as process:
                    peak = 0
                    while process.poll() is None:
                        peak = max(peak, servers.resident(process))
                        time.sleep(0.01)
                assert process.returncode == 0
            row(f"bulk: peak memory for {rows:,} rows", f"{peak / 2**20:.0f} MiB")


def live_wait(rounds):
    fixed, per_row, batch = 0.005, 0.0005, 64
    inputs, random = np.zeros((1000, 16), np.float32), np.random.default_rng(0)
    with (
        servers.redis() as url,
        servers.simulated(url, batch, fixed, per_row),
        servers.bulk_worker(url),
        _data_set(inputs, 500_000) as source,
        tensorq.Client(url) as client,
    ):

        def waits():
            for _ in range(20 * rounds):
                time.sleep(random.uniform(0, 0.04))
                began = time.perf_counter()
                client.predict("simulated", inputs[0])
                yield time.perf_counter() - began

        quiet = median(waits())
        job = client.bulk("simulated", source, source.with_name("out"))
        while not client.status("simulated").backlog_low:
            time.sleep(0.05)
        longer = (np.percentile(list(waits()), [50, 99]) - quiet) / (fixed + per_row * batch)
        assert job.cancel()
    row(
        "simulated: a live request's extra wait during bulk, in steps",
        f"p50 {longer[0]:.1f}",
        f"p99 {longer[1]:.1f}",
    )
