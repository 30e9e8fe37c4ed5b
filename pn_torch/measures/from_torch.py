"""Torch's distributions as measures."""

from __future__ import annotations

import copy
import math
from contextlib import suppress
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor
from torch.nn import Module

from pn_torch.measures.base import Measure, as_measure
from pn_torch.measures.box import Uniform
from pn_torch.measures.composite import Mixture, product
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.conversion import (
    MAX_ATOMS,
    check_against_cdf,
    check_against_draws,
    integer_atoms,
    misread,
)
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.torch_law import (
    GeneralizedPareto,
    TorchLaw,
    device_of,
    draws,
    ends_of,
    is_transformed,
    on_arrays,
)
from pn_torch.tensors import map_tensors


@as_measure.register
def _from_torch(given: td.Distribution) -> Measure:
    if hasattr(given, "lazy_covariance_matrix"):
        return _from_gpytorch(given)
    d = map_tensors(_unchecked(given), lambda t: t.double() if t.is_floating_point() else t)
    try:
        measure = _convert(d, given)
    except (RuntimeError, AssertionError) as error:  # as from a method that a class lacks
        raise misread(type(d).__name__, f"torch raised {error!r}") from error
    if measure.has_draws:
        return measure
    try:
        own = draws(d)
    except RuntimeError:  # a user's class may have no sampler, and a mixture's fails on some shapes
        return measure
    check_against_draws(measure, repr(d), own)
    return measure


def _from_gpytorch(given: Any) -> Measure:
    """A coordinate for each entry of the mean, though the covariance may list them by task."""
    order = torch.arange(given.event_shape.numel())
    if not getattr(given, "_interleaved", True):
        order = order.view(given.event_shape[::-1]).mT.flatten()
    size = len(order)
    covariances = given.covariance_matrix.expand(*given.batch_shape, size, size)
    pairs = zip(given.mean.reshape(-1, size), covariances.reshape(-1, size, size))
    return product([Gaussian(mean, covariance[order][:, order]) for mean, covariance in pairs])


def _convert(d: Any, given: Any = None) -> Measure:
    """``d`` has float64 parameters. The type of ``given`` says how they have been rounded."""
    if isinstance(d, td.Independent):
        return _convert(d.base_dist)
    if d.batch_shape:
        return product([_convert(member) for member in _members(d)])
    if isinstance(d, td.MultivariateNormal | td.LowRankMultivariateNormal):
        return Gaussian(d.mean, (given or d).covariance_matrix)
    if type(d) is td.Normal:
        return Gaussian(d.loc, d.scale**2)
    if type(d) is td.Uniform:
        return Uniform(d.low, d.high)
    if isinstance(d, td.MixtureSameFamily):
        components = [_convert(member) for member in _members(d.component_distribution)]
        return Mixture(d.mixture_distribution.probs, components)
    if not d.event_shape and _is_discrete(d):
        return _atoms(d)
    if d.event_shape or not _is_monotone(d):
        stand_in = Empirical(draws(d), sampling_error=True)
        vars(stand_in)["law"] = d  # for those who can use its density
        return stand_in
    law, device = TorchLaw(d), device_of(d)
    measure = Continuous(law, device)
    lower, upper = law.support

    def cdf(x: Tensor) -> Tensor:
        return law.probability(x).masked_fill(x <= lower, 0).masked_fill(x >= upper, 1)

    check_against_cdf(measure, repr(d), on_arrays(cdf, device))
    return measure


def _is_discrete(d: Any) -> bool:
    """Torch itself calls the support of every transformed distribution continuous."""
    if isinstance(d, td.TransformedDistribution):
        return not d.base_dist.event_shape and _is_discrete(d.base_dist)
    return d.has_enumerate_support or d.support.is_discrete


def _is_monotone(d: Any) -> bool:
    if not is_transformed(d):
        return True
    bijective = all(transform.bijective for transform in d.transforms)
    return bijective and not d.base_dist.event_shape and _is_monotone(d.base_dist)


def _atoms(d: Any) -> Empirical:
    if isinstance(d, td.TransformedDistribution):
        base = _atoms(d.base_dist)
        return Empirical(td.ComposeTransform(d.transforms)(base.points), base.weights)
    if isinstance(d, td.MixtureSameFamily):
        parts = [_atoms(member) for member in _members(d.component_distribution)]
        weights = [w * part.weights for w, part in zip(d.mixture_distribution.probs, parts)]
        return Empirical(torch.cat([part.points for part in parts]), torch.cat(weights))
    if d.has_enumerate_support and getattr(d, "total_count", 0) < MAX_ATOMS:
        points = d.enumerate_support()
        return Empirical(points, d.log_prob(points).exp())
    device, support = device_of(d), ends_of(d.support)
    center = support[0] if math.isfinite(support[0]) else 0
    with suppress(NotImplementedError):
        center = draws(d).median().item()
    found = integer_atoms(repr(d), on_arrays(d.log_prob, device), support, center).to(device)
    return Empirical(found.points, d.log_prob(found.points[:, 0]).exp())  # with the gradient


def _unchecked(item: Any) -> Any:
    """A copy that takes points outside its support, which the search for that support tries."""
    if isinstance(item, td.Distribution):
        item = copy.copy(item)
        # GPyTorch's priors are modules, which keep their parameters apart from their attributes.
        for held in ("_parameters", "_buffers", "_modules") if isinstance(item, Module) else ():
            vars(item).update(vars(item)[held], **{held: {}})
        vars(item).update({key: _unchecked(value) for key, value in vars(item).items()})
        item._validate_args = False
        if type(item) is getattr(td, "GeneralizedPareto", None):
            item.__class__ = GeneralizedPareto
    return item


def _members(d: td.Distribution) -> list[Any]:
    """The distributions along the first batch dimension."""
    return [_member(d, i) for i in range(d.batch_shape[0])]


def _member(d: Any, i: int) -> Any:
    """Parts of ``d`` that have fewer batch dimensions are shared by all members, and stay whole."""
    rank, new = len(d.batch_shape), copy.copy(d)
    for key, item in vars(d).items():
        if isinstance(item, td.Distribution):
            vars(new)[key] = _member(item, i) if len(item.batch_shape) >= rank else item
            continue
        constraint = d.arg_constraints.get(key.removeprefix("_unbroadcasted_"))
        full = rank + (len(d.event_shape) if constraint is None else constraint.event_dim)

        def pick(t: Tensor, full: int = full) -> Tensor:
            return t[i % len(t)] if t.ndim >= full else t

        vars(new)[key] = map_tensors(item, pick)
    new._batch_shape = d.batch_shape[1:]
    return new
