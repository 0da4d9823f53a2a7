"""Showing a file's URL, which may carry credentials."""

import re


def shown(text: str) -> str:
    """`text` on one line, with the passwords and queries of any URLs in it left out."""
    text = re.sub(r"(://)[^/\s]*@", r"\1", " ".join(text.splitlines()))
    return re.sub(r"(://[^?\s]*)\?\S*", r"\1", text)
