"""Load in the Open Inference Protocol. Requests are encoded beforehand, and replies afterwards."""

import asyncio
import itertools
import json
from time import perf_counter

import grpc
import numpy as np

from tensorq_gateway.codecs import protos

from .http_loads import Messages, post
from .loads import Run, in_turn

_INFER = "inference.GRPCInferenceService/ModelInfer"


def binary(workload, name):
    """The Open Inference Protocol, as tritonclient sends it by default."""
    tensor = _tensor(workload, name) | {
        "parameters": {"binary_data_size": workload.inputs[0].nbytes}
    }
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    path, length = _infer_path(workload), f"Inference-Header-Content-Length: {len(head)}\r\n"

    def read(body):
        _, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
        return np.frombuffer(body[end:], np.float32)

    return Messages([post(path, head + row.tobytes(), length) for row in workload.inputs], read)


def text(workload, name):
    """The Open Inference Protocol, all in JSON."""
    tensors = (_tensor(workload, name) | {"data": row.ravel().tolist()} for row in workload.inputs)
    bodies = (json.dumps({"inputs": [tensor]}).encode() for tensor in tensors)
    requests = [post(_infer_path(workload), body) for body in bodies]
    return Messages(requests, lambda body: json.loads(body)["outputs"][0]["data"])


def protobuf(workload, name):
    request, response = protos.classes_of(_INFER)
    tensor = protos.message("inference.InputTensor")(**_tensor(workload, name)).SerializeToString()
    fields = {"model_name": workload.name, "inputs": [tensor]}
    return Messages(
        [
            request(**fields, raw_input_contents=[row.tobytes()]).SerializeToString()
            for row in workload.inputs
        ],
        lambda reply: np.frombuffer(response.FromString(reply).raw_output_contents[0], np.float32),
    )


def over_grpc(port, messages, in_flight, seconds, connections=8):
    sent, done = [], {}

    async def caller(infer, requests):
        for index, request in requests:
            reply = await infer(request, timeout=60)
            done[index] = (perf_counter(), reply)

    async def main():
        options = [("grpc.use_local_subchannel_pool", 1)]  # Or the channels share a connection.
        channels = [
            grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) for _ in range(connections)
        ]
        await asyncio.gather(*(channel.channel_ready() for channel in channels))
        methods = itertools.cycle([channel.unary_unary(f"/{_INFER}") for channel in channels])
        requests = enumerate(in_turn(seconds, messages.requests, sent))
        await asyncio.gather(*(caller(next(methods), requests) for _ in range(in_flight)))
        await asyncio.gather(*(channel.close() for channel in channels))

    asyncio.run(main())
    return Run.of_replies(sent, done, messages.read)


def _tensor(workload, name):
    return {"name": name, "datatype": "FP32", "shape": [1, *workload.shape]}


def _infer_path(workload):
    return f"/v2/models/{workload.name}/infer"
