"""Triton through PyTriton, with dynamic batching: serve_triton WORKLOAD INPUT HTTP_PORT GRPC_PORT

It runs in an environment of its own; see gateway.py.
"""

import sys

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

from benchmarks.models import WORKLOADS, load_bare

name, input_name, http_port, grpc_port = sys.argv[1:]
workload = WORKLOADS[name]
model = load_bare(workload.path)


@batch
def infer(**inputs):
    return {"output": model(inputs[input_name])}


config = TritonConfig(
    http_address="127.0.0.1",
    http_port=int(http_port),
    grpc_address="127.0.0.1",
    grpc_port=int(grpc_port),
    allow_metrics=False,
)
with Triton(config=config) as triton:
    triton.bind(
        model_name=name,
        infer_func=infer,
        inputs=[Tensor(name=input_name, dtype=np.float32, shape=workload.shape)],
        outputs=[Tensor(name="output", dtype=np.float32, shape=(-1,))],
        config=ModelConfig(
            max_batch_size=workload.batch, batcher=DynamicBatcher(max_queue_delay_microseconds=1000)
        ),
    )
    triton.serve()
