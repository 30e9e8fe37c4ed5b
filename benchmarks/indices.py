"""How often the intervals of Sobol indices hold, for pairs and for random groups.

    python benchmarks/indices.py [--first SEED] [--count N]

The seeds below 1,000 were used in development.
"""

import argparse
import itertools
import math
from collections import defaultdict

import numpy as np
import torch
from problems.labels import Labelled

import pn_torch as pn

Q = pn.quantities


def ishigami(random, outputs=1):
    """Each problem is f, its measure, a budget, and Var E[f | X_u] as a function of the set u."""
    a, b = torch.tensor(random.uniform([[4], [0.05]], [[8], [0.15]], (2, outputs)))
    parts = {(0,): (1 + b * math.pi**4 / 5) ** 2 / 2, (1,): a**2 / 8}
    parts[0, 2] = 8 * b**2 * math.pi**8 / 225

    def f(X):
        x, y, z = X.split(1, -1)
        return x.sin() * (1 + b * z**4) + a * y.sin() ** 2

    def closed(u):
        return sum((v for own, v in parts.items() if u >= set(own)), 0 * a)

    return f, pn.Uniform([-math.pi] * 3, math.pi), 96, closed


def curve(random):
    return ishigami(random, 12)


def g_function(random):
    a = torch.tensor(10 ** random.uniform(-0.5, 1.5, random.integers(3, 7)))

    def f(X):
        return (((4 * X - 2).abs() + a) / (1 + a)).prod(-1)

    return f, pn.Uniform(0 * a, 1), 96, lambda u: (1 + 1 / 3 / (1 + a[[*u]]) ** 2).prod() - 1


def log_normal(random):
    c = torch.tensor(random.uniform(0.05, 0.5, random.integers(3, 9)))
    return (
        lambda X: (X @ c).exp(),
        pn.Gaussian(0 * c, 1),
        48,
        lambda u: c[[*u]].square().sum().expm1(),
    )


def labelled(random):
    while True:
        problem = Labelled(int(random.integers(10**6)))
        if problem.kind != "kink" and 2 < problem.measure.dim < 6 and problem.d < 4:
            break
    rules = [(torch.arange(len(w)).double(), torch.tensor(w)) for w in problem.weights]
    nodes, weights = zip(*rules, *problem.rules())
    values = problem(torch.cartesian_prod(*nodes)).view(*map(len, nodes))

    def averaged(t, dims):
        for i in dims:
            t = (t.movedim(i, -1) @ weights[i]).unsqueeze(i)
        return t

    def closed(u):
        given = averaged(values, set(range(values.ndim)) - u)
        return averaged((given - averaged(given, u)).square(), u).sum()

    return problem, problem.measure, 64, closed


def exact(quantity, closed, d):
    sets, everything = [set(own) for own in quantity.groups or [[i] for i in range(d)]], {*range(d)}
    if quantity.kind == "second":
        found = [closed(u | v) - closed(u) - closed(v) for u, v in itertools.combinations(sets, 2)]
    elif quantity.kind == "total":
        found = [closed(everything) - closed(everything - u) for u in sets]
    else:
        found = list(map(closed, sets))
    return (torch.stack(found) / closed(everything)).flatten()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1000)
    parser.add_argument("--count", type=int, default=8)
    options = parser.parse_args()
    print("| Function | Pairs | Groups: first | total | second | Median half-width of pairs |")
    for make in (ishigami, g_function, log_normal, labelled, curve):
        held, widths = defaultdict(list), []
        for seed in range(options.first, options.first + options.count):
            f, measure, budget, closed = make(random := np.random.default_rng(seed))
            groups = np.array_split(random.permutation(d := measure.dim), 2 + (d > 4))
            asked = [Q.SobolIndices(kind, groups) for kind in ("first", "total", "second")]
            asked.insert(0, Q.SobolIndices("second"))
            result = pn.integrate(f, measure, budget, seed=seed, progress=False)
            lower, upper = result.estimate(asked, progress=False).interval()
            truths = [exact(quantity, closed, d) for quantity in asked]
            truth = torch.cat(truths)
            inside = (lower - 1e-12 <= truth) & (truth <= upper + 1e-12)
            for i, own in enumerate(inside.split(list(map(len, truths)))):
                held[i] += own.tolist()
            widths += ((upper - lower) / 2)[: len(truths[0])].tolist()
        counts = " | ".join(f"{sum(own)}/{len(own)}" for own in held.values())
        print(f"| {make.__name__} | {counts} | {np.median(widths):.1g} |", flush=True)


if __name__ == "__main__":
    main()
