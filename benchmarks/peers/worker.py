"""Serve the functions of a script over stdin and stdout, one JSON message a line."""

import json
import os
import runpy
import sys
import traceback
from functools import partial

import numpy as np

# Whatever a library prints goes to stderr, so that it cannot pass for a message.
channel = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def send(**message):
    print(json.dumps(message, default=lambda array: array.tolist()), file=channel, flush=True)


def call_back(name, X):
    send(call=name, X=X)
    return np.array(json.loads(sys.stdin.readline()))


tasks = runpy.run_path(sys.argv[1])
while line := sys.stdin.readline():
    request = json.loads(line)
    functions = {name: partial(call_back, name) for name in request["functions"]}
    try:
        send(answer=tasks[request["task"]](**request["arguments"], **functions))
    except Exception:  # raised again by the caller
        send(error=traceback.format_exc())
