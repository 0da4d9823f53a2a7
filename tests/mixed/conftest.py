"""The first release of format 1, in processes of its own, as in a rolling deploy."""

import json
import sys
from contextlib import ExitStack

import pytest

from tests.support.processes import Process
from tests.support.servers import ROOT

RELEASED = ROOT / ".tools/released"
_PREAMBLE = """
import json, sys, numpy as np, tensorq
assert "released" in tensorq.__file__
client = tensorq.Client(sys.argv[1], namespace=sys.argv[2])
"""


class Released(ExitStack):
    def __init__(self, url, namespace, fleet):
        super().__init__()
        self._where, self._fleet = (url, namespace), fleet
        self._flags = ("--url", url, "--namespace", namespace)

    def worker(self, *flags, **env):
        """It serves the fault runs' model, and writes to the fleet's history."""
        arguments = ("-m", "tests.chaos.worker", "worker", self._fleet.model, *self._flags, *flags)
        return self._start(*arguments, HISTORY=self._fleet.history.folder, **env).ready()

    def command(self, *arguments):
        return self._start("-m", "tensorq_cli", *arguments, *self._flags)

    def sdk(self, program):
        """Run a program that has `client`, and return the value of its `answer`."""
        process = self._start(
            "-c", f"{_PREAMBLE}{program}\nprint(json.dumps(answer))", *self._where
        )
        assert process.exit_code() == 0, process.log
        return json.loads(process.log)

    def _start(self, *arguments, **env):
        env["PYTHONPATH"] = RELEASED / "site"
        return self.enter_context(Process(sys.executable, *arguments, env=env, cwd=RELEASED))


@pytest.fixture
def released(server, namespace, fleet):
    if not (RELEASED / "site").is_dir():
        pytest.skip("the released commit is not installed; `make mixed` does that")
    with Released(server.url, namespace, fleet) as released:
        yield released
