import hiredis
from hypothesis import given
from hypothesis import strategies as st

from tensorq_broker.transport.resp import Names, pack

BYTES = st.binary(max_size=3) | st.just(b"\r\n$1\r\n")
NAME = st.text("ab{}", max_size=3)
ARGUMENTS = st.one_of(
    BYTES, st.text(), st.integers(), st.lists(BYTES), st.builds(Names, st.lists(NAME), NAME)
)


def spelled_out(argument):
    if isinstance(argument, Names):
        return [argument.prefix + name for name in argument.names]
    return argument if isinstance(argument, list) else [argument]


@given(st.lists(ARGUMENTS))
def test_it_packs_what_hiredis_would(arguments):
    plain = [each for argument in arguments for each in spelled_out(argument)]
    assert pack(["ECHO", *arguments]) == hiredis.pack_command(("ECHO", *plain))
