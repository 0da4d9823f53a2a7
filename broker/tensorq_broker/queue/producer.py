"""A client's side of one model's queue. Every call is one round trip, and safe to repeat."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, Protocol

from ..errors import Malformed
from ..transport.link import Link
from ..transport.resp import Argument, as_dict
from ..wire import codec
from ..wire.tensors import BARE, Tensors
from . import scripts
from .entries import Entry, Options
from .keys import Keys, Priority
from .records import DEFAULT_RESULT_TTL_MS, Record, parse_record

# What `submit` returns in place of an entry id.
REFUSALS = BACKLOG_FULL, MEMORY_FULL, ID_TAKEN = "backlog", "memory", "taken"


class Submission(Protocol):
    id: str
    inputs: bytes
    terms: bytes  # From `pack_terms`.


class WakeUp(NamedTuple):
    """Requests that have settled."""

    ids: list[str]
    shared: Record | None = None  # If their outputs rode along: what their records have in common.
    outputs: bytes = b""
    sizes: bytes = b""

    def results(self) -> dict[str, Tensors]:
        """By id; empty unless they rode along and can be read."""
        if self.shared:
            with suppress(Malformed):
                texts = self.sizes.split(b",")
                is_even = texts.count(texts[0]) == len(texts)
                sizes = [int(texts[0])] * len(texts) if is_even else list(map(int, texts))
                tensors = codec.decode_joined(self.outputs, sizes)
                return dict(zip(self.ids, tensors, strict=True))
        return {}


def pack_terms(options: Options, priority: Priority, digest: str = "") -> bytes:
    """All of a request but its id and inputs, packed once for the many requests that share it."""
    kept = {
        "priority": priority if priority == "low" else "",
        "digest": digest,
        "result_ttl_ms": str(options.result_ttl_ms or ""),
    }
    terms = {
        "priority": priority,
        "digest": digest,
        "fields": options.as_fields(),
        "record_fields": [text for pair in kept.items() if pair[1] for text in pair],
    }
    return json.dumps(terms, ensure_ascii=False).encode(errors="replace")


def digest_of(inputs: bytes, options: Options) -> str:
    """Tells a repeat of a request from another that brings the same id."""
    digest = hashlib.sha256(json.dumps([options.signature, options.outputs]).encode())
    tensors = list(codec.decode(inputs).values())
    # A model's only input is the same input with or without its name.
    digest.update(codec.encode({BARE: tensors[0]}) if len(tensors) == 1 else inputs)
    return digest.hexdigest()[:32]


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
            arguments += (terms, len(inputs), inputs)
        records = self._keys.records([request.id for request in requests])
        replies: bytes = self._link.run(scripts.SUBMIT, (*self._streams, records), arguments)
        return replies.decode().split(",")

    def look(self, ids: list[str], check_entries: Sequence[bool] = ()) -> list[Record | None]:
        """Read records. Where asked, one that has lost its entry counts as unknown."""
        keys: list[Argument] = [*self._streams, self._keys.model, self._keys.records(ids)]
        checks = "".join("1" if check else "0" for check in check_entries)
        ttl, *replies = self._link.run(scripts.LOOK, keys, [checks])
        self.result_ttl_ms = int(ttl or self.result_ttl_ms)
        return [parse_record(reply) if reply else None for reply in replies]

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

    def trim_inbox(self, inbox: str, read_up_to: str) -> None:
        key = self._keys.inbox(inbox)
        self._link.call(key, "XTRIM", key, "MINID", read_up_to)

    def delete_inbox(self, inbox: str) -> None:
        key = self._keys.inbox(inbox)
        self._link.call(key, "DEL", key)

    def read_inbox(self, inbox: str, after: str, block_ms: int) -> tuple[str, list[WakeUp]]:
        """Returns the id to read after next time, and the wake-ups."""
        key = self._keys.inbox(inbox)
        reply = self._link.call_blocking(
            key, "XREAD", "COUNT", 64, "BLOCK", block_ms, "STREAMS", key, after
        )
        if not reply:
            return after, []
        entries = reply[0][1]
        return entries[-1][0].decode(), [_parse_wake_up(fields) for _, fields in entries]


def _parse_wake_up(flat: list[bytes]) -> WakeUp:
    fields = as_dict(flat)
    ids = fields["ids"].decode().split(",")
    if "outputs" not in fields:
        return WakeUp(ids)
    shared = Record(
        state="done",
        entry="",
        worker=fields["worker"].decode(),
        version=int(fields["version"]),
        attempts=1,
        batch_rows=int(fields["batch_rows"]),
        started_at=int(fields["started_at"]),
        settled_at=int(fields["settled_at"]),
    )
    return WakeUp(ids, shared, fields["outputs"], fields["sizes"])
