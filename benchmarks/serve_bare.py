"""The model alone. For each line "ROWS SECONDS" it prints "ROWS_PER_SECOND P50 CPU_PER_ROW"."""

import sys
import time

import numpy as np

from .models import WORKLOADS, load_bare

workload = WORKLOADS[sys.argv[1]]
model = load_bare(workload.path)
pool = workload.inputs
for line in sys.stdin:
    rows, seconds = int(line.split()[0]), float(line.split()[1])
    model(pool[:rows])
    marks, cpu = [time.perf_counter()], time.process_time()
    while marks[-1] - marks[0] < seconds:
        model(pool[:rows])
        marks.append(time.perf_counter())
    steps, cpu = np.diff(marks), time.process_time() - cpu
    print(rows / steps.mean(), np.median(steps), cpu / len(steps) / rows, flush=True)
