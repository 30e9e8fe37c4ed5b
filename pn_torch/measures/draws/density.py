"""The scores of draws, from a user's log density or from its gradient."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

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


# How torch's distributions, SciPy, math.log and a factorisation refuse a point.
_OUTSIDE = ValueError, ArithmeticError, torch.linalg.LinAlgError


class Function:
    """A user's log density or score, which maps ``t x d`` points to ``t x width`` values.

    It gets the dict of sites if the draws have one and it takes that, and otherwise their columns.
    They are float64, or float32 if it refuses that. A few draws show which.

    Args:
        function: The function.
        name: What to call it.
        layout: That of the draws.
        X: Their ``N x d`` values.
        width: How many numbers it gives for each point.
        pointwise: Whether it takes one point at a time.
        numpy: Whether it takes arrays rather than tensors.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        name: str,
        layout: Layout,
        X: Tensor,
        width: int,
        pointwise: bool,
        numpy: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of the draws, but is {type(function)}.")
        self.function, self.name, self.layout, self.width = function, name, layout, width
        self.pointwise, self.numpy, self.device, self.precision = pointwise, numpy, X.device, EPS
        forms = {"one point" if pointwise else f"n x {X.shape[1]} points": False}
        forms = {"a dict of sites": True} | forms if layout.sites else forms
        errors: dict[str, Exception] = {}
        for form, self.dtype in product(forms, (torch.float64, torch.float32)):
            self.as_sites = forms[form]
            try:
                # More rows than columns, so that a function of one point cannot take them for that.
                return self._check(X[:: max(len(X) // (X.shape[1] + 2), 1)])
            except Exception as error:
                errors.setdefault(form, error)
        found = " ".join(f"Given {form}: {type(e).__name__}: {e}." for form, e in errors.items())
        raise ValueError(
            f"{name} must return {width} number{'s' * (width > 1)} for each point. {found} If it "
            "takes one point at a time, pass pointwise=True, and if it takes arrays, numpy=True."
        ) from next(iter(errors.values()))

    @torch.enable_grad()  # a score may itself differentiate
    def _check(self, X: Tensor) -> None:
        """A sum over the wrong dimension can have the right shape, so one row is tried alone."""
        with warnings.catch_warnings(action="ignore"):  # the form may be the wrong one
            together, alone = self(X).detach(), self(X[-1:]).detach()
        slack = self.precision**0.5 * together.nan_to_num(0, 0, 0).abs().max()
        if ((together[-1:] - alone).abs() > slack).any():
            raise ValueError("its value at one point depends on the others")

    def __call__(self, X: Tensor) -> Tensor:
        return torch.cat([self._once(x) for x in (X if self.pointwise else X.split(_CHUNK))])

    def _once(self, X: Tensor) -> Tensor:
        given: Any = X.to(self.dtype).clone()
        given = on_host(given) if self.numpy else given
        with np.errstate(all="ignore"):
            found = self.function(split(given, self.layout.sites) if self.as_sites else given)
        if isinstance(found, Mapping):
            self.precision = max(map(precision_of, found.values()))
            found = self.layout.flat(found, self.name, tuple(X.shape[:-1]))
        else:
            self.precision = max(precision_of(found), torch.finfo(self.dtype).eps)
            found = as_tensor(found, f"The value of {self.name}")
        count = X.shape[:-1].numel()
        if found.numel() != count * self.width or (count > 1 and len(found) != count):
            raise TypeError(f"for {count} points {self.name} returned shape {tuple(found.shape)}")
        return found.reshape(count, self.width).to(self.device)

    @torch.no_grad()
    def is_finite(self, X: np.ndarray) -> bool:
        """Whether all these points lie in the support. Any other kind of error is the user's."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return bool(self(torch.as_tensor(X, device=self.device)).isfinite().all())
        except _OUTSIDE:
            return False
        except Exception as error:
            error.add_note(
                f"{self.name} was asked beside the draws, to find where their support ends. "
                "Outside it, return -inf or raise a ValueError."
            )
            raise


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
