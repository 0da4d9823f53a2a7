"""The states of a ticket, and the only moves between them."""

from typing import Literal

State = Literal[
    "unsent",  # Redis does not have the request, as far as this client knows.
    "sending",  # Its submit is under way.
    "waiting",  # Redis has it, and it has not been seen settled.
    "fetching",  # It is done, and its outputs are large enough for a read of their own.
    "closed",  # Its calls have their outcomes.
]
Event = Literal["send", "retry", "accept", "lose", "find_large", "close"]

MOVES: dict[tuple[State, Event], State] = {
    ("unsent", "send"): "sending",
    ("unsent", "close"): "closed",
    ("sending", "retry"): "unsent",  # Redis gave no reply, or had no room.
    ("sending", "accept"): "waiting",
    ("sending", "close"): "closed",
    ("waiting", "lose"): "unsent",  # Redis lost it, and it is sent again.
    ("waiting", "find_large"): "fetching",
    ("waiting", "close"): "closed",
    ("fetching", "lose"): "unsent",
    ("fetching", "close"): "closed",
}
