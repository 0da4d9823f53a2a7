"""What bulk jobs offer besides `Client.bulk`. Importing this module needs the `bulk` extra."""

import os
from collections.abc import Callable

from tensorq_broker.wire.signatures import Signature
from tensorq_broker.wire.tensors import Tensors

from ._bulk import export as _export
from ._bulk import job, one_request, worker
from ._bulk_job import Location, sdk_errors
from ._sync import Client

__all__ = ["export", "read", "work"]


def export(out: Location, file: Location) -> int:
    """Write a finished job's output as one `.csv`, `.jsonl` or `.parquet` file, in row order.

    Returns the number of rows. It needs no Redis.
    """
    with sdk_errors():
        return _export.export(os.fspath(out), os.fspath(file))


def read(file: Location, signature: Signature) -> Tensors:
    """All the rows of a file in one of the bulk formats, as the inputs of a single request."""
    with sdk_errors():
        return one_request.read_request(os.fspath(file), signature)


def work(client: Client, should_stop: Callable[[], bool], *, rq_url: str | None = None) -> None:
    """Be a bulk worker: run the chunks of any job, until `should_stop()` is true."""
    with sdk_errors():
        worker.work(client._session, job.open_queue(client._session, rq_url), should_stop)
