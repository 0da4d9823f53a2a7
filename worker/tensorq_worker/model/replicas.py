"""One step over a model's replicas: spreading rows, filling shares up, and joining the outputs."""

import itertools
from collections.abc import Sequence

from tensorq_broker.wire.tensors import Tensors

from .compiling import Compiled
from .protocol import Model, StepError
from .rows import count_rows, cut, even_spans, fill_to, join, row_count


class Misaligned(StepError):
    """The outputs do not have one row for each input row, so they cannot be dealt out."""


class Replicas:
    def __init__(self, model: Model) -> None:
        self.count = len(model.devices)
        self.rows = [0] * self.count  # Served by each replica; for display, so not locked.
        self.compiled: dict[str, Compiled] = {}  # By signature.
        self._model = model
        self._turn = itertools.count()

    def run_whole(self, signature: str, inputs: Tensors, rows: int = 0) -> Tensors:
        return self._run(signature, [inputs], [rows])[0]

    def run_spread(self, signature: str, inputs: Tensors, sizes: Sequence[int] = ()) -> Tensors:
        """Only for rows that are independent. Each share is filled up to the next of `sizes`."""
        rows = count_rows(inputs)
        spans = even_spans(rows, self.count)
        shares = [inputs] if len(spans) == 1 else [cut(inputs, *span) for span in spans]
        counts = [stop - start for start, stop in spans]
        filled = [next((size for size in sizes if size >= count), count) for count in counts]
        results = self._run(signature, list(map(fill_to, shares, filled)), counts)
        for result, size in zip(results, filled, strict=True):
            for name, tensor in result.items():
                if row_count(tensor) != size:
                    raise Misaligned(f"output {name!r} has shape {tensor.shape} for {size} rows")
        if filled != counts:
            results = [cut(result, 0, count) for result, count in zip(results, counts, strict=True)]
        try:
            return join(results)
        except ValueError:
            raise Misaligned("the shape of an output depends on the other rows") from None

    def _run(self, signature: str, shares: list[Tensors], counts: list[int]) -> list[Tensors]:
        # The first share goes to each replica in turn, so that small steps even out as well.
        first = next(self._turn)
        places = [(first + offset) % self.count for offset in range(len(shares))]
        dealt: list[Tensors | None] = [None] * self.count
        for place, share in zip(places, shares, strict=True):
            dealt[place] = share
        compiled = self.compiled.get(signature)
        results: Sequence[Tensors | None]
        if compiled and compiled.takes(shares[0]):
            results = [compiled.run(shares[0])]
        else:
            results = self._model.run(signature, dealt)
        for place, count in zip(places, counts, strict=True):
            self.rows[place] += count
        return [results[place] or {} for place in places]
