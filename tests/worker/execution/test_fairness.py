import threading
from types import SimpleNamespace

import pytest

from tensorq_worker.execution.fairness import Devices, Turn


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tensorq_worker.execution.fairness.time", clock)
    return clock


def begins_step(turn):
    """Returns an event that is set once the step has begun."""
    began = threading.Event()

    def step():
        with turn:
            began.set()

    threading.Thread(target=step, daemon=True).start()
    return began


@pytest.fixture
def turns(clock):
    devices = Devices()
    flooded, quiet = Turn(devices), Turn(devices)
    with flooded:
        clock.now += 5
    return flooded, quiet


def test_a_quiet_model_never_waits_for_a_flooded_one(turns):
    flooded, quiet = turns
    with flooded:
        assert begins_step(quiet).wait(10)


def test_a_flooded_model_begins_no_step_during_a_quiet_one(turns):
    flooded, quiet = turns
    with quiet:
        assert not (began := begins_step(flooded)).wait(0.1)
    assert began.wait(10)


def test_a_long_step_holds_a_flooded_model_up_for_under_half_a_second(turns, clock):
    flooded, quiet = turns
    with quiet:
        clock.now += 0.45
        assert begins_step(flooded).wait(10)
