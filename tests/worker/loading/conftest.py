import pytest

from tensorq_broker.queue.keys import Keys
from tensorq_broker.queue.rollouts import ShadowTurn, Verdicts
from tensorq_broker.transport.address import parse_address
from tensorq_broker.transport.link import Link
from tensorq_worker.loading.lineups import LineupLoader
from tensorq_worker.loading.vetting import Vetting


class Looks:
    """A worker's looks at one model's folder."""

    def __init__(self, versions, link, keys):
        self._loader = LineupLoader(versions, Vetting(Verdicts(link, keys)))
        self._turn = ShadowTurn(link, keys, "worker")

    def first(self):
        self.lineup = self._loader.first()
        return self.lineup.serving

    def better(self):
        """The version that takes over, if one does."""
        before, self.lineup = self.lineup, self._loader.next(self.lineup, self._turn, True)
        return None if self.lineup.serving is before.serving else self.lineup.serving


@pytest.fixture
def looks(server, namespace):
    with Link(parse_address(server.url)) as link:
        yield lambda versions: Looks(versions, link, Keys(namespace, "m"))
