"""What a caller is told of an error."""

import logging

from ..errors import INTERNAL, status_of

_log = logging.getLogger("tensorq.gateway")


def explain(error: Exception) -> tuple[int, str]:
    """An HTTP status and a message. The details of the gateway's own faults go only to its log."""
    if (status := status_of(error)) is not None:
        return status, str(error)
    _log.error("a call failed unexpectedly", exc_info=error)
    return INTERNAL, "the gateway failed; its log says why"
