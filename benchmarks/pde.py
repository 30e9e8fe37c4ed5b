"""The accuracy and honesty of ``solve_pde``, and what designed nodes gain.

Run ``python -m benchmarks.pde [suite] [nodes] [convergence] [speed]``; by default all four.
"""

import argparse
import statistics
import time
from functools import cache

import torch
from gpytorch.kernels import RBFKernel, RBFKernelGrad

import pn_torch as pn
from benchmarks.pde_problems import HARD, PROBLEMS, SMOOTH
from pn_torch.embeddings import covariance

SIZES = {1: (24, 2), 2: (100, 40), 3: (216, 150)}


@cache
def truth(name):
    X = PROBLEMS[name].domain.sample(512, seed=12345, method="sobol")
    return X, PROBLEMS[name].solution(X)


@cache
@torch.no_grad()
def score(name, nodes, seed, size=None):
    """The largest error, the RMS error and half-width over the solution's spread, the coverage."""
    problem, (X, exact), start = PROBLEMS[name], truth(name), time.process_time()
    size = size or SIZES[problem.domain.dim]
    model = pn.solve_pde(*problem.arguments, *size, nodes=nodes, seed=seed)
    seconds, belief = time.process_time() - start, model.posterior_of(pn.Evaluation(X))
    error, width = (belief.mean - exact).abs(), 1.96 * belief.stddev
    relative = (
        values.square().mean().sqrt().item() / exact.std().item() for values in (error, width)
    )
    return error.max().item(), *relative, (error <= width).double().mean().item(), seconds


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
    parts = {part.__name__: part for part in (suite, nodes, convergence, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {list(parts)}")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.seed)
