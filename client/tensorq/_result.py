"""What a request comes to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorq_broker.queue.entries import arrival_ms
from tensorq_broker.queue.records import Record
from tensorq_broker.wire.signatures import format_shape
from tensorq_broker.wire.tensors import Tensors


@dataclass(frozen=True)
class ResultInfo:
    """How a request was served. Times are ms since the epoch, on Redis's clock."""

    id: str
    worker: str
    version: int
    attempts: int
    batch_rows: int
    submitted_at: int
    started_at: int
    settled_at: int

    @property
    def queued_ms(self) -> int:
        return self.started_at - self.submitted_at

    @property
    def running_ms(self) -> int:
        return self.settled_at - self.started_at


class Result(Mapping[str, Any]):
    """A model's outputs by name: writable NumPy arrays, or `Ragged` where the model gives one."""

    __slots__ = ("_entry", "_id", "_record", "_tensors")

    def __init__(self, tensors: Tensors, request_id: str, entry: str, record: Record) -> None:
        self._tensors = tensors
        self._id = request_id
        self._entry = entry
        self._record = record

    @property
    def info(self) -> ResultInfo:
        record = self._record
        return ResultInfo(
            id=self._id,
            worker=record.worker,
            version=record.version,
            attempts=record.attempts,
            batch_rows=record.batch_rows,
            submitted_at=arrival_ms(self._entry) if self._entry else record.started_at,
            started_at=record.started_at,
            settled_at=record.settled_at,
        )

    def __getitem__(self, name: str) -> Any:
        try:
            return self._tensors[name]
        except KeyError:
            raise KeyError(f"no output {name!r}; the result has {list(self._tensors)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        outputs = (f"{n}: {t.dtype} {format_shape(t.shape)}" for n, t in self._tensors.items())
        return f"<Result {', '.join(outputs)}>"
