"""The scores of draws, from a user's log density or from its gradient."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.measures.draws.chains import principal_axes
from pn_torch.measures.draws.sites import Layout, split
from pn_torch.tensors import EPS, as_tensor, on_host, precision_of

# The most points in one call, since each may take as much memory as the user's data.
_CHUNK = 1024

# The steps of differences, in conditional standard deviations: for a score, and for a check.
_STEP, _CHECKED = 1e-4, 1e-2

# A score may differ from the check by this share.
_TOLERANCE = 1e-3


class _Call(NamedTuple):
    """One way to call a user's function."""

    pointwise: bool
    numpy: bool
    as_sites: bool
    dtype: torch.dtype


class Function:
    """A user's function of the parameters, called in the first way that works on a few draws.

    It may take a batch or one point, tensors or arrays, and the dict of sites or its columns.

    Args:
        function: The log density, or the score.
        name: What to call it.
        layout: That of the draws.
        X: Their ``N x d`` values.
        width: How many numbers it gives for each point.
    """

    def __init__(
        self, function: Callable[[Any], Any], name: str, layout: Layout, X: Tensor, width: int
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of the draws, but is {type(function)}.")
        self.function, self.name, self.layout, self.width = function, name, layout, width
        self.device, self.precision, errors = X.device, EPS, []
        # More rows than columns, so that a function of one point cannot take them for that.
        few = X[:: max(len(X) // (X.shape[1] + 2), 1)]
        for call in self._calls():
            self.call = call
            try:
                with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                    some, fewer = self(few).detach(), self(few[1:]).detach()
            except Exception as error:
                errors.append(error)
                continue
            # A sum over the wrong dimension can have the right shape.
            slack = self.precision**0.5 * some.nan_to_num(0, 0, 0).abs().max()
            if not ((some[1:] - fewer).abs() > slack).any():
                return
            errors.append(ValueError("its value at one point depends on the others"))
        takes = "a dict of sites, or " * bool(layout.sites) + f"n x {X.shape[1]} points"
        raise ValueError(
            f"{name} must take {takes} and return {width} number{'s' * (width > 1)} for each, or "
            f"do so for one point, but {type(errors[0]).__name__}: {errors[0]}"
        ) from errors[0]

    def _calls(self) -> Iterator[_Call]:
        forms = (True, False) if self.layout.sites else (False,)
        dtypes = torch.float64, torch.float32
        return (_Call(*own) for own in product((False, True), (False, True), forms, dtypes))

    def __call__(self, X: Tensor) -> Tensor:
        """``t x width`` values at ``t x d`` points."""
        return torch.cat([self._once(x) for x in (X if self.call.pointwise else X.split(_CHUNK))])

    def _once(self, X: Tensor) -> Tensor:
        given: Any = X.to(self.call.dtype).clone()
        given = on_host(given) if self.call.numpy else given
        with np.errstate(all="ignore"):
            found = self.function(split(given, self.layout.sites) if self.call.as_sites else given)
        if isinstance(found, Mapping):
            self.precision = max(map(precision_of, found.values()))
            found = self.layout.flat(found, self.name, tuple(X.shape[:-1]))
        else:
            self.precision = max(precision_of(found), torch.finfo(self.call.dtype).eps)
            found = as_tensor(found, f"The value of {self.name}")
        count = X.shape[:-1].numel()
        if found.numel() != count * self.width or (count > 1 and len(found) != count):
            raise ValueError(f"for {count} points it returned shape {tuple(found.shape)}")
        return found.reshape(count, self.width).to(self.device)

    @torch.no_grad()
    def is_finite(self, X: np.ndarray) -> bool:
        """Whether it is at all these points. Torch's distributions raise outside their support."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return bool(self(torch.as_tensor(X, device=self.device)).isfinite().all())
        except Exception:
            return False


def gradients(log_prob: Function, X: Tensor, moves: Tensor) -> Tensor:
    """The ``N x d`` scores, by autograd if that agrees with the values, and else by differences."""
    try:
        found = torch.cat([_backward(log_prob, part) for part in X.split(_CHUNK)]).where(moves, 0.0)
    except (RuntimeError, TypeError):  # there is no graph, or it passes through NumPy
        found = None
    with torch.no_grad():
        if found is not None and are_gradients(found, log_prob, X, moves):
            return found
        values = _finite(log_prob(X), X)
        if log_prob.precision > EPS:
            raise ValueError(
                "log_prob has no gradient that agrees with its values, and differences of float32 "
                "are too coarse. Write it in torch without detach(), or pass its gradient as score."
            )
        steps = _STEP * _spreads(X, moves).diag()
        return torch.cat([_difference(log_prob, X, values, step) for step in steps], -1)


def _backward(log_prob: Function, X: Tensor) -> Tensor:
    with torch.enable_grad():
        X = X.clone().requires_grad_()
        return torch.autograd.grad(_finite(log_prob(X), X).sum(), X)[0]


def _finite(values: Tensor, X: Tensor) -> Tensor:
    for row in (~values.isfinite()).nonzero()[:1, 0]:
        raise ValueError(
            f"log_prob is {values[row].item()} at the draw {X[row].tolist()}, so it is not the "
            "density of these draws. It must take the same parameters, on the same scale."
        )
    return values


def _spreads(X: Tensor, moves: Tensor) -> Tensor:
    """Each parameter's standard deviation given the others, and 0 for those that do not move."""
    scales, roots, axes = principal_axes(on_host(X))
    precisions = np.square(axes[:, roots > 0] / roots[roots > 0]).sum(-1)
    return X.new_tensor(scales / np.sqrt(precisions.clip(1))) * moves


def _difference(log_prob: Function, X: Tensor, values: Tensor, step: Tensor) -> Tensor:
    """The ``N x 1`` slopes along ``step``: central, or one-sided beside an end of the support."""
    if not step.any():
        return torch.zeros_like(values)
    slopes = torch.stack([log_prob(X + step) - values, values - log_prob(X - step)])
    return slopes.where(slopes.isfinite(), torch.nan).nanmean(0) / step.norm()


def are_gradients(scores: Tensor, log_prob: Function, X: Tensor, moves: Tensor) -> bool:
    """Whether the scores give the changes of the log density, at most of a few draws."""
    rows = slice(None, None, max(len(X) // 16, 1))
    signs = X.new_tensor(np.random.default_rng(0).choice([-1.0, 1.0], X[rows].shape))
    steps = _CHECKED * _spreads(X, moves) * signs
    ends = torch.cat([X[rows] + steps, X[rows] - steps]).clamp(X.amin(0), X.amax(0))
    if not log_prob.is_finite(on_host(ends)):  # as on a simplex, which a step leaves
        return True
    (ahead, behind), steps = log_prob(ends)[:, 0].chunk(2), torch.sub(*ends.chunk(2))
    terms = scores[rows] * steps
    slack = _TOLERANCE * terms.abs().sum(-1) + 16 * log_prob.precision * (ahead.abs() + 1)
    slack = slack + 4 * log_prob.precision * (scores[rows] * X[rows]).abs().sum(-1)
    return bool(((ahead - behind - terms.sum(-1)).abs() > slack).double().mean() < 0.5)
