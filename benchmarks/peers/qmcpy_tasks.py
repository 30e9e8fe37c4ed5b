"""QMCPy's side of the benchmarks. Integrals are over the unit cube; budgets are powers of two."""

import warnings

import qmcpy


def integrate(f, dim, budget, seed):
    """Bayesian lattice cubature, held to the budget."""

    def values(U):
        return f(U.reshape(-1, dim)).reshape(U.shape[:-1])

    integrand = qmcpy.CustomFun(qmcpy.Uniform(qmcpy.Lattice(dim, seed=seed)), values)
    with warnings.catch_warnings(action="ignore"):  # that the tolerance is not met
        rule = qmcpy.CubQMCBayesLatticeG(integrand, 0, n_init=budget, n_limit=budget, alpha=0.05)
        mean, data = rule.integrate()
    lower, upper = data.comb_bound_low.item(), data.comb_bound_high.item()
    return {"mean": mean.item(), "lower": lower, "upper": upper}
