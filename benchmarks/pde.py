"""The accuracy and honesty of ``solve_pde``, and what designed nodes gain.

Run ``python -m benchmarks.pde [suite] [nodes] [convergence] [generated] [added] [speed]``; by
default all six.
"""

import argparse
import statistics
import time
from functools import cache

import torch
from gpytorch.kernels import RBFKernel, RBFKernelGrad

import pn_torch as pn
from benchmarks.problems.pdes import HARD, LOCAL, PROBLEMS, SMOOTH
from benchmarks.problems.random_pdes import KINDS, generate
from pn_torch.embeddings import covariance

SIZES = {1: (24, 2), 2: (100, 40), 3: (216, 150)}


@cache
def truth(name):
    X = PROBLEMS[name].domain.sample(512, seed=12345, method="sobol")
    return X, PROBLEMS[name].solution(X)


@torch.no_grad()
def measured(model, X, exact):
    """The largest error, the RMS error and half-width over the solution's spread, the coverage."""
    belief = model.predict(X)
    error, width = (belief.mean[:, 0] - exact).abs(), 1.96 * belief.stddev[:, 0]
    relative = (
        values.square().mean().sqrt().item() / exact.std().item() for values in (error, width)
    )
    return error.max().item(), *relative, (error <= width).double().mean().item()


@cache
def score(name, nodes, seed, size=None):
    """What :func:`measured` gives, and the seconds."""
    problem, start = PROBLEMS[name], time.process_time()
    size = size or SIZES[problem.domain.dim]
    model = pn.solve_pde(*problem.arguments, *size, nodes=nodes, seed=seed)
    seconds = time.process_time() - start
    return *measured(model, *truth(name)), seconds


def generated(seed, indices=range(56), kinds=KINDS):
    """Seed 0 was used in development. The docs report seed 2."""
    print(f"{'':44} max error  rel. RMS  rel. band  covered  seconds")
    rows = []
    for index in indices:
        name, problem, options = generate(seed, index, kinds)
        start = time.process_time()
        try:
            model = pn.solve_pde(*problem.arguments, **options, seed=seed)
        except ValueError as error:
            print(f"{index:2} {name:41} refused: {error}")
            continue
        seconds = time.process_time() - start
        X = problem.domain.sample(512, seed=12345, method="sobol")
        rows.append(row := measured(model, X, problem.solution(X)))
        line = "{:9.1e} {:9.1e} {:10.1e} {:8.1%} {:8.1f}".format(*row, seconds)
        print(f"{index:2} {name:41}", line, flush=True)
    _, errors, widths, covered = zip(*rows)
    print(
        f"{len(indices) - len(rows)} of {len(indices)} refused; coverage {min(covered):.1%} at "
        f"least and {statistics.mean(covered):.1%} on average; median band over error "
        f"{statistics.median(w / e for w, e in zip(widths, errors)):.0f}"
    )


def added(seed, names=LOCAL):
    print(f"{'rel. RMS':22} nodes     fixed     added  ratio  covered")
    for name in names:
        problem, X = LOCAL[name], LOCAL[name].domain.sample(1024, seed=12345, method="sobol")
        first, most = {1: (24, 64), 2: (60, 240)}[problem.domain.dim]
        grown = pn.solve_pde(*problem.arguments, first, rtol=0, max_nodes=most, seed=seed)
        # The fixed nodes are shared between the inside and the sides as the default does.
        sides = len(grown.boundary) if problem.domain.dim == 1 else 4 * round(most**0.5 - 2)
        fixed = pn.solve_pde(*problem.arguments, most - sides, sides, seed=seed)
        a, b = (measured(model, X, problem.solution(X)) for model in (fixed, grown))
        print(f"{name:22} {most:5} {a[1]:9.1e} {b[1]:9.1e} {a[1] / b[1]:6.0f} {b[3]:8.1%}")


def suite(seed):
    print(f"{'':18} max error  rel. RMS  rel. band  covered  seconds")
    for name in PROBLEMS:
        line = "{:9.1e} {:9.1e} {:10.1e} {:8.1%} {:8.1f}".format(*score(name, "optimal", seed))
        print(f"{name:18} {line}", flush=True)


def nodes(seed):
    print(f"{'':18} rel. RMS (geometric mean)  band / error (median)  least and mean coverage")
    for title, group in (("smooth", SMOOTH), ("hard", HARD)):
        for method in ("optimal", "grid", "sobol"):
            _, errors, widths, covered, _ = zip(*(score(name, method, seed) for name in group))
            ratio = statistics.median(w / e for w, e in zip(widths, errors))
            short = [name for name, share in zip(group, covered) if share < 0.9]
            print(
                f"{title:8} {method:9} {statistics.geometric_mean(errors):25.1e} {ratio:22.0f}"
                f"{min(covered):13.1%} {statistics.mean(covered):8.1%}  {', '.join(short)}",
                flush=True,
            )


def convergence(seed):
    sizes = [(k * k, 4 * k) for k in (4, 6, 10, 14)]
    print(f"{'max error, covered':18}", *(f"{f'{n} + {m}':>14}" for n, m in sizes))
    for name in ("sine", "heat", "fast heat", "variable, Neumann", "disc source"):
        scores = (score(name, "optimal", seed, size) for size in sizes)
        print(f"{name:18}", *(f"{s[0]:9.1e} {s[3]:4.0%}" for s in scores), flush=True)


@torch.no_grad()
def speed(seed):
    def seconds(work):
        def once():
            start = time.process_time()
            work()
            return time.process_time() - start

        return min(once() for _ in range(5))

    X = pn.Uniform([0] * 3, [1] * 3).sample(400, seed)
    kernel, peer = RBFKernel().double(), RBFKernelGrad().double()
    both = pn.Functional.stack(pn.Evaluation(X), pn.operators.Gradient().at(X))
    ratio = seconds(lambda: covariance(kernel, both, both)) / seconds(lambda: peer(X).to_dense())
    print(f"Values and gradients at 400 points in 3-D: {ratio:.2f} x the time of RBFKernelGrad")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (suite, nodes, convergence, generated, added, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {list(parts)}")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.seed)
