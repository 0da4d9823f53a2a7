"""What a flood of invalid requests does to good ones, here and in the first release."""

import subprocess
import sys
from contextlib import ExitStack

import msgpack
import numpy as np

from . import servers
from .report import ratio, row

SECONDS = 2
_TOO_LARGE = np.full(64, 1e300).tobytes()  # For the model's float32.
_WRONG_SHAPE = {"dtype": "float32", "shape": [1, 1, 3], "data": bytes(12)}
_WRONG_VALUES = {"dtype": "float64", "shape": [1, 64], "data": _TOO_LARGE}
# Requests a second, and their inputs. Each request has a random number in place of a %d.
FLOODS = {
    "wrong shapes": (5000, "inputs", msgpack.packb(_WRONG_SHAPE)),
    "wrong shapes in JSON": (2000, "inputs_json", b"[[[0.3, 1.7, %d.1]]]"),
    "wrong values": (5000, "inputs", msgpack.packb(_WRONG_VALUES)),
    "non-tensors": (5000, "inputs", b"\xc1 is not msgpack: %d"),
}

# Each release runs these on its own code. The first prints the p50 and p99 of a loop of calls.
_GOOD = """
import sys, time, numpy as np, tensorq
url, seconds, x, times = sys.argv[1], float(sys.argv[2]), np.ones(64, np.float32), []
with tensorq.Client(url) as client:
    client.predict("simulated", x)
    print(flush=True)
    input()
    end = time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        assert client.predict("simulated", x)["y"] == 2
        times.append(time.monotonic() - began)
print(*1000 * np.percentile(times, [50, 99]))
"""
# Entries are added by a script, 100 times a second, so that the flood's sender takes little CPU.
_FLOOD = """
import sys, time, redis
url, seconds, rate = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
bad = sys.argv[4], bytes.fromhex(sys.argv[5])
value = "ARGV[4]:format(math.random(1e6))" if b"%d" in bad[1] else "ARGV[4]"
fields = f"'id', ARGV[2] .. '-' .. i, ARGV[3], {value}, 'result_ttl_ms', 1000, 'reply', 'r'"
script = f"for i = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', {fields}) end"
server, began = redis.from_url(url), time.monotonic()
print(flush=True)
for tick in range(100 * seconds):
    server.eval(script, 1, "tq:{simulated}:requests", rate // 100, time.time_ns(), *bad)
    time.sleep(max(0, began + (tick + 1) / 100 - time.monotonic()))
while server.xlen("tq:{simulated}:requests"):
    time.sleep(0.01)
"""


def _start(code, is_released, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, text=True, **pipes, **servers.place(is_released))
    process.stdout.readline()
    return process


def _measure(url, is_released, rate, field, inputs):
    with (
        _start(_GOOD, is_released, url, SECONDS) as good,
        _start(_FLOOD, is_released, url, SECONDS, rate, field, inputs.hex()),
    ):
        return list(map(float, good.communicate("\n")[0].split()))


def against_released(rounds):
    with ExitStack() as stack:
        urls = {released: stack.enter_context(servers.redis()) for released in (False, True)}
        for released, url in urls.items():
            stack.enter_context(servers.simulated(url, 128, 0, 0, released))
        for kind, flood in FLOODS.items():
            turns = [[_measure(u, r, *flood) for r, u in urls.items()] for _ in range(rounds)]
            for name, (now, before) in zip(("p50", "p99"), np.array(turns).T, strict=True):
                title = f"{name} beside {flood[0]:,} {kind} a second"
                row(f"{title}, ms", f"{np.median(now):.1f}", f"was {np.median(before):.1f}")
                ratio(f"{title} / first release", now, before)
