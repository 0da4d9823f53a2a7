"""tensorq, Mosec, RQ and the bare model, taking turns on one machine."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median

import psutil

from . import loads, servers
from .models import LENET, MLP
from .report import FOLDER, ratio, row

IN_FLIGHT = 256
CURVE = (1, 4, 16, 64, 256)
# tensorq compiles LeNet's full batches unasked, so both are also compared on the same kernels.
UNCOMPILED = {
    "tensorq, no XLA": ("--no-xla",),
    "tensorq, no XLA, 2 steps of 1 thread": ("--no-xla", "--concurrency", 2, "--threads", 1),
}
COMPILED_MOSEC = "Mosec, XLA"


def compare(rounds):
    curves = {workload.name: _compare(workload, rounds) for workload in (MLP, LENET)}
    _plot(curves)


def _compare(workload, rounds):
    name, inputs = workload.name, workload.inputs
    with ExitStack() as stack:
        url = stack.enter_context(servers.redis())
        worker = stack.enter_context(servers.tensorq(url, workload))
        bare = stack.enter_context(servers.bare(workload))
        port = stack.enter_context(servers.mosec(workload))
        rq_url = stack.enter_context(servers.redis())
        stack.enter_context(servers.rq(rq_url, workload))
        systems = {
            "tensorq": partial(loads.tensorq_threads, url, name, inputs),
            "Mosec": partial(loads.mosec, port, inputs),
            "tensorq, asyncio": partial(loads.tensorq_tasks, url, name, inputs),
            "RQ": partial(loads.rq, rq_url, name, inputs),
        }
        if workload is LENET:
            systems |= _on_other_kernels(stack, workload)
        parts = (psutil.Process(), servers.redis_process(url), worker)
        runs, bare_runs, costs = defaultdict(list), [], []
        for turn in range(2 * rounds + 1):
            (bare_rate, _, bare_cpu), (_, bare_p50, _) = bare(workload.batch, 1), bare(1, 0.3)
            bare_runs.append((bare_rate, bare_p50))
            # The first loaded run of a turn is slower, so the two main rivals take turns at it.
            order = [*(("Mosec", "tensorq") if turn % 2 else ()), *systems]
            for in_flight in CURVE if turn < 3 else (1, IN_FLIGHT):
                for system in dict.fromkeys(order):
                    if system != "RQ" or turn < 3:
                        before = servers.cpu_us(parts)
                        run = systems[system](in_flight, 1.5 if in_flight == IN_FLIGHT else 0.5)
                        if (system, in_flight) == ("tensorq", IN_FLIGHT):
                            each = (servers.cpu_us(parts) - before) / len(run.answers)
                            costs.append((*each, bare_cpu * 1e6, each.sum() * run.rate / 1e6))
                        workload.check(run.answers)
                        runs[system, in_flight].append((run.rate, run.p50))
        extra = worker.memory_info().rss - bare.process.memory_info().rss

    rates, lone = (
        {system: [run[column] for run in runs[system, count]] for system in systems}
        for column, count in ((0, IN_FLIGHT), (1, 1))
    )
    rates["bare model"], lone["bare model"] = zip(*bare_runs, strict=True)
    for system in rates:
        row(
            f"{name}: {system}",
            f"{median(rates[system]):,.0f}/s",
            f"alone {median(lone[system]) * 1e3:.2f} ms",
        )
    pairs = [(system, "Mosec") for system in systems if system.startswith("tensorq")]
    for ours, theirs in (*pairs, ("tensorq", COMPILED_MOSEC)):
        if theirs in rates:
            ratio(f"{name}: {ours} / {theirs}, throughput", rates[ours], rates[theirs])
    ratio(f"{name}: tensorq / Mosec, lone p50", lone["tensorq"], lone["Mosec"])
    ratio(f"{name}: Mosec / bare model", rates["Mosec"], rates["bare model"])
    client, server, in_worker, model, cores = map(median, zip(*costs, strict=True))
    row(
        f"{name}: CPU us a request",
        *(f"client {client:.0f}", f"Redis {server:.0f}", f"worker {in_worker:.0f}"),
        *(f"bare model {model:.0f}", f"{cores:.2f} cores busy"),
    )
    row(f"{name}: worker's memory above the bare model's", f"{extra / 2**20:.0f} MiB")
    return {
        system: [tuple(map(median, zip(*runs[system, count], strict=True))) for count in CURVE]
        for system in systems
    }


def _on_other_kernels(stack, workload):
    port = stack.enter_context(servers.mosec(workload, xla=True))
    systems = {COMPILED_MOSEC: partial(loads.mosec, port, workload.inputs)}
    for system, flags in UNCOMPILED.items():
        url = stack.enter_context(servers.redis())
        stack.enter_context(servers.tensorq(url, workload, *flags))
        systems[system] = partial(loads.tensorq_threads, url, workload.name, workload.inputs)
    return systems


def _plot(curves):
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    for axes, (name, systems) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        for system, points in systems.items():
            axes.loglog(
                [rate for rate, _ in points], [p50 * 1e3 for _, p50 in points], "o-", label=system
            )
        axes.set(
            title=f"{name}: {', '.join(map(str, CURVE))} in flight",
            xlabel="requests a second",
            ylabel="p50, ms",
        )
        axes.grid(alpha=0.3, which="both")
        axes.legend()
    figure.savefig(FOLDER / "throughput-latency.png", dpi=90)
    row("plot", ".tools/bench/throughput-latency.png")
