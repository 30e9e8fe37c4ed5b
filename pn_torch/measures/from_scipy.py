"""SciPy's distributions as measures."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import ndtr
from scipy.stats.distributions import rv_frozen

from pn_torch.measures.base import Measure, as_measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import Mixture
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.conversion import DRAWS, check_against_cdf, integer_atoms, misread
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.laws import NumPyLaw, probing
from pn_torch.measures.tabulated import Tabulated

# A table of the density replaces a distribution's own functions if they agree this closely.
_AGREEMENT = 1e-7

# Their quantile functions are searches too, over a sum of n terms.
_SEARCHED = type(stats.ksone), type(stats.kstwo)


def _checked(measure: Measure, name: str, cdf: Any) -> Measure:
    check_against_cdf(measure, name, cdf)
    return measure


def _support(name: str, distribution: Any) -> tuple[float, float]:
    start, end = distribution.support()
    if np.ndim(start) or np.ndim(end):
        raise ValueError(
            f"{name} has array parameters; give one distribution per input to Product."
        )
    if not start <= end:
        raise ValueError(f"{name} has invalid parameters.")
    return float(start), float(end)


def _table(functions: Any) -> Tabulated | None:
    """A table of the density, unless a pole or a far mode keeps some of the mass from it."""
    u = ndtr(np.arange(-3.0, 4))
    with probing():
        seeds = functions.ppf(u)
        if len(np.unique(seeds[np.isfinite(seeds)])) < len(seeds):
            return None
        table = Tabulated(functions.logpdf, functions.support(), seeds)
        errors = [table.total - 1, *(table.cdf(seeds) - u)]
    return table if np.abs(errors).max() <= _AGREEMENT else None


def _discrete(name: str, distribution: Any, median: float) -> Empirical:
    atoms = integer_atoms(name, distribution.logpmf, _support(name, distribution), median)
    check_against_cdf(atoms, name, lambda x: distribution.cdf(np.floor(x)))
    return atoms


@as_measure.register
def _from_frozen(frozen: rv_frozen) -> Measure:
    family = frozen.dist
    arguments = [*map(str, frozen.args), *(f"{k}={v}" for k, v in frozen.kwds.items())]
    name = f"{family.name}({', '.join(arguments)})"
    start, end = _support(name, frozen)
    if hasattr(family, "xk"):
        return _checked(Empirical(family.xk - family.xk[0] + start, family.pk), name, frozen.cdf)
    if isinstance(family, stats.rv_discrete):
        # SciPy finds no mass at loc + k wherever subtracting loc again does not give k exactly.
        shapes, rest = frozen.args[: family.numargs], frozen.args[family.numargs :]
        kwds = dict(frozen.kwds)
        loc = float(kwds.pop("loc", rest[0] if rest else 0))
        plain = family(*shapes, **kwds) if loc else frozen
        atoms = _discrete(name, plain, plain.median())
        return Empirical(atoms.points + loc, atoms.weights)
    if type(family) is type(stats.norm):
        return _checked(Gaussian(frozen.mean(), frozen.var()), name, frozen.cdf)
    if type(family) is type(stats.uniform):
        return _checked(Uniform(start, end), name, frozen.cdf)
    if type(family) is type(stats.vonmises):  # whose density repeats along the whole line
        return _checked(Continuous(_von_mises(name, frozen)), name, frozen.cdf)
    return _checked(Continuous(law_of(frozen, name)), name, frozen.cdf)


def law_of(frozen: Any, name: str = "") -> NumPyLaw:
    """The law of a continuous distribution, with a table for the functions that SciPy lacks.

    SciPy would find a quantile by a search for each point, and the upper tail as 1 minus the rest.
    """

    def has(*methods: str) -> bool:
        own, generic = type(frozen.dist), stats.rv_continuous
        return all(getattr(own, method) is not getattr(generic, method) for method in methods)

    if not has("_cdf", "_ppf") or isinstance(frozen.dist, _SEARCHED):
        return NumPyLaw(name, _table(frozen) or frozen, frozen=frozen)
    # Next to a finite end other than 0, the points themselves have no more digits.
    enough = has("_sf", "_isf") or 0 < abs(frozen.support()[1]) < math.inf
    law = NumPyLaw(name, frozen, None if enough else _table(frozen), frozen)
    if isinstance(frozen.dist, stats.rv_histogram):
        edges = frozen.dist._hbins
        law.breaks = np.interp(edges, edges[[0, -1]], law.support)
    return law


def _von_mises(name: str, frozen: Any) -> NumPyLaw:
    law = law_of(stats.vonmises_line(*frozen.args, **frozen.kwds), name)
    law.frozen = frozen
    return law


@as_measure.register(stats.rv_continuous)
@as_measure.register(stats.rv_discrete)
def _from_family(family: Any) -> Measure:
    """One that has no shape parameters, such as a histogram, is complete as it is."""
    if family.numargs:
        raise ValueError(f"{family.name} needs its parameters: {family.name}({family.shapes}).")
    return as_measure(family())


class _AsFrozen:
    """One of SciPy's newer random variables, under the older names of its functions."""

    def __init__(self, variable: Any) -> None:
        self.support, self.logpdf = variable.support, variable.logpdf
        self.cdf, self.sf = variable.cdf, variable.ccdf
        self.ppf, self.isf = variable.icdf, variable.iccdf


