"""Files by URL: showing one that may carry credentials, and telling when one has changed."""

import re
from collections.abc import Mapping


def shown(text: str) -> str:
    """`text` on one line, with the passwords and queries of any URLs in it left out."""
    text = re.sub(r"(://)(?:[^/\s:]*:\S*|[^/\s]*)@", r"\1", " ".join(text.splitlines()))
    return re.sub(r"(://[^?\s]*)\?\S*", r"\1", text)


def stamp(info: Mapping[str, object]) -> str:
    """From a filesystem's details of a file, something that changes when the file does."""
    keys = ("ETag", "etag", "mtime", "updated", "LastModified", "last_modified", "created")
    return str(next((info[key] for key in keys if key in info), ""))
