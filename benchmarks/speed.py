"""Speed and peak memory beside the peers, and error against time. It takes about seven minutes.

python benchmarks/speed.py [--plot speed.png]

The first run also installs the peers. Each figure comes from a fresh process on one thread. A time
is the least CPU time in a few runs; memory is the peak that the work adds to its process.
"""

import argparse
import os
import sys

import matplotlib.pyplot as plt
import numpy as np
from peers import Peer
from peers.pn_torch_tasks import SMOOTH, peak, unit_cube

from pn_torch.measures.lattice import generator

LENGTHSCALE = 0.2


def run(peer, task, /, **arguments):
    print(f"{peer}: {task}", file=sys.stderr)
    with Peer(peer) as process:
        return process(task, **arguments)


def same(ours, theirs, key, tolerance):
    """Say how far two answers differ, relative to the largest entry, or stop if it is too far."""
    a, b = np.array(ours[key]), np.array(theirs[key])
    difference = abs(a - b).max() / abs(b).max()
    if not difference <= tolerance:
        sys.exit(f"The answers differ: {key} by {difference:.1e}.")
    return f"{key} within {max(difference, 1e-16):.0e}"


def row(work, ours, name, theirs, target, check, met=True):
    """A line of the table. ``target`` is the most that our time may be, over theirs."""
    ratio = ours["seconds"] / theirs["seconds"]

    def words(r):
        return f"{float(f'{1 / r:.3g}'):g}x faster" if r < 1 else f"{r:.3g}x the time"

    def cost(side):
        return f"{side['seconds']:.3g} s, {side['megabytes']:.0f} MB"

    goal = "" if target is None else "no slower" if target == 1 else words(target)
    verdict = goal and ("yes" if met and ratio <= target else "**no**")
    cells = work, cost(ours), f"{name}: {cost(theirs)}", words(ratio), goal, check, verdict
    return f"| {' | '.join(cells)} |"


def designs():
    problem = {"n": 128, "dim": 3, "lengthscale": LENGTHSCALE}
    emukit = run("emukit", "greedy", **problem)
    greedy, joint = (run("pn_torch", "design", **problem, sequential=s) for s in (True, False))
    share, gain = greedy["variance"] / emukit["variance"], emukit["variance"] / joint["variance"]
    check = f"variance {share:.2f} of its (target: 1.1)"
    yield row("128 nodes one at a time, 3-D", greedy, "Emukit", emukit, 1 / 80, check, share <= 1.1)
    check = f"variance {gain:.0f}x lower (target: 35x)"
    yield row("The same 128 nodes together", joint, "Emukit, greedy", emukit, 1, check, gain >= 35)


def defaults():
    for n, dim in ((64, 5), (128, 10), (128, 30)):
        ours, theirs = (run("pn_torch", task, n=n, dim=dim) for task in ("table", "single_task"))
        work = f"`integrate_data`, {n} points in {dim} inputs"
        yield row(work, ours, "`SingleTaskGP` fit", theirs, 2, "")
    five, ten, hundred = (run("pn_torch", "adaptive", dim=dim) for dim in (5, 10, 100))
    loop = run("emukit", "once", name="integrate", f=peak(5), dim=5, budget=64, seed=0)
    yield row("`integrate`, 64 evaluations in 5 inputs", five, "Emukit's loop", loop, 1 / 2, "")
    yield row("The same in 100 inputs", hundred, "10 inputs", ten, 10, "")


def integrals():
    X, work = unit_cube(3).sample(2048, 0, "sobol"), "Integral from 2,048 nodes"
    problem = {"X": X, "y": X.sum(-1).sin(), "lengthscale": LENGTHSCALE}
    ours = run("pn_torch", "integral", **problem)
    floor = run("pn_torch", "cholesky", X=X, lengthscale=LENGTHSCALE)
    yield row(work, ours, "bare Cholesky", floor, 2, "")
    for name in ("ProbNum", "Emukit"):
        theirs = run(name.lower(), "integral", **problem)
        # They add a larger jitter.
        yield row(work, ours, name, theirs, 1, same(ours, theirs, "mean", 1e-5))


def acquisitions():
    X, candidates = unit_cube(3).sample(256, 0, "sobol"), unit_cube(3).sample(1024, 1)
    ours, emukit = (
        run(peer, "acquisition", X=X, candidates=candidates, lengthscale=LENGTHSCALE)
        for peer in ("pn_torch", "emukit")
    )
    check = ", ".join(same(ours, emukit, key, 1e-2) for key in ("share", "gradient"))
    work = "Acquisition and gradient, 1,024 candidates, 256 nodes"
    yield row(work, ours, "Emukit", emukit, 1 / 3, check)


