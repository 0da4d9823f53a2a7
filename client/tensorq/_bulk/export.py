"""Joining a finished job's parts into one file."""

from collections.abc import Iterator
from contextlib import ExitStack

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from tensorq_broker.errors import Malformed
from tensorq_broker.locations import shown

from .drafts import draft_of, output_filesystem, writing
from .formats import ending_of
from .formats.writers import WRITERS
from .parts import Parts
from .sources import absolute


def export(out: str, target: str) -> int:
    """Returns the number of rows."""
    out, target = absolute(out), absolute(target)
    if (write := WRITERS.get(ending_of(target) or "")) is None:
        raise Malformed(f"the name of {shown(target)} must end in one of {', '.join(WRITERS)}")
    parts = Parts(out)
    if (plan := parts.stored_plan()) is None:
        raise Malformed(f"{shown(out)} is no bulk job's output")
    if shown(target) == plan.source or target.startswith(f"{out.rstrip('/')}/"):
        raise Malformed(f"{shown(target)} is the job's input, or in its output; choose another")
    if (done := len(parts.finished(plan))) < len(plan.chunks):
        raise Malformed(
            f"the job has finished {done:,} of {len(plan.chunks):,} chunks; run it to its end first"
        )

    def tables() -> Iterator[pa.Table]:
        for index in range(len(plan.chunks)):
            with parts.open(index) as part:
                for group in range(part.num_row_groups):
                    yield part.read_row_group(group).replace_schema_metadata()

    with writing(target), draft_of(*output_filesystem(target)) as file, ExitStack() as stack:
        if (compression := infer_compression(shown(target))) and ending_of(target) != ".parquet":
            file = stack.enter_context(compr[compression](file, mode="wb"))
        write(tables(), file)
    return plan.rows
