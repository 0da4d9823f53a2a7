"""All of a request but its id and inputs. Many requests share it, so it is encoded once."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property

from ..wire import codec
from ..wire.tensors import BARE
from .entries import Options
from .keys import Priority


@dataclass(frozen=True, eq=False)
class Terms:
    options: Options
    priority: Priority
    # These tell a repeat of a request from another that brings the same id. The first depends on
    # the order of the inputs, and is the only one that format 1's first release knows.
    digest: str = ""
    sorted_digest: str = ""

    def with_digests(self, inputs: bytes) -> "Terms":
        """For a request whose caller chose its id."""
        tensors, options = codec.decode(inputs), self.options
        asked = [options.signature, options.outputs, *filter(None, [options.version])]

        def digest(encoded: bytes) -> str:
            hashed = hashlib.sha256(json.dumps(asked).encode())
            hashed.update(encoded)
            return hashed.hexdigest()[:32]

        if len(tensors) == 1:  # A model's only input is the same input with or without its name.
            return replace(self, digest=digest(codec.encode({BARE: next(iter(tensors.values()))})))
        in_order = codec.encode({name: tensors[name] for name in sorted(tensors)})
        return replace(self, digest=digest(inputs), sorted_digest=digest(in_order))

    @cached_property
    def encoded(self) -> bytes:
        """As submit.lua takes them."""
        record = {
            "priority": self.priority if self.priority == "low" else "",
            "digest": self.digest,
            "sorted_digest": self.sorted_digest,
            "result_ttl_ms": str(self.options.result_ttl_ms or ""),
        }
        terms = {
            "priority": self.priority,
            "digest": self.digest,
            "sorted_digest": self.sorted_digest or self.digest,
            "fields": self.options.as_fields(),
            "record_fields": [text for pair in record.items() if pair[1] for text in pair],
        }
        return json.dumps(terms, ensure_ascii=False).encode(errors="replace")
