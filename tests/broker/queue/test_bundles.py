from hypothesis import example, given
from hypothesis import strategies as st

from tensorq_broker.queue.bundles import Bundle, parse_bundles
from tensorq_broker.queue.entries import parse_entry

NAMES = st.sampled_from([b"a", b"b", b"c", b"d", b"a,b", b"", b"\xff", b"n" * 129, b"a\n"])
OPTIONS = st.sampled_from(
    [
        [],
        [b"signature", b"one"],
        [b"signature", b"two"],
        [b"x-mine", b"1"],
        [b"reply", b"twice"],
        [b"expires_in_ms", b"soon"],
    ]
)


@st.composite
def alike(draw):
    """Neighbours with the same field names."""
    inputs = draw(st.sampled_from([b"inputs", b"inputs", b"inputs_json"]))
    last = draw(st.sampled_from([None, b"reply", b"reply", b"outputs"]))
    options, has_id = draw(OPTIONS), draw(st.integers(0, 4))
    return [
        [*([b"id", draw(NAMES)] if has_id else []), inputs, draw(st.binary(max_size=2)), *options]
        + ([last, draw(NAMES)] if last else [])
        for _ in range(draw(st.integers(1, 3)))
    ]


def numbered(entries):
    return [(b"%d-%d" % divmod(n + 2, 2), fields) for n, fields in enumerate(entries)]


@given(st.lists(alike(), min_size=1, max_size=4))
@example([[[b"id", b"a", b"inputs", b""], [b"id", b"b,c", b"inputs", b""]]])
@example([[[b"id", b"a", b"inputs", b"", b"reply", r] for r in (b"r", b"s", b"no name")]])
@example([[[b"id", b"a", b"inputs", b"", b"outputs", name] for name in (b"y", b"z")]])
def test_entries_read_together_are_what_they_are_alone(neighbours):
    raw = numbered([fields for run in neighbours for fields in run])
    singles = [one for bundle in parse_bundles(raw, "low") for one in bundle.each()]
    assert singles == [Bundle.of(parse_entry(*entry, "low")) for entry in raw]


def test_the_requests_of_several_clients_make_one_bundle():
    raw = numbered([b"id", b"r%d" % n, b"inputs", b"", b"reply", b"c%d" % n] for n in range(5))
    (bundle,) = parse_bundles(raw, "normal")
    assert bundle.arrivals() == [(1, 2), (2, 2), (3, 1)]
    assert [part.replies for part in bundle.without({"2-0"})] == [["c0", "c1"], ["c3", "c4"]]
