"""A GP for how far a log-likelihood lies below its best value, and its fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pn_torch.gp.solvers.cholesky import cholesky
from pn_torch.methods.evidence.kernel import PeakKernel

#: Depths are rounded to this, so that a shift of the log-likelihood changes not one bit of them.
STEP = 2.0**-16

#: A value that lies this many nats below another counts for under 1% of it.
NEGLIGIBLE = 5.0

# The median and the log-normal width of each hyperparameter's prior. Nats count in bulk depths.
_PRIORS = {
    "quadratic": (0.4, 2.0),
    "smooth": (0.4, 3.0),
    "rough": (0.05, 3.0),
    "misfit": (0.007, 3.0),
    "nugget": (1e-4, 2.5),
    "knee": (1.0, 0.8),
    "power": (1.0, 0.8),
    "smooth_length": (1.6, 0.7),
    "rough_length": (1.3, 0.7),
}
_METRIC_WIDTH = 0.5

# A second start, in widths from the medians: a smooth part so long that it is nearly a polynomial.
# A fit of few steps follows only the more probable start.
_POLYNOMIAL, _ONE_START = {"smooth": 3.5, "smooth_length": 3.0, "misfit": -1.5}, 40

# Below this many bulk depths, a value is mostly misfit.
_DEEP = 2.0

# Hyperparameters stay within this many widths of their medians, so nothing overflows.
_REACH = 4.5


def depths(log_values: Tensor) -> Tensor:
    """How far each value lies below the largest, in nats."""
    return ((log_values.max() - log_values) / STEP).round() * STEP


def bulk_depth(dim: int) -> float:
    """The depth above which a Gaussian peak has more than 99.8% of its mass."""
    return NEGLIGIBLE + dim


class Frame(NamedTuple):
    """Where the best nodes are, and how far down they reach.

    Attributes:
        center: Their mean.
        whitening: Maps their offsets from it to vectors of mean square 1.
        depth: The depth down to which values matter: that of the bulk, once it holds enough nodes.
    """

    center: Tensor
    whitening: Tensor
    depth: float

    @classmethod
    def of(cls, Z: Tensor, depth: Tensor) -> Frame:
        """The frame of ``n x d`` nodes with ``n`` depths, which may be infinite."""
        d, best = Z.shape[-1], depth[depth.isfinite()].sort().values[: 2 * Z.shape[-1] + 2]
        reach = max(bulk_depth(d), best[-1].item())
        weights = 1 / (1 + (depth / reach) ** 4)
        center = weights @ Z / weights.sum()
        covariance = (Z - center).mT * weights @ (Z - center) / weights.sum()
        # Too few nodes borrow their shape from the impossible ones.
        covariance += (1 - len(best) / (2 * d + 2)) * torch.diag(Z.var(0, correction=0))
        variances = covariance.diagonal()
        floor = 1e-8 * variances + (1e-20 * variances.sum() if variances.any() else 1.0)
        root = torch.linalg.cholesky(covariance + torch.diag(floor))
        return cls(center, root.inverse().mT / math.sqrt(d), reach)


class TailWarp(NamedTuple):
    """The latent value g = -knee ((1 + t / knee)^power - 1) / power of a depth t.

    Near the peak g is -t. A power above 1 makes heavy tails quadratic in the inputs, and one
    below 1 does so for light tails.
    """

    knee: Tensor
    power: Tensor

    def forward(self, depth: Tensor) -> tuple[Tensor, Tensor]:
        """g, and |dg/dt|."""
        log = (depth / self.knee).log1p()
        return -self.knee * (self.power * log).expm1() / self.power, ((self.power - 1) * log).exp()

    def inverse(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """-t, and its derivative in g. Above the best value, -t is g."""
        log = (self.power * (-latent).clamp_min(0) / self.knee).log1p() / self.power
        return latent.relu() - self.knee * log.expm1(), ((1 - self.power) * log).exp()


class DepthFit(NamedTuple):
    """A kernel for the warped depths, the warp, and each depth's noise variance in nats squared."""

    kernel: PeakKernel
    warp: TailWarp
    noise: Tensor


