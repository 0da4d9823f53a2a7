"""The list of a job's files, which is kept with the output if the source is more than one file."""

import base64
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa


class Member(NamedTuple):
    path: str
    fingerprint: str
    rows: int
    dialect: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    members: list[Member]
    carried: pa.Schema | None = None  # Types that hold the carried columns of every member.

    def dumps(self) -> bytes:
        places: dict[str, int] = {}  # Most members share a dialect, which can be long.
        members = [
            [*member[:3], places.setdefault(json.dumps(member.dialect), len(places))]
            for member in self.members
        ]
        schema = self.carried and base64.b64encode(self.carried.serialize()).decode()
        dialects = [json.loads(text) for text in places]
        fields = {"members": members, "dialects": dialects, "carried": schema or None}
        return json.dumps(fields).encode()


def load_manifest(text: bytes) -> Manifest:
    fields = json.loads(text)
    members = [Member(p, f, rows, fields["dialects"][n]) for p, f, rows, n in fields["members"]]
    schema = fields["carried"] and pa.py_buffer(base64.b64decode(fields["carried"]))
    return Manifest(members, schema and pa.ipc.read_schema(schema))
