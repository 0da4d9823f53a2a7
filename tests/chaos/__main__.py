"""`make chaos`: python -m tests.chaos [--seed N] [SCENARIO...]"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from .run import LEASE, Run, Scenario

DEATHS = {"kill": 30, "stall": 15, "terminate": 15, "poison": 5, "raise_in_batch": 10}
SCENARIOS = [
    Scenario("deaths", DEATHS | {"drop_reply": 20, "restart_redis": 5}, 500_000),
    Scenario("survivors", {"stall": 10, "drop_reply": 40, "restart_redis": 10}, 300_000),
    Scenario("cluster", {"migrate_slot": 15, "kill": 5}, 100_000, server="cluster"),
    Scenario("scaling", {"terminate": 25}, 50_000),
    Scenario(
        "tensorflow",
        {"kill": 2, "stall": 2, "terminate": 2, "drop_reply": 6},
        50_000,
        tensorflow=True,
    ),
    Scenario("no-persistence", {"restart_redis": 6}, server="volatile"),
    Scenario("sentinel", {"fail_over": 4}, server="sentinel"),
]
FINDINGS = ("lost", "settled_twice", "crossed", "blamed", "unexplained_reruns")


def play(scenario, seed):
    with tempfile.TemporaryDirectory() as folder, Run(scenario, Path(folder), seed) as run:
        report = run.play()
    problems = report.violations(scenario.redis_loses_writes)
    if scenario.name == "scaling" and report.reruns:
        problems["reruns"] = report.reruns
    if report.slowest_recovery > LEASE + 2:
        problems["slowest_recovery"] = report.slowest_recovery
    print(
        f"{scenario.name}: {report.requests:,} requests, {run.fired.total()} faults",
        dict(run.fired),
    )
    print("  " + ", ".join(f"{name} {len(getattr(report, name))}" for name in FINDINGS))
    print(f"  reruns {report.reruns}, reported unknown {report.unknown}", end="")
    print(f", slowest recovery from a kill {report.slowest_recovery:.2f} s (lease {LEASE} s)")
    for name in run.memory[0]:
        samples, count = [sample[name] / 2**20 for sample in run.memory], len(run.memory)
        quarters = [samples[q * count // 4 : (q + 1) * count // 4] for q in range(4)]
        print(f"  {name} MiB, by quarter:", *(f"{statistics.median(q):.0f}" for q in quarters))
    print(f"  FAILED: {str(problems)[:1000]}" if problems else "  ok", flush=True)
    return not problems


parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("names", nargs="*", metavar="SCENARIO")
options = parser.parse_args()
chosen = [each for each in SCENARIOS if each.name in options.names or not options.names]
if len(chosen) < len(set(options.names)):
    parser.error(f"the scenarios are {[each.name for each in SCENARIOS]}")
passed = [play(scenario, options.seed) for scenario in chosen]
sys.exit(not all(passed))
