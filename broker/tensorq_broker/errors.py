"""What the broker raises. Races that are expected, such as a lost lease, are returned instead."""


class Malformed(ValueError):
    """A name, URL, field or tensor that the format does not allow."""


class Unavailable(Exception):
    """Redis gave no answer, or not now. The command may have run; repeating it is safe."""


class Refused(Exception):
    """Redis said no, and will again: a wrong password, a forbidden command, a foreign key."""


class MissingGroup(Unavailable):
    """The stream or its consumer group does not exist."""


class MemoryFull(Unavailable):
    """Redis is over `maxmemory`."""


def brief(value: object, limit: int = 80) -> str:
    """Quote a user's value for a message: escaped, on one line, and short."""
    if isinstance(value, bytes):
        value = value[: limit + 1].decode(errors="replace")
    text = repr(value[: limit + 1] if isinstance(value, str | list) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def failure_text(cause: Exception | str) -> str:
    """A failure as a record holds it. It may quote the request, and is read in terminals."""
    return printable(str(cause)[:1000] or type(cause).__name__)
