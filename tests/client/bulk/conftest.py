import itertools

import pyarrow.parquet as pq
import pytest

from tests.support.models import Function, spec


@pytest.fixture
def weigher():
    """a + 10b, so that swapped columns show."""
    return Function(
        lambda x: {"y": x[:, 0] + 10 * x[:, 1]}, {"x": spec(None, 2)}, {"y": spec(None)}
    )


@pytest.fixture
def score(client, tmp_path):
    """Run a local job on a file, or on a file of the given bytes. Returns the output's columns."""
    serial = itertools.count()

    def score(source, content=None, **options):
        source, out = tmp_path / source, tmp_path / f"out{next(serial)}"
        if content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        status = client.bulk("m", source, out, local=True, **options).wait(120)
        assert (status.state, status.message) == ("done", "")
        return pq.read_table(out).to_pydict()

    return score


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("tensorq._bulk.plan._CHUNK_ROWS", 7)
