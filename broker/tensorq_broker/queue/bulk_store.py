"""What Redis knows of bulk jobs. It is a view: the truth is the parts in their outputs."""

from typing import Any, Literal, NamedTuple

from ..transport.link import Link
from ..transport.resp import Argument, as_dict
from .keys import BulkKeys

BulkState = Literal["running", "done", "failed", "cancelled"]

LEASE_SECONDS = 20
_KEEP_SECONDS = 7 * 86_400


class StoredJob(NamedTuple):
    state: BulkState
    plan: bytes
    is_queued: bool  # Bulk workers are to run it.
    message: str
    failed_rows: dict[int, int]  # For each chunk that is done.


class BulkStore:
    """Every call is safe to repeat."""

    def __init__(self, link: Link, namespace: str) -> None:
        self._link = link
        self._keys = BulkKeys(namespace)

    def begin(self, job: str, plan: str, failed_rows: dict[int, int]) -> None:
        fields: list[Argument] = ["state", "running", "plan", plan]
        for chunk, failed in failed_rows.items():
            fields += (f"done:{chunk}", failed)
        self._call("DEL", self._keys.job(job))
        self._call("HSET", self._keys.job(job), *fields)
        self._call("SADD", self._keys.jobs, job)

    def mark_queued(self, job: str) -> None:
        self._call("HSET", self._keys.job(job), "queued", 1)

    def read(self, job: str) -> StoredJob | None:
        fields = as_dict(self._call("HGETALL", self._keys.job(job)))
        if "plan" not in fields:
            return None
        return StoredJob(
            state=fields["state"].decode(),
            plan=fields["plan"],
            is_queued="queued" in fields,
            message=fields.get("message", b"").decode(errors="replace"),
            failed_rows={int(n[5:]): int(v) for n, v in fields.items() if n.startswith("done:")},
        )

    def is_running(self, job: str) -> bool:
        return bool(self._call("HGET", self._keys.job(job), "state") == b"running")

    def jobs(self) -> list[str]:
        listed = {job.decode() for job in self._call("SMEMBERS", self._keys.jobs)}
        expired = {job for job in listed if not self._call("EXISTS", self._keys.job(job))}
        if expired:
            self._call("SREM", self._keys.jobs, *expired)
        return sorted(listed - expired)

    def end(self, job: str, state: BulkState, message: str = "") -> None:
        self._call("HSET", self._keys.job(job), "state", state, "message", message)
        self._call("EXPIRE", self._keys.job(job), _KEEP_SECONDS)

    def note_done(self, job: str, chunk: int, failed_rows: int) -> None:
        self._call("HSET", self._keys.job(job), f"done:{chunk}", failed_rows)

    def count_try(self, job: str, chunk: int, amount: int = 1) -> int:
        """Repeating it counts again, which at worst gives a chunk up one try early."""
        return int(self._call("HINCRBY", self._keys.job(job), f"tries:{chunk}", amount))

    def lease(self, job: str, chunk: int, holder: str) -> bool:
        """Take or renew a chunk's lease. It only saves work: parts are safe to write twice."""
        key = self._keys.lease(job, chunk)
        if self._call("SET", key, holder, "NX", "EX", LEASE_SECONDS):
            return True
        return self._call("GET", key) == holder.encode() and bool(
            self._call("EXPIRE", key, LEASE_SECONDS)
        )

    def release(self, job: str, chunk: int) -> None:
        self._call("DEL", self._keys.lease(job, chunk))

    def is_leased(self, job: str, chunk: int) -> bool:
        return bool(self._call("EXISTS", self._keys.lease(job, chunk)))

    def note_worker(self) -> None:
        self._call("SET", self._keys.worker_seen, 1, "EX", LEASE_SECONDS // 2)

    def has_worker(self) -> bool:
        return bool(self._call("EXISTS", self._keys.worker_seen))

    def _call(self, command: str, key: str, *arguments: Argument) -> Any:
        return self._link.call(key, command, key, *arguments)
