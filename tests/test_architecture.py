"""The way that docs/architecture.md gives for a request is the one that it takes."""

import re
import sys
import threading
from pathlib import Path

from tests.support.models import row, value
from tests.support.servers import ROOT


def test_a_predict_passes_through_every_function_that_is_listed(serve, client):
    called = set()

    def note(frame, *_):
        called.add((frame.f_code.co_filename, frame.f_code.co_name))

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        running = serve()
        assert value(client.predict("m", row(1))) == 3
        running.stop()
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    page = (ROOT / "docs/architecture.md").read_text()
    stages = re.findall(r"^\| \d+ \|[^|]+\| `(\S+)` \|(.*?)\|", page, re.MULTILINE)
    listed = {(ROOT / file, name) for file, names in stages for name in re.findall(r"\w+", names)}
    assert listed
    assert listed <= {(Path(file), name) for file, name in called}
    assert all((ROOT / file).is_file() for file, _ in stages)
