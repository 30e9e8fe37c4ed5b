"""Run other libraries beside pn_torch, each in an environment of its own.

A peer is installed on first use, under ``benchmarks/.peers/`` or the folder that the environment
variable ``PN_PEERS`` names. Its tasks are the functions of a script, by default
``<name>_tasks.py`` in this folder, which runs in one long-lived process::

    with Peer("emukit") as emukit:
        answer = emukit("integrate_sobol", f=problem, dim=2, budget=64, seed=0)

Arguments and answers travel as JSON. An argument that is a function stays here: the task gets a
stand-in from NumPy arrays to NumPy arrays, and the function gets float64 tensors. A task that
returns a function is timed: its dictionary comes back with ``seconds`` and ``megabytes``.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import torch
from filelock import FileLock

HERE = Path(__file__).parent
ENVIRONMENTS = Path(os.environ.get("PN_PEERS") or HERE.parent / ".peers")

#: One ``pip install`` for each string. Torch comes first so that its version is ours.
REQUIREMENTS = {
    "emukit": ["emukit==0.5.1 GPy==1.13.2"],
    "probnum": ["probnum==0.1.25 numpy==1.26.* scipy==1.11.*"],
    "fastgps": ["torch==2.13.0", "fastgps==1.1.*"],
    "openturns": ["openturns==1.28.* numpy"],
    "qmcpy": ["qmcpy==2.4.*"],
    "pyvbmc": ["pyvbmc==1.5.*"],
}


class PeerError(RuntimeError):
    """A task raised an exception, or its process ended."""


def install(name):
    """The Python of the peer's environment, which is built unless it is up to date."""
    folder, wanted = ENVIRONMENTS / name, json.dumps(REQUIREMENTS[name])
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    stamp = folder / "requirements.json"
    ENVIRONMENTS.mkdir(parents=True, exist_ok=True)
    with FileLock(ENVIRONMENTS / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {name} in {folder}", file=sys.stderr)
            venv.create(folder, clear=True, with_pip=True)
            for step in REQUIREMENTS[name]:
                pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
                subprocess.run([*pip, *step.split()], check=True)
            stamp.write_text(wanted)
    return python


class Peer:
    """A process that runs the functions of ``script`` in the environment of the peer ``name``.

    The name ``"pn_torch"`` stands for the present environment. A ``path`` is searched for modules
    before that environment, so another checkout can take the place of this one.
    """

    def __init__(self, name, script=None, path=None):
        python = sys.executable if name == "pn_torch" else install(name)
        command = [python, HERE / "worker.py", script or HERE / f"{name}_tasks.py"]
        self.name = name
        env = path and os.environ | {"PYTHONPATH": str(Path(path).resolve())}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )

    def __call__(self, task, **arguments):
        """The value of ``task(**arguments)``, with arrays as lists."""
        functions = {key: value for key, value in arguments.items() if callable(value)}
        data = {key: value for key, value in arguments.items() if key not in functions}
        self._send({"task": task, "arguments": data, "functions": list(functions)})
        for line in self.process.stdout:
            message = json.loads(line)
            if "error" in message:
                raise PeerError(f"{self.name}: {message['error']}")
            if "answer" in message:
                return message["answer"]
            X = torch.tensor(message["X"], dtype=torch.float64)
            self._send(functions[message["call"]](X))
        raise PeerError(f"{self.name} ended with status {self.process.wait()}.")

    def _send(self, message):
        line = json.dumps(message, default=lambda array: array.tolist())
        print(line, file=self.process.stdin, flush=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()
