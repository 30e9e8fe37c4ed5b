"""Torch and SciPy distributions as measures."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from scipy.stats.distributions import rv_frozen
from torch import Tensor

from pn_torch.measures.base import Measure, as_measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import Mixture, product
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.laws import SciPyLaw, TorchLaw, describe, draws, through_numpy
from pn_torch.tensors import map_tensors, tensors_in

_MAX_ATOMS = 1_000_000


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
    law = describe(frozen)
    start, end = frozen.support()
    if np.ndim(start):
        raise ValueError(f"{law} has array parameters; give one distribution per input to Product.")
    if np.isnan(start):
        raise ValueError(f"{law} has invalid parameters.")
    if hasattr(frozen.dist, "xk"):
        return Empirical(frozen.dist.xk - frozen.dist.xk[0] + start, frozen.dist.pk)
    if isinstance(frozen.dist, stats.rv_discrete):
        start = max(start, frozen.ppf(1e-17))
        return _atoms(law, lambda k: through_numpy(frozen.logpmf, k), start, end)
    if type(frozen.dist) is type(stats.norm):
        return Gaussian(frozen.mean(), frozen.var())
    if type(frozen.dist) is type(stats.uniform):
        return Uniform(start, end)
    return Continuous(SciPyLaw(frozen))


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
        return Empirical(draws(d).flatten(1), sampling_error=True)
    if d.has_enumerate_support:
        points = d.enumerate_support()
        return Empirical(points, d.log_prob(points).exp())
    device = next((t.device for t in tensors_in(d)), torch.device("cpu"))
    if d.support.is_discrete:
        lowest = d.support.lower_bound
        atoms = _atoms(repr(d), lambda k: d.log_prob(k.to(device)).cpu(), lowest, math.inf)
        return atoms.to(device)
    return Continuous(TorchLaw(d), device)
