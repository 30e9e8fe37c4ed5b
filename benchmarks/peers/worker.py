"""Serve the functions of a script over stdin and stdout, one JSON message a line."""

import importlib
import json
import os
import runpy
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np

# Whatever a library prints goes to stderr, so that it cannot pass for a message.
channel = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
waits = []


def send(**message):
    print(json.dumps(message, default=lambda array: array.tolist()), file=channel, flush=True)


def call_back(name, X):
    start = time.process_time()
    send(call=name, X=X)
    values = np.array(json.loads(sys.stdin.readline()))
    waits.append(time.process_time() - start)
    return values


def megabytes(field):
    """The resident memory of this process, where Linux tells it."""
    status = Path("/proc/self/status")
    return int(status.read_text().split(f"{field}:")[1].split()[0]) / 1024 if status.exists() else 0


def measured(work, runs=20):
    """The answer of ``work()``, its least CPU time in a few runs, and the memory that it added."""
    before, times = megabytes("VmRSS"), []
    while not times or (len(times) < runs and sum(times) < 2.5):
        start = time.process_time() - sum(waits)
        answer = work()
        times.append(time.process_time() - sum(waits) - start)
        if len(times) == 1:
            peak = megabytes("VmHWM") - before
    return answer | {"seconds": min(times), "megabytes": peak}


def once(name, **arguments):
    """Time one run of any task, without the cost of its calls back."""
    return measured(partial(tasks[name], **arguments), runs=1)


def load(module):
    return {"module": importlib.import_module(module).__name__}


tasks = runpy.run_path(sys.argv[1]) | {"once": once, "load": load}
while line := sys.stdin.readline():
    request = json.loads(line)
    functions = {name: partial(call_back, name) for name in request["functions"]}
    try:
        answer = tasks[request["task"]](**request["arguments"], **functions)
        send(answer=measured(answer) if callable(answer) else answer)
    except Exception:  # raised again by the caller
        send(error=traceback.format_exc())