def fit_depths(Z: Tensor, depth: Tensor, noise: Tensor, frame: Frame, steps: int) -> DepthFit:
    """The most probable model of ``n`` finite depths, after at most about ``steps`` trials.

    Besides the given ``noise``, a depth t has a misfit whose standard deviation grows as
    (t - 5)^2, so that values far below the peak, which add nothing to the integral, cannot spoil
    its fit.
    """
    d = Z.shape[-1]
    medians, widths = Z.new_tensor([*_PRIORS.values(), *[(1.0, _METRIC_WIDTH)] * d**2]).unbind(-1)
    flat, deep = Z.new_tensor([2.0, 1.0]), 1 - 1 / (1 + (depth / frame.depth / _DEEP) ** 4)
    growth = ((depth - NEGLIGIBLE).relu() / frame.depth) ** 4

    def build(scores: Tensor) -> DepthFit:
        logs = medians.log() + widths * _REACH * (scores / _REACH).tanh()
        nats, power, lengths = logs[: len(_PRIORS)].exp().split([6, 1, 2])
        amplitudes, (misfit, nugget, knee) = (nats * frame.depth).split(3)
        strain = logs[len(_PRIORS) :].view(d, d)
        metric = torch.matrix_exp((strain + strain.mT) / 2)
        amplitudes = torch.cat([flat * frame.depth, amplitudes])
        kernel = PeakKernel(frame.center, frame.whitening, amplitudes, lengths, metric)
        variances = noise + STEP**2 + nugget**2 + misfit**2 * growth
        return DepthFit(kernel, TailWarp(knee, power[0]), variances)

    def loss(scores: Tensor) -> Tensor:
        kernel, warp, variances = build(scores)
        # Dividing by the warp's slope returns to nats, which accounts for its Jacobian.
        latent, slope = warp.forward(depth)
        covariance = kernel.forward(Z, Z) / slope / slope.unsqueeze(-1) + torch.diag(variances)
        # A steep warp shrinks the residuals of deep values, which must not pass for a good fit.
        shrinkage = ((depth + STEP) / (STEP - latent / slope)).log().relu()
        surprise = _surprise(latent / slope, covariance) + deep @ shrinkage
        return surprise + scores.square().sum() / 2

    polynomial = [_POLYNOMIAL.get(name, 0.0) for name in _PRIORS] + [0.0] * d**2
    starts = sorted([torch.zeros_like(medians), Z.new_tensor(polynomial)], key=loss)
    ends = [_minimum(loss, start, steps) for start in starts[: 1 + (steps > _ONE_START)]]
    return build(min(ends, key=loss))


def _surprise(values: Tensor, covariance: Tensor) -> Tensor:
    """-log N(values; 0, covariance) less a constant, with a gradient that skips the factor's."""
    with torch.no_grad():
        factor = cholesky(covariance)
        dual = torch.cholesky_solve(values.unsqueeze(-1), factor)
        value = values @ dual[:, 0] / 2 + factor.diagonal().log().sum()
        sensitivity = (torch.cholesky_inverse(factor) - dual @ dual.mT) / 2
    linear = (sensitivity * covariance).sum() + values @ dual[:, 0]
    return value + (linear - linear.detach())


def _minimum(loss: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    @torch.enable_grad()
    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        scores = start.new_tensor(flat).requires_grad_()
        value = loss(scores)
        return value.item(), torch.autograd.grad(value, scores)[0].cpu().numpy()

    options = {"maxfun": steps, "ftol": 1e-5, "maxcor": 20}
    found = minimize(objective, start.cpu().numpy(), jac=True, method="L-BFGS-B", options=options)
    return start.new_tensor(found.x)
