"""Torch and SciPy distributions as measures."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from scipy.stats.distributions import rv_frozen
from scipy.stats.sampling import NumericalInversePolynomial
from torch import Tensor

from pn_torch.measures.base import Measure, as_measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import Mixture, product
from pn_torch.measures.continuous import Continuous, Law
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.tensors import map_tensors, tensors_in

_MAX_ATOMS = 1_000_000
_DRAWS = 8192

# Torch gives these no quantile function.
_SCIPY_TWINS: dict[type, Callable[[Any], Any]] = {
    td.Beta: lambda d: stats.beta(d.concentration1.item(), d.concentration0.item()),
    td.Chi2: lambda d: stats.chi2(d.df.item()),
    td.FisherSnedecor: lambda d: stats.f(d.df1.item(), d.df2.item()),
    td.Gamma: lambda d: stats.gamma(d.concentration.item(), scale=1 / d.rate.item()),
    td.StudentT: lambda d: stats.t(d.df.item(), d.loc.item(), d.scale.item()),
    td.VonMises: lambda d: _numerical_inverse(d, -math.pi, math.pi),
}


def _through_numpy(function: Callable[[Any], Any], x: Tensor) -> Tensor:
    return torch.as_tensor(np.asarray(function(x.detach().cpu().numpy()))).to(x)


class _SciPyLaw(Law):
    def __init__(self, frozen: Any) -> None:
        self.frozen = frozen

    def __repr__(self) -> str:
        frozen = self.frozen
        arguments = [*map(str, frozen.args), *(f"{k}={v}" for k, v in frozen.kwds.items())]
        return f"{frozen.dist.name}({', '.join(arguments)})"

    def log_density(self, x: Tensor) -> Tensor:
        return _through_numpy(self.frozen.logpdf, x)

    def cdf(self, x: Tensor) -> Tensor:
        return _through_numpy(self.frozen.cdf, x)

    def quantile(self, u: Tensor) -> Tensor:
        return _through_numpy(self.frozen.ppf, u)


class _TorchLaw(Law):
    def __init__(self, distribution: td.Distribution) -> None:
        self.distribution: Any = distribution
        self.base: _TorchLaw | None = None
        self.twin: Any = None
        if isinstance(distribution, td.TransformedDistribution):
            self.base = _TorchLaw(distribution.base_dist)
        elif type(distribution) in _SCIPY_TWINS:
            self.twin = _SCIPY_TWINS[type(distribution)](distribution)
        elif type(distribution).icdf is td.Distribution.icdf:
            support = distribution.support
            lower = float(getattr(support, "lower_bound", -math.inf))
            upper = float(getattr(support, "upper_bound", math.inf))
            self.twin = _numerical_inverse(distribution, lower, upper)

    def __repr__(self) -> str:
        return repr(self.distribution)

    def log_density(self, x: Tensor) -> Tensor:
        return self.distribution.log_prob(x)

    def _oriented(self, u: Tensor) -> Tensor:
        """A decreasing transform swaps the tails."""
        sign = math.prod(transform.sign for transform in self.distribution.transforms)
        return torch.where(torch.as_tensor(sign > 0), u, 1 - u)

    def cdf(self, x: Tensor) -> Tensor:
        if self.base is not None:
            inverse = td.ComposeTransform(self.distribution.transforms).inv
            return self._oriented(self.base.cdf(inverse(x)))
        return _through_numpy(self.twin.cdf, x) if self.twin else self.distribution.cdf(x)

    def quantile(self, u: Tensor) -> Tensor:
        if self.base is not None:
            forward = td.ComposeTransform(self.distribution.transforms)
            return forward(self.base.quantile(self._oriented(u)))
        return _through_numpy(self.twin.ppf, u) if self.twin else self.distribution.icdf(u)


def _numerical_inverse(distribution: td.Distribution, lower: float, upper: float) -> Any:
    """``cdf`` and ``ppf`` from the density alone."""

    def logpdf(x: float) -> float:
        return distribution.log_prob(torch.tensor(x, dtype=torch.float64)).item()

    center = (lower + upper) / 2 if math.isfinite(upper - lower) else _draw(distribution).median()
    return NumericalInversePolynomial(
        SimpleNamespace(logpdf=logpdf), center=float(center), domain=(lower, upper)
    )


def _draw(distribution: td.Distribution) -> Tensor:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return distribution.sample((_DRAWS,)).double()


def _atoms(name: str, log_mass: Callable[[Tensor], Tensor], start: float, end: float) -> Measure:
    """A distribution on ``start, start + 1, ...``, cut where its tail is below rounding."""
    count = 64
    while count <= _MAX_ATOMS:
        points = start + torch.arange(int(min(count, end - start + 1)), dtype=torch.float64)
        weights = log_mass(points).exp()
        if points[-1] >= end or (weights.sum() > 0.5 and weights[-8:].sum() < 1e-17):
            return Empirical(points[weights > 1e-17], weights[weights > 1e-17])
        count *= 2
    raise ValueError(f"{name} spreads over more than {_MAX_ATOMS:,} values; pass Empirical draws.")


@as_measure.register
def _from_scipy(frozen: rv_frozen) -> Measure:
    law = _SciPyLaw(frozen)
    start, end = frozen.support()
    if np.ndim(start):
        raise ValueError(f"{law} has array parameters; give one distribution per input to Product.")
    if np.isnan(start):
        raise ValueError(f"{law} has invalid parameters.")
    if hasattr(frozen.dist, "xk"):
        return Empirical(frozen.dist.xk - frozen.dist.xk[0] + start, frozen.dist.pk)
    if isinstance(frozen.dist, stats.rv_discrete):
        start = max(start, frozen.ppf(1e-17))
        return _atoms(repr(law), lambda k: _through_numpy(frozen.logpmf, k), start, end)
    if type(frozen.dist) is type(stats.norm):
        return Gaussian(frozen.mean(), frozen.var())
    if type(frozen.dist) is type(stats.uniform):
        return Uniform(start, end)
    return Continuous(law)


as_measure.register(type(stats.multivariate_normal()), lambda d: Gaussian(d.mean, d.cov))


def _rebuilt(distribution: Any, function: Callable[[Tensor], Tensor], drop: int = 0) -> Any:
    """A copy with other parameters, ``drop`` fewer batch dimensions and no argument checks."""

    def unchecked(item: Any) -> Any:
        if isinstance(item, td.Distribution):
            item = copy.copy(item)
            vars(item).update({key: unchecked(value) for key, value in vars(item).items()})
            item._validate_args, item._batch_shape = False, item.batch_shape[drop:]
        return item

    return unchecked(map_tensors(distribution, function))


def _members(distribution: td.Distribution) -> list[td.Distribution]:
    """The distributions along the first batch dimension."""
    count = distribution.batch_shape[0]
    return [
        _rebuilt(distribution, lambda t, i=i: t[i % len(t)] if t.ndim else t, drop=1)  # type: ignore[misc]
        for i in range(count)
    ]


@as_measure.register
def _from_torch(given: td.Distribution) -> Measure:
    d = _rebuilt(given, lambda t: t.double() if t.is_floating_point() else t)
    if isinstance(d, td.MultivariateNormal) and not d.batch_shape:
        return Gaussian(given.mean, given.covariance_matrix)  # type: ignore[attr-defined]
    if isinstance(d, td.Independent):
        return as_measure(d.base_dist)
    if d.batch_shape:
        return product([as_measure(member) for member in _members(d)])
    if type(d) is td.Normal:
        return Gaussian(d.loc, d.scale**2)
    if type(d) is td.Uniform:
        return Uniform(d.low, d.high)
    if isinstance(d, td.MixtureSameFamily):
        return Mixture(d.mixture_distribution.probs, _members(d.component_distribution))
    if d.event_shape:
        return Empirical(_draw(d).flatten(1), sampling_error=True)
    if d.has_enumerate_support:
        points = d.enumerate_support()
        return Empirical(points, d.log_prob(points).exp())
    device = next((t.device for t in tensors_in(d)), torch.device("cpu"))
    if d.support.is_discrete:
        lowest = d.support.lower_bound
        atoms = _atoms(repr(d), lambda k: d.log_prob(k.to(device)).cpu(), lowest, math.inf)
        return atoms.to(device)
    return Continuous(_TorchLaw(d), device)
