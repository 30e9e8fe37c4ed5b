"""Error, coverage and half-width of the default call, beside Sobol's mean and the peers.

python benchmarks/accuracy.py genz [--peers]   the 95 problems
python benchmarks/accuracy.py held-out         23 other integrands, at budgets from 16 to 256
python benchmarks/accuracy.py tolerance        runs that stop at rtol
python benchmarks/accuracy.py few              random compositions, at budgets from 8 to 32
"""

import argparse
import time
from collections import defaultdict

import numpy as np
from peers import Peer, PeerError
from problems.compositions import composition

import pn_torch as pn
from pn_torch.test_functions import GENZ_FAMILIES, borehole, genz, held_out_suite

PEERS = {
    "ProbNum": ("probnum", "integrate"),
    "fastgps": ("fastgps", "integrate"),
    "QMCPy": ("qmcpy", "integrate"),
    "Emukit on Sobol nodes": ("emukit", "integrate_sobol"),
    "Emukit's loop": ("emukit", "integrate"),
}


def typical(values):
    return np.exp(np.log(np.maximum(values, 1e-12)).mean())


class Table:
    """Rows of runs, each run an estimate and its interval for one problem."""

    def __init__(self):
        self.rows = defaultdict(list)

    def add(self, labels, problem, budget, seed, mean, lower, upper, unit=None, doubt=0):
        """Errors are relative, unless a ``unit`` is given. The truth has the error ``doubt``."""
        truth, unit = problem.integral, unit or abs(problem.integral)
        nodes = (problem.measure.sample(budget, 10 * seed + i, "sobol") for i in range(10))
        sobol = typical([abs(problem(X).mean().item() - truth) / unit for X in nodes])
        covered = lower - 2 * doubt <= truth <= upper + 2 * doubt
        run = max(abs(mean - truth), doubt) / unit, sobol, covered, (upper - lower) / 2 / unit
        for label in labels:
            self.rows[label].append(run)

    def print(self):
        print("| | Runs | Error | Sobol's error | Coverage | Half-width |\n" + "| --- " * 6 + "|")
        for label, runs in self.rows.items():
            error, sobol, covered, width = np.array(runs, float).T
            print(
                f"| {label} | {len(runs)} | {typical(error):.1e} | {typical(sobol):.1e} | "
                f"{covered.mean():.0%} | {typical(width[np.isfinite(width)]):.1e} |"
                + f" {np.isinf(width).sum()} infinite"
                * bool(np.isinf(width).any())
            )


def numbers(result):
    return [value.item() for value in (result.mean, *result.interval())]


def genz_suite(seeds):
    for seed in seeds:
        for problem in [genz(f, d, seed) for f in GENZ_FAMILIES for d in (1, 2, 5)] + [borehole()]:
            yield problem, 32 if problem.measure.dim == 1 else 64, seed


def run_genz(table, seeds, peers):
    seconds = defaultdict(list)
    for problem, budget, seed in genz_suite(seeds):
        start = time.perf_counter()
        result = pn.integrate(problem, problem.measure, budget, seed=seed, progress=False)
        seconds["pn_torch"] += [time.perf_counter() - start] * (problem.measure.dim == 5)
        table.add(
            ["pn_torch", f"pn_torch, {problem.name}"], problem, budget, seed, *numbers(result)
        )
    for label, (name, task) in PEERS.items() if peers else ():
        with Peer(name) as peer:
            for problem, budget, seed in genz_suite(seeds):
                start, dim = time.perf_counter(), problem.measure.dim
                try:
                    on_cube = lambda U, p=problem: p(p.measure.unstandardize(U))  # noqa: E731
                    answer = peer(task, f=on_cube, dim=dim, budget=budget, seed=seed)
                except PeerError as error:
                    print(f"{problem.name} in {dim}-D is left out: {error}")
                    continue
                seconds[label] += [time.perf_counter() - start] * (dim == 5)
                table.add([label], problem, budget, seed, **answer)
    print("Median seconds in 5-D:", {k: round(float(np.median(v)), 2) for k, v in seconds.items()})


def run_held_out(table, seeds, _):
    for budget in (16, 32, 64, 128, 256):
        for seed in seeds:
            for problem in held_out_suite(seed):
                result = pn.integrate(problem, problem.measure, budget, seed=seed, progress=False)
                table.add(["All", f"Budget {budget}"], problem, budget, seed, *numbers(result))


def run_tolerance(table, seeds, _):
    for rtol in (1e-1, 1e-2, 1e-3):
        met = []
        for seed in seeds:
            for problem in held_out_suite(seed) + [problem for problem, *_ in genz_suite([seed])]:
                result = pn.integrate(
                    problem, problem.measure, 128, rtol, seed=seed, progress=False
                )
                if result.converged:
                    met.append(abs(result.mean.item() / problem.integral - 1) <= rtol)
                    table.add([f"rtol {rtol}"], problem, len(result.X), seed, *numbers(result))
        print(f"rtol {rtol}: {len(met)} runs stopped, and {np.mean(met):.0%} of them met it")


def run_few(table, seeds, _):
    """Each seed gives 100 problems. Errors are in standard deviations of the values."""
    for seed in (100 * own + i for own in seeds for i in range(100)):
        problem, stddev, doubt = composition(seed)
        for budget in (8, 12, 16, 24, 32) if stddev else ():
            result = pn.integrate(problem, problem.measure, budget, seed=seed, progress=False)
            labels = ["All", f"Budget {budget}"]
            table.add(labels, problem, budget, seed, *numbers(result), stddev, doubt)


if __name__ == "__main__":
    suites = {"genz": run_genz, "held-out": run_held_out}
    suites |= {"tolerance": run_tolerance, "few": run_few}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--peers", action="store_true")
    arguments, table = parser.parse_args(), Table()
    suites[arguments.suite](table, arguments.seeds, arguments.peers)
    table.print()
