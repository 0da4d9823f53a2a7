"""A reader of completions, which notes what it is given. SIGUSR1 makes it die holding a notice.

python -m tests.chaos.reader URL HISTORY LEASE
"""

import os
import signal
import sys

import tensorq

from . import history as h
from .client import PATIENCE, outcome

url, folder, lease = sys.argv[1:]
history, dooms = h.History(folder), []
signal.signal(signal.SIGUSR1, lambda *_: dooms.append(True))
print("reading", flush=True)
for handle in tensorq.Client(url).completions("m", h.NOTIFY, lease=float(lease)):
    number = int(handle.id)
    if dooms:
        history.add("dropped", numbers=[number])
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        result = handle.result(PATIENCE)
    except tensorq.TensorqError as error:
        result = error
    history.add("outcome", outcomes=[outcome(number, result)])
    history.add("delivered", numbers=[number])
