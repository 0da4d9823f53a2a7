"""How many entries a worker asks for, with batches of 32 rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorq_worker.serving.appetite import Appetite

SINGLES, FULL_PACK = (32, 32), (32, 1)  # Rows, and entries.
SLOW, FAST = 100, 100_000  # Rows a second.


def after(*claims, seconds_apart=1):
    appetite = Appetite(max_rows=32, max_request_bytes=10**6)
    for place, claim in enumerate(claims):
        appetite.note_rows([claim], place * seconds_apart)
    return appetite


@pytest.mark.parametrize(
    ("appetite", "speed", "was_empty", "count"),
    [
        pytest.param(after(), SLOW, False, 1, id="nothing seen yet"),
        pytest.param(after(SINGLES), SLOW, False, 32, id="a backlog of singles"),
        pytest.param(after(SINGLES), SLOW, True, 2, id="anything may follow a pause"),
        pytest.param(after(SINGLES), FAST, True, 32, id="a fast model can afford a surprise"),
        pytest.param(after(FULL_PACK), FAST, False, 1, id="a backlog of packs"),
        pytest.param(after(FULL_PACK, SINGLES), SLOW, False, 1, id="packs may come back"),
        pytest.param(after(FULL_PACK, SINGLES), FAST, False, 32, id="mixed traffic stays fast"),
        pytest.param(after(FULL_PACK, SINGLES, seconds_apart=61), SLOW, False, 32, id="long ago"),
    ],
)
def test_the_count(appetite, speed, was_empty, count):
    assert appetite.count(32, 10**9, speed, was_empty) == count


@given(st.lists(st.integers(1, 32), min_size=1, max_size=9), st.integers(1, 32), st.booleans())
def test_entries_like_recent_ones_do_not_overfill_a_slow_model(sizes, room, was_empty):
    count = after(*[(rows, 1) for rows in sizes]).count(room, 10**9, 0, was_empty)
    assert count >= 1
    assert (count - 1) * max(sizes) < room


def test_a_large_batch_of_singles_takes_few_trips_even_beside_packs():
    appetite = Appetite(max_rows=1024, max_request_bytes=10**6)
    appetite.note_rows([(1024, 1)], 0)
    appetite.note_rows([(100, 100)], 1)
    assert appetite.count(1024, 10**9, SLOW, False) == 32