def _from_variable(variable: Any) -> Measure:
    name = " ".join(str(variable).split())
    start, end = _support(name, variable)
    if any(kind.__name__ == "DiscreteDistribution" for kind in type(variable).__mro__):
        return _discrete(name, variable, float(variable.median()))
    measure: Measure
    if isinstance(variable, stats.Mixture):
        return Mixture(variable.weights, variable.components)
    if isinstance(variable, stats.Normal):
        measure = Gaussian(variable.mean(), variable.variance())
    elif isinstance(variable, stats.Uniform):
        measure = Uniform(start, end)
    else:
        functions = _AsFrozen(variable)
        measure = Continuous(NumPyLaw(name, _table(functions) or functions))
    return _checked(measure, name, variable.cdf)


if hasattr(stats, "Mixture"):  # since SciPy 1.15; their common base has no public name
    as_measure.register(stats.Mixture.__bases__[0], _from_variable)


@as_measure.register
def _from_kde(kde: stats.gaussian_kde) -> Measure:
    if kde.d > 1:
        return Empirical(kde.resample(DRAWS, seed=0).T, sampling_error=True)
    name, step = f"gaussian_kde({kde.n} points)", 3 * math.sqrt(kde.covariance[0, 0])
    seeds = step * (np.unique(np.round(kde.dataset / step))[:, None] + np.arange(-3, 4))
    law = NumPyLaw(name, Tabulated(kde.logpdf, (-math.inf, math.inf), seeds), frozen=kde)
    return _checked(Continuous(law), name, np.vectorize(lambda x: kde.integrate_box_1d(-np.inf, x)))


as_measure.register(type(stats.multivariate_normal()), lambda d: Gaussian(d.mean, d.cov))


@as_measure.register(type(stats.multivariate_normal()).__bases__[0])
def _from_multivariate(frozen: Any) -> Measure:
    if not hasattr(frozen, "rvs"):
        raise misread(type(frozen).__name__, "SciPy cannot draw from it")
    draws = frozen.rvs(size=DRAWS, random_state=np.random.RandomState(0))
    draws = np.stack(draws, -1) if isinstance(draws, tuple) else draws
    return Empirical(draws.reshape(DRAWS, -1), sampling_error=True)


if hasattr(stats, "matrix_t"):  # which lacks the base of the others
    as_measure.register(type(stats.matrix_t(df=1)), _from_multivariate)
