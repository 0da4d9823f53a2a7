"""RQ at its best: the model loaded once, and no fork for each job."""

import sys
from functools import cache

import msgpack
import numpy as np
from redis import Redis
from rq import Queue, SimpleWorker

from benchmarks.models import WORKLOADS, load_bare


class Msgpack:
    dumps, loads = staticmethod(msgpack.packb), staticmethod(msgpack.unpackb)


@cache
def _model(name):
    return load_bare(WORKLOADS[name].path)


def predict(name, data):
    return _model(name)(
        np.frombuffer(data, np.float32).reshape(1, *WORKLOADS[name].shape)
    ).tobytes()


def open_queue(url, name):
    return Queue(name, connection=Redis.from_url(url), serializer=Msgpack)


if __name__ == "__main__":
    queue = open_queue(*sys.argv[1:])
    SimpleWorker([queue], connection=queue.connection, serializer=Msgpack).work(
        logging_level="ERROR"
    )
