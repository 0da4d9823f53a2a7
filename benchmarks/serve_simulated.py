"""The real worker on a simulated accelerator, whose step sleeps for FIXED + PER_ROW x rows seconds.

    python -m benchmarks.serve_simulated URL BATCH FIXED PER_ROW

Its answer is the first value of each row, plus one.
"""

import signal
import sys
import time

from tensorq import Signature, TensorSpec
from tensorq_broker.address import parse_address
from tensorq_broker.link import Link
from tensorq_worker import log
from tensorq_worker.endpoint import Version
from tensorq_worker.settings import Settings
from tensorq_worker.worker import Worker


class Accelerator:
    devices, writes_state = ("simulated",), False

    def __init__(self, fixed, per_row):
        self.fixed, self.per_row = fixed, per_row
        x, y = TensorSpec("float32", (None, None)), TensorSpec("float32", (None,))
        self.signatures = {"serving_default": Signature({"x": x}, {"y": y})}

    def examples(self):
        return []

    def run(self, signature, shares):
        x = shares[0]["x"]
        if self.fixed:
            time.sleep(self.fixed + self.per_row * len(x))
        return [{"y": x[:, 0] + 1}]


if __name__ == "__main__":
    url, batch, fixed, per_row = sys.argv[1:]
    settings = Settings(max_batch_size=int(batch), batching="on")
    version = Version("simulated", 0, Accelerator(float(fixed), float(per_row)), settings)
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    log.configure("text", sys.stderr)
    Worker(Link(parse_address(url)), "tq", [version]).run(lambda: bool(stops))
