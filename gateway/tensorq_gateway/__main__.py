"""One of the processes that `supervisor.children` starts."""

import json
import sys

from . import process
from .settings import Settings

settings = Settings(**json.loads(sys.stdin.readline()))
process.run(settings, lambda: print("ready", flush=True), parent=sys.stdin.fileno())
