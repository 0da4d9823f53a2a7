"""Telling which failures have the same cause."""

import re
from functools import lru_cache

_NUMBER = re.compile(r"(?<![\w'])-?\d[\w.+-]*")


@lru_cache(maxsize=256)
def cause_of(message: str) -> str:
    """The message without its numbers, which differ from one request to the next."""
    return _NUMBER.sub("_", message)
