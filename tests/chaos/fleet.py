"""Workers of the chaos model, and their history."""

from contextlib import ExitStack

from tests.support.processes import Process

from .history import History


class Fleet(ExitStack):
    def __init__(self, folder, url, namespace="tq"):
        super().__init__()
        self.model = folder / "m"
        self.model.mkdir()
        (self.model / "saved_model.pb").touch()
        self.history = History(folder)
        self._flags = ("--url", url, "--namespace", namespace)

    def launch(self, *flags, **env):
        arguments = ("worker", self.model, *self._flags, *flags)
        env = {"HISTORY": self.history.folder, **env}
        return self.enter_context(Process.module("tests.chaos.worker", *arguments, env=env))

    def worker(self, *flags, **env):
        return self.launch(*flags, **env).ready()