def outputs():
    ours, floor = (
        run("pn_torch", task, n=256, outputs=1000, lengthscale=LENGTHSCALE)
        for task in ("kronecker", "kronecker_floor")
    )
    work, name = "256 nodes x 1,000 outputs, fixed B", "two Cholesky factors and solves"
    yield row(work, ours, name, floor, 1.5, same(ours, floor, "mean", 1e-6))


def lattices():
    ours, shift = run("pn_torch", "lattice", n=2**20, dim=4), unit_cube(4).sample(1, 0, "lattice")
    theirs = run("fastgps", "lattice", n=2**20, generator=generator(4), shift=shift[0])
    work = "2²⁰ lattice nodes, 4-D, fixed kernel"
    yield row(work, ours, "fastgps", theirs, 1 / 5, same(ours, theirs, "mean", 1e-10))
    small, large = (run("pn_torch", "once", name="default", budget=2**k) for k in (16, 20))
    errors = [error(small), error(large)]
    check = "errors {:.0e} and {:.0e} (target: 1e-8)".format(*errors)
    work = "Default `integrate`, 2²⁰ evaluations"
    yield row(work, large, "2¹⁶ evaluations", small, 30, check, max(errors) < 1e-8)


def imports():
    def load(module):
        with Peer("pn_torch", script=os.devnull) as process:
            return process("once", name="load", module=module)

    def fastest(*modules):
        runs = [[load(module) for module in modules] for _ in range(3)]
        return [min(side, key=lambda found: found["seconds"]) for side in zip(*runs)]

    ours, botorch = fastest("pn_torch.quadrature", "botorch.fit")
    yield row("Loading `pn.integrate`", ours, "`import botorch.fit`", botorch, None, "")


def error(answer):
    return max(abs(answer["mean"] / SMOOTH.integral - 1), 1e-16)


def curve(peer, task, powers, **arguments):
    """Budgets, CPU times and errors: geometric means over as many of five seeds as take 2 s."""
    points = []
    with Peer(peer) as process:
        process(task, budget=16, seed=0, **arguments)  # loads what is imported late
        for budget in (2**k for k in powers):
            runs = []
            while len(runs) < 5 and sum(seconds for seconds, _ in runs) < 2:
                found = process("once", name=task, budget=budget, seed=len(runs), **arguments)
                runs.append((found["seconds"], error(found)))
            points.append([budget, *np.exp(np.log(runs).mean(0))])
    return np.transpose(points)


def plot(path):
    problem = {"f": SMOOTH, "dim": 4}
    curves = {
        "pn_torch": curve("pn_torch", "default", (4, 6, 8, 12, 16, 20)),
        "Emukit, Sobol nodes": curve("emukit", "integrate_sobol", (4, 6, 8), **problem),
        "ProbNum": curve("probnum", "integrate", (4, 6, 8), **problem),
        "fastgps": curve("fastgps", "integrate_lattice", (6, 10, 14), **problem),
        "QMCPy, Bayesian lattice": curve("qmcpy", "integrate", (6, 10, 13, 16), **problem),
        "Sobol mean": curve("pn_torch", "sobol", (4, 8, 12, 16, 20)),
    }
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for label, (budgets, seconds, errors) in curves.items():
        for ax, x in zip(axes, (seconds, budgets)):
            ax.loglog(x, errors, "o-", ms=4, lw=2.5 if label == "pn_torch" else 1, label=label)
    axes[0].set(xlabel="CPU seconds, with an integrand that is free", ylabel="Relative error")
    axes[1].set(xlabel="Evaluations")
    axes[1].legend(frameon=False, fontsize="small", loc="lower left")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save error against time")
    options = parser.parse_args()
    path = options.plot
    os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")})
    os.environ["PYTHONWARNINGS"] = "ignore"
    parts = defaults, designs, integrals, acquisitions, outputs, lattices, imports
    lines = [line for part in parts for line in part()]
    print(
        "| Work | pn_torch | Against | Ratio | Target | Answers | Met |",
        "| --- " * 7 + "|",
        sep="\n",
    )
    print(*lines, sep="\n", flush=True)
    if path:
        plot(path)
