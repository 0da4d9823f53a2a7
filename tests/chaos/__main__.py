"""`make chaos`: python -m tests.chaos [--seed N] [SCENARIO...]"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from .run import LEASE, Run, Scenario

DEATHS = {
    "kill": 10,
    "stall": 5,
    "terminate": 5,
    "poison": 1,
    "poison_in_map": 1,
    "raise_in_batch": 4,
}
SCENARIOS = [
    Scenario("deaths", DEATHS | {"drop_reply": 10, "restart_redis": 3}, 150_000),
    Scenario("survivors", {"stall": 4, "drop_reply": 20, "restart_redis": 4}, 80_000),
    Scenario("cluster", {"migrate_slot": 8, "kill": 2}, 40_000, server="cluster"),
    Scenario(
        "completions",
        {"kill_reader": 8, "kill": 3, "stall": 1, "drop_reply": 8, "restart_redis": 2},
        rate=1000,
        must_occur=(),
    ),
    Scenario("scaling", {"terminate": 12}, 30_000),
    Scenario(
        "tensorflow",
        {"kill": 1, "stall": 1, "terminate": 1, "drop_reply": 4},
        30_000,
        tensorflow=True,
    ),
    Scenario(
        "two-models",
        {"kill": 2, "terminate": 2, "poison": 1, "break_model": 2, "raise_in_batch": 2},
        rate=2000,
        models=("m", "other"),
    ),
    Scenario(  # Each request takes 20 steps, which is longer than the grace.
        "rolling",
        {"terminate": 12},
        rate=2,
        env={"STEP_SECONDS": 0.05},
        flags=("--grace", "500ms"),
        shape=(640, 3),
        must_occur=("undone",),
    ),
    Scenario(  # Inputs and outputs of 4 MB.
        "large",
        {"kill": 2, "stall": 1, "terminate": 2},
        150,
        rate=8,
        server="plain",
        env={"WIDE": 1},
        flags=("--no-warm-up", "--batching", "on"),
        shape=(1, 500_000),
        must_occur=("payloads",),
    ),
    Scenario(  # Inputs and outputs of 100 kB.
        "payload-node",
        {"lose_payload_node": 2, "kill": 1, "terminate": 1},
        rate=60,
        server="aof-cluster",
        env={"WIDE": 1},
        flags=("--no-warm-up", "--batching", "on"),
        shape=(1, 12_500),
        must_occur=("payloads",),
    ),
    Scenario("no-persistence", {"restart_redis": 4}, server="volatile"),
    Scenario("sentinel", {"fail_over": 2}, server="sentinel"),
]
FINDINGS = ("lost", "settled_twice", "crossed", "blamed", "unexplained_reruns")


def play(scenario, seed):
    with tempfile.TemporaryDirectory() as folder, Run(scenario, Path(folder), seed) as run:
        report = run.play()
    problems = report.violations(scenario.redis_loses_writes)
    if scenario.name == "scaling" and report.reruns:
        problems["reruns"] = report.reruns
    if scenario.name == "rolling" and report.later_attempts:
        problems["later_attempts"] = report.later_attempts
    if report.slowest_recovery > LEASE + 2:
        problems["slowest_recovery"] = report.slowest_recovery
    print(
        f"{scenario.name}: {report.requests:,} requests, {run.fired.total()} faults",
        dict(run.fired),
    )
    print("  " + ", ".join(f"{name} {len(getattr(report, name))}" for name in FINDINGS))
    print(f"  started in packs {report.packed:,}, with payloads {report.payloads:,}")
    if scenario.notifies:
        print(f"  notices {report.notices:,}, extra {report.extra_notices}", end="")
        print(f", undelivered {len(report.undelivered)}, taken over {report.taken_over}")
    print(f"  reruns {report.reruns}, starts undone {report.undone}", end="")
    print(f", reported unknown {report.unknown}", end="")
    print(f", slowest recovery from a kill {report.slowest_recovery:.2f} s (lease {LEASE} s)")
    for name in run.memory[0]:
        samples, count = [sample[name] / 2**20 for sample in run.memory], len(run.memory)
        quarters = [samples[q * count // 4 :][: max(1, count // 4)] for q in range(4)]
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
