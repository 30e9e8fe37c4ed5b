"""Classical rules to set beside pn_torch."""

import torch
from scipy import integrate, special

from pn_torch.test_functions import Problem

#: The nodes of the Gauss-Kronrod rule that QUADPACK applies to each subinterval.
KRONROD = 21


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


def sparse_grids(problem, budget):
    """The estimates of Tasmanian's largest grids within the budget, and of an adaptive one."""
    import Tasmanian  # noqa: PLC0415  (only this peer needs it)

    unit = 2**0.5 if problem.normal else 1.0

    def estimate(grid):
        weights = grid.getQuadratureWeights()
        return weights @ problem.formula(unit * grid.getPoints()) / weights.sum()

    rules = ["gauss-hermite"] if problem.normal else ["gauss-legendre", "gauss-patterson"]
    for rule in rules:
        for kind in ("qptotal", "qptensor")[: 1 + (problem.dim <= 4)]:
            last = None
            for depth in range(1, 64, 2):
                grid = Tasmanian.makeGlobalGrid(problem.dim, 0, depth, kind, rule)
                if grid.getNumPoints() > budget:
                    break
                last = grid
            yield from [estimate(last)] if last else []
    if not problem.normal and problem.dim > 1:
        grid = Tasmanian.makeSequenceGrid(problem.dim, 1, 2 - (problem.dim > 8), "iptotal", "leja")
        while 0 < grid.getNumNeeded() <= budget - grid.getNumLoaded():
            grid.loadNeededValues(problem.formula(grid.getNeededPoints())[:, None])
            grid.setAnisotropicRefinement("iptotal", 8, 0)
        yield from [grid.integrate()[0] / 2**problem.dim] if grid.getNumLoaded() else []
