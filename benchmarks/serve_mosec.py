"""Mosec with raw bytes both ways, and a 2 ms wait. With XLA set, full batches are compiled."""

import os

import numpy as np
from mosec import Server, Worker

from benchmarks.models import WORKLOADS, load_bare

WORKLOAD = WORKLOADS[os.environ["WORKLOAD"]]


class Inference(Worker):
    def __init__(self):
        super().__init__()
        self.model = self.full_model = load_bare(WORKLOAD.path)
        if os.environ["XLA"]:
            self.full_model = load_bare(WORKLOAD.path, xla=True)
            self.full_model(WORKLOAD.inputs[: WORKLOAD.batch])

    def deserialize(self, data):
        return data

    def serialize(self, data):
        return data

    def forward(self, data):
        rows = np.frombuffer(b"".join(data), np.float32).reshape(len(data), *WORKLOAD.shape)
        model = self.full_model if len(data) == WORKLOAD.batch else self.model
        return [row.tobytes() for row in model(rows)]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, max_batch_size=WORKLOAD.batch, max_wait_time=2)
    server.run()
