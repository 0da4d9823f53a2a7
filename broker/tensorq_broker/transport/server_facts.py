"""What a Redis server says about itself."""

from collections.abc import Mapping
from contextlib import suppress

from ..errors import Refused
from .link import Link
from .resp import as_dict

Facts = Mapping[str, str]


def server_facts(link: Link, key: str) -> Facts:
    """INFO, and what only CONFIG tells. Hosts often forbid CONFIG, so either may be missing."""
    facts: dict[str, str] = {}
    with suppress(Refused):
        lines = link.call(key, "INFO").decode(errors="replace").splitlines()
        facts |= dict(line.split(":", 1) for line in lines if ":" in line)
    with suppress(Refused):
        config = as_dict(link.call(key, "CONFIG", "GET", "appendfsync", "save"))
        facts |= {name: value.decode() for name, value in config.items()}
    return facts
