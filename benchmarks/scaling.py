"""The time of every entry point and question, at its usual size and at ten times each factor.

python benchmarks/scaling.py [--only integrate Quantile] [--factors inputs] [--cache times.json]
python benchmarks/scaling.py --against OTHER_CHECKOUT [--suites plain] [--seed 7]

Each cell is one run, in CPU seconds on one thread, and is stopped at --limit. The floor is one fit
of a stock SingleTaskGP at the usual size. A cache keeps the cells, and those that --only names are
run again. With --against it only compares default runs with those of another checkout.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch import ExactMarginalLogLikelihood
from peers import Peer

import pn_torch as pn

Q = pn.quantities


class Size(NamedTuple):
    inputs: int = 5
    outputs: int = 1
    budget: int = 64

    @property
    def cube(self):
        return pn.Uniform([0] * self.inputs, 1)

    def f(self, X):
        """Smooth outputs, none of which follows from the others, in inputs of falling weight."""
        random, d = np.random.default_rng(0), X.shape[-1]
        a, c = X.new_tensor(random.random((self.outputs, 2, d))).unbind(1)
        a = (1 + a) / torch.arange(1, d + 1)
        return (X @ a.mT).sin() + 1 / (1 + (a * (X.unsqueeze(-2) - c)).square().sum(-1))

    def noisy(self, X):
        noise = np.random.default_rng(len(X)).normal(size=(len(X), self.outputs))
        return self.f(X) + 0.05 * X.new_tensor(noise)

    def failing(self, X):
        return self.f(X).where(X[:, :2].sum(-1, keepdim=True) < 1.5, torch.nan)

    def table(self):
        return (X := self.cube.sample(self.budget, 0)), self.f(X)


USUAL, SMALL = Size(), Size(budget=32)


def stock(size):
    model = SingleTaskGP(*size.table())
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))


@cache
def integral(size, f="f", **options):
    return pn.integrate(getattr(size, f), size.cube, size.budget, progress=False, **options)


def from_table(size):
    return pn.integrate_data(*size.table(), size.cube)


def from_model(size):
    return pn.integrate_model(pn.FunctionalGP(*size.table()), size.cube)


def propagate(size):
    pn.propagate(size.f, size.cube, Q.Quantile(0.9), size.budget, progress=False)


def study(size):
    own = pn.Study(size.cube, size.budget)
    while trials := own.ask(1):
        own.tell(trials[0].id, size.f(trials[0].x[None])[0])
    own.result()


def fidelities(size):
    levels = [lambda X: size.f(0.9 * X), size.f]
    pn.integrate_multi_fidelity(levels, size.cube, [0.25, 1], size.budget, progress=False)


def related(size):
    def f(X, T):
        return size._replace(outputs=1).f(torch.cat([T, X], -1))[:, 0]

    rows = torch.linspace(0, 1, size.outputs, dtype=torch.float64)
    pn.integrate_related(f, size.cube, rows, size.budget, progress=False)


def evidence(size):
    def log_likelihood(X):
        return -20 * (X - 0.4).square().sum(-1) + size.f(X)[:, 0]

    pn.log_evidence(log_likelihood, size.cube, size.budget, progress=False)


def pde(size):
    laplacian = pn.operators.Laplacian()
    pn.solve_pde(-laplacian, lambda X: size.f(X)[:, 0], size.cube, pn.Dirichlet(0), size.budget)


def maximize(size):
    pn.maximize(size.f, [[0], [1]], size.cube, budget=size.budget, progress=False)


def reloaded(result, X):
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "result"))
        pn.load(path).predict(X[:1])


def entry(work, size=USUAL, factors=Size._fields):
    """A row: what makes the work for a size, the usual size, and the factors that it has."""
    return lambda size: partial(work, size), size, factors


def question(ask, fit=integral, size=USUAL, factors=Size._fields):
    """The same for ``ask(result, X)`` at 1,000 points, without what only a first question pays."""

    def prepare(size):
        result, X = fit(size), size.cube.sample(1000, 1)
        result.predict(X[:1])
        return partial(ask, result, X)

    return prepare, size, factors


def estimate(quantity, *arguments):
    return question(lambda result, _: result.estimate(quantity, progress=False), *arguments)


NOISY, FAILING = partial(integral, f="noisy", learn_noise=True), partial(integral, f="failing")
FAILING, GRADIENTS = partial(FAILING, catch=ArithmeticError), partial(integral, gradients=True)
ONE_OUTPUT = "inputs", "budget"

ROWS = {
    "SingleTaskGP": entry(stock, factors=()),
    "integrate": entry(integral),
    "integrate, gradients": entry(GRADIENTS, Size(budget=16)),
    "integrate, learn_noise": entry(NOISY, SMALL),
    "integrate, failures": entry(FAILING, SMALL),
    "integrate_data": entry(from_table),
    "integrate_model": entry(from_model),
    "Study": entry(study, SMALL),
    "propagate": entry(propagate, Size(3, 1, 32)),
    "integrate_multi_fidelity": entry(fidelities, Size(3, 1, 32)),
    "integrate_related": entry(related, Size(3, 20, 32)),
    "log_evidence": entry(evidence, Size(2, 1, 24), ONE_OUTPUT),
    "solve_pde": entry(pde, Size(2, 1, 32), ["budget"]),
    "maximize": entry(maximize, Size(1, 1, 16), ONE_OUTPUT),
    "save, load": question(reloaded),
    "predict": question(lambda result, X: result.predict(X)),
    "paths": question(lambda result, X: result.paths(X, 64)),
    "model": question(lambda result, X: result.model.posterior(X[:, None]).variance),
    "directions": question(lambda result, _: result.directions()),
    "summary": question(lambda result, _: str(result.summary())),
    "StdDev": estimate(Q.StdDev()),
    "Quantile": estimate(Q.Quantile(0.9)),
    "Probability": estimate(Q.Probability(above=1.7)),
    "ExpectedShortfall": estimate(Q.ExpectedShortfall(0.9)),
    "SobolIndices, total": estimate(Q.SobolIndices()),
    "SobolIndices, second": estimate(Q.SobolIndices("second")),
    "Quantile, gradients": estimate(Q.Quantile(0.9), GRADIENTS, Size(budget=16)),
    "Quantile, with_noise": estimate(Q.Quantile(0.9, with_noise=True), NOISY, SMALL),
    "Quantile, given_success": estimate(Q.Quantile(0.9, given_success=True), FAILING, SMALL),
}

#: For the comparison with another checkout: the numbers of inputs, and the problems in each.
SUITES = {
    "plain": (
        (1, 2, 3, 5, 10, 20),
        [{"shape": shape} for shape in ("wave", "product", "kink") * 2],
    ),
    "mixed": (
        (2, 5, 10),
        [
            {"shape": shape, "law": law}
            for shape in ("smooth", "kink", "peak", "pole")
            for law in ("box", "gaussian", "scipy")
        ],
    ),
}


class OutOfTime(BaseException):
    """Not an ``Exception``, which a study could take for a run that failed."""


def seconds(work, limit):
    """The CPU time of ``work()``, and its value; infinite at the ``limit``."""

    def stop(*_):
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, limit)
    start = time.process_time()
    try:
        value = work()
    except OutOfTime:
        return np.inf, None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return time.process_time() - start, value


def cell(name, factor, limit):
    prepare, size, _ = ROWS[name]
    size = size if factor == "usual" else size._replace(**{factor: 10 * getattr(size, factor)})
    _, work = seconds(partial(prepare, size), 2 * limit)
    return seconds(work, limit)[0] if work else np.nan


def table(times, limit):
    def ratio(own, base):
        return "" if own is None else f"{'over ' * (own > limit)}{min(own, limit) / base:.1f}"

    yield "| Call | Usual size | Seconds | Over the floor | 10x inputs | 10x outputs | 10x budget |"
    yield "| --- " * 7 + "|"
    for name, (_, size, _) in ROWS.items():
        if usual := (own := times.get(name, {})).get("usual"):
            cells = [", ".join(map(str, size)), f"{usual:.2g}"]
            cells.append(ratio(usual, times["SingleTaskGP"]["usual"]))
            cells += [ratio(own.get(factor), usual) for factor in Size._fields]
            yield f"| {' | '.join([name, *cells])} |"


def against(path, suites, seed):
    """Default runs here and in the checkout at ``path``, in turns, each on a new problem."""
    os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")})
    with Peer("pn_torch") as ours, Peer("pn_torch", path=path) as theirs:
        if not Path(theirs("location")).is_relative_to(Path(path).resolve()):
            sys.exit(f"{path} holds no pn_torch.")
        for side in (ours, theirs):
            side("default", budget=16, seed=0)  # loads what is imported late
        yield "| Problems | Inputs | Seconds a run | In the other checkout | Ratio |"
        yield "| --- " * 5 + "|"
        for name, dim in [(own, dim) for own in suites for dim in SUITES[own][0]]:
            times = []
            for i, problem in enumerate(SUITES[name][1]):
                case = {"name": name, "dim": dim, "seed": 1000 * seed + 20 * dim + i, **problem}
                times.append([side("once", **case)["seconds"] for side in (ours, theirs)])
            here, there = np.mean(times, 0)
            yield f"| {name} | {dim} | {here:.2f} | {there:.2f} | {here / there:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help="the rows to run")
    parser.add_argument("--factors", nargs="+", default=["usual", *Size._fields])
    parser.add_argument("--limit", type=float, default=20, help="the most seconds for a cell")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the cells")
    parser.add_argument("--against", help="another checkout, with which to compare default runs")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--seed", type=int, default=7, help="draws the problems of that comparison")
    options = parser.parse_args()
    if options.against:
        return print(*against(options.against, options.suites, options.seed), sep="\n")
    torch.set_num_threads(1)
    kept = options.cache and options.cache.exists()
    times = json.loads(options.cache.read_text()) if kept else {}
    stock(small := Size(2, 1, 16))  # loads what is imported late
    str(integral(small).summary())
    for name in dict.fromkeys(["SingleTaskGP", *(options.only or ROWS)]):
        own = times.setdefault(name, {})
        for factor in ("usual", *ROWS[name][2]):
            if factor in options.factors and (options.only or factor not in own):
                own[factor] = cell(name, factor, options.limit)
                if options.cache:
                    options.cache.write_text(json.dumps(times))
    print(*table(times, options.limit), sep="\n")


if __name__ == "__main__":
    main()
