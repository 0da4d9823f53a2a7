"""Scoring whole data sets. It needs the `bulk` extra, so nothing imports it until it is used.

`planning` cuts the `sources` into chunks. For each, `chunks` has `datasets` read its rows and
`scoring` send them, and writes one of the output's `parts`.
"""

from importlib.util import find_spec

for _name in ("pyarrow", "rq", "fsspec"):
    if find_spec(_name) is None:
        raise ModuleNotFoundError(f"{_name} is missing; install tensorq's `bulk` extra", name=_name)
