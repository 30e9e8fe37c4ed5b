"""Classical rules to set beside pn_torch, for problems on an interval.

``python benchmarks/classic_rules.py`` prints their typical relative errors.
"""

import hard_problems
import numpy as np
import torch
from scipy import integrate, special, stats

from pn_torch.test_functions import Problem

#: The nodes of the Gauss-Kronrod rule that QUADPACK applies to each subinterval.
KRONROD = 21

#: Smaller relative errors all count as this one.
FLOOR = 1e-9


def gauss_legendre(problem: Problem, n: int) -> float:
    """The Gauss-Legendre sum with ``n`` nodes."""
    nodes, weights = map(torch.from_numpy, special.roots_sh_legendre(n))
    return float(
        problem.measure.mass * weights @ problem(problem.measure.from_unit(nodes[:, None]))
    )


def capped_quad(problem: Problem, n: int) -> float:
    """``scipy.integrate.quad`` within ``n`` evaluations; k subintervals take 21 (2k - 1)."""
    if n < KRONROD:
        raise ValueError(f"quad takes at least {KRONROD} evaluations, but n is {n}.")
    lower, upper = problem.measure.bounds.flatten().tolist()
    limit = (n // KRONROD + 1) // 2
    # With full_output, reaching the limit gives no warning.
    options = {"limit": limit, "epsabs": 0, "epsrel": 1e-13, "full_output": True}
    value = integrate.quad(lambda x: problem([[x]]).item(), lower, upper, **options)[0]
    return float(value * problem.measure.mass / (upper - lower))


def main():
    print(f"{'':22}{'Gauss-Legendre':>16}{'quad':>16}{'the better':>16}")
    sets = {"gonnet": hard_problems.gonnet(), "gonnet_like(0)": hard_problems.gonnet_like(0)}
    for name, problems in sets.items():
        for n in (64, 256):
            rules = gauss_legendre, capped_quad
            errors = np.abs([[rule(p, n) / p.integral - 1 for p in problems] for rule in rules])
            typical = stats.gmean(np.maximum([*errors, errors.min(0)], FLOOR), axis=1)
            print(f"{name:16}{n:6}" + "".join(f"{error:16.1e}" for error in typical))


if __name__ == "__main__":
    main()
