"""A client's side of one model's queue. Every call is safe to repeat."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from ..transport.link import Link
from ..transport.resp import Argument
from . import scripts
from .entries import Entry
from .keys import Keys
from .records import DEFAULT_RESULT_TTL_MS, Record, parse_record
from .terms import Terms

_LOOK_AT_ONCE = 512
# What `submit` returns in place of an entry id.
REFUSALS = BACKLOG_FULL, MEMORY_FULL, ID_TAKEN = "backlog", "memory", "taken"


class Submission(Protocol):
    id: str
    inputs: bytes
    terms: Terms


class Producer:
    def __init__(self, link: Link, keys: Keys) -> None:
        self.result_ttl_ms = DEFAULT_RESULT_TTL_MS  # The workers' setting, as last seen.
        self._link = link
        self._keys = keys
        self._streams = list(keys.streams.values())

    def submit(self, requests: Sequence[Submission], max_backlog: int) -> list[str]:
        """Returns each request's entry id, or one of REFUSALS."""
        arguments: list[Argument] = [max_backlog, len(self._keys.record_prefix)]
        for terms, run in groupby(requests, attrgetter("terms")):
            inputs = [request.inputs for request in run]
            arguments += (terms.encoded, len(inputs), inputs)
        records = self._keys.records([request.id for request in requests])
        replies: bytes = self._link.run(scripts.SUBMIT, (*self._streams, records), arguments)
        return replies.decode().split(",")

    def look(self, ids: list[str], check_entries: Sequence[bool] = ()) -> list[Record | None]:
        """Read records, without large outputs. Where asked, one that has lost its entry is gone."""
        checks = "".join("1" if check else "0" for check in check_entries)
        records: list[Record | None] = []
        while (done := len(records)) < len(ids):
            wanted = self._keys.records(ids[done : done + _LOOK_AT_ONCE])
            keys: list[Argument] = [*self._streams, self._keys.model, wanted]
            ttl, *replies = self._link.run(scripts.LOOK, keys, [checks[done:]])
            self.result_ttl_ms = int(ttl or self.result_ttl_ms)
            records += [parse_record(reply) if reply else None for reply in replies]
        return records

    def with_outputs(self, request_id: str, record: Record) -> Record | None:
        """A record that `look` gave, with its large outputs. `None` if it has expired since."""
        if not record.unread_bytes:
            return record
        key = self._keys.record_prefix + request_id
        entry, outputs, as_json = self._link.call(
            key, "HMGET", key, "entry", "outputs", "outputs_json"
        )
        whole = record._replace(outputs=outputs, outputs_json=as_json, unread_bytes=0)
        return whole if entry == record.entry.encode() else None

    def cancel(self, requests: Sequence[str | Entry]) -> list[bool]:
        """Cancel by request id, or by an entry found in a stream, whose inbox is then woken."""
        keys: list[Argument] = [*self._streams, self._keys.model, self._keys.stats]
        arguments: list[Argument] = [DEFAULT_RESULT_TTL_MS]
        for request in requests:
            if isinstance(request, str):
                keys.append(self._keys.records([request, request]))
                arguments += (request, "", "")
            else:
                record, reply = self._keys.record_prefix + request.request_id, request.options.reply
                keys += (record, self._keys.inbox(reply) if reply else record)
                arguments += (request.request_id, request.entry_id, request.priority)
        return [bool(reply) for reply in self._link.run(scripts.CANCEL, keys, arguments)]

    def free(self, ids: list[str]) -> None:
        """Delete settled records that their only reader has read."""
        self._link.call(self._keys.model, "DEL", self._keys.records(ids))

    def forget_if_never_served(self) -> None:
        self._link.run(scripts.FORGET, [*self._streams, self._keys.model, self._keys.stats], [])
