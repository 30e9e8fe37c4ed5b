"""Choose a prior for collocation data, and widen it until its band holds.

The marginal likelihood alone is a poor guide here. It counts all rows alike, whatever they do to
the solution, and it is easily flattered by a right-hand side or boundary values that are constant.
So a kernel is also judged by its leave-one-out residuals, weighted by their effect on the solution.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel, RBFKernel
from gpytorch.means import Mean
from scipy.optimize import minimize
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional, Term
from pn_torch.kernels import RadialMaternKernel
from pn_torch.kernels.matern import MATERN_POLYNOMIALS
from pn_torch.models import PolynomialMean
from pn_torch.models.conditioned import Conditioned, Observation
from pn_torch.models.hyperparameters import log_normal, scaled
from pn_torch.models.prior import Prior
from pn_torch.models.process import Marginal
from pn_torch.pde.nodes import spacing
from pn_torch.tensors import EPS, TINY

# Lengthscales are searched on at most this many rows.
_SEARCHED = 800

# Without a node that the problem cannot do without, such as an end of an interval, the variance
# explodes. That says nothing about the full solution, so one node may add this multiple at most.
_LEVERAGE = 25.0

# The standard deviation is at least this share of the jackknife's, at this share of the domain.
# The jackknife overstates the error, because leaving a node out doubles the gap around it.
_SHARE, _QUANTILE = 0.7, 0.9

# A fit may miss its own data by this share of the solution's variation.
_INTERPOLATION = 1e-5

_MAX_DEGREE = 8


@dataclass(frozen=True, eq=False)
class Collocation:
    """The observed ``values`` of ``functional``.

    Attributes:
        bounds: A ``2 x d`` box around the nodes.
        probes: Points that fill the domain evenly.
        interior: The number of rows that come from the equation itself.
    """

    functional: Functional
    values: Tensor
    bounds: Tensor
    probes: Tensor
    interior: float

    @property
    def widths(self) -> Tensor:
        """The box's ``d`` sides; 1 where it is flat."""
        widths = self.bounds[1] - self.bounds[0]
        return torch.where(widths > 0, widths, 1.0)

    def thinned(self, size: int) -> Collocation:
        """About ``size`` rows: a fixed random share of each block."""
        share, random = size / len(self.values), np.random.default_rng(0)
        if share >= 1:
            return self
        blocks, values = [], []
        sizes = [len(block[0].atom.X) for block in self.functional.blocks]
        for block, own in zip(self.functional.blocks, self.values.split(sizes)):
            rows = torch.as_tensor(random.permutation(len(own))[: max(int(share * len(own)), 8)])
            blocks.append(_rows(block, rows.to(own.device)))
            values.append(own[rows])
        functional, interior = Functional(blocks), share * self.interior
        return replace(self, functional=functional, values=torch.cat(values), interior=interior)


def _rows(block: tuple[Term, ...], rows: Tensor) -> tuple[Term, ...]:
    atom = block[0].atom.rows(rows)
    return tuple(
        Term(replace(atom, order=t.atom.order), None, c[rows] if c.numel() > 1 else c)
        for t in block
        for c in [torch.as_tensor(t.coefficient).to(atom.X)]
    )


class Yardstick(NamedTuple):
    """How much each row matters to the solution, and how much the solution varies."""

    importance: Tensor
    variance: Tensor


class Candidate:
    """The data under a kernel of unit scale and an unknown polynomial mean of ``degree``."""

    def __init__(self, data: Collocation, kernel: Kernel, degree: int = 0) -> None:
        self.data, self.kernel, self.mean = data, kernel, PolynomialMean(degree, data.bounds)
        prior = Prior(kernel, self.mean, data.functional.dim, data.values.new_zeros(1))
        self.process = Conditioned(prior, Observation(data.functional, data.values))
        solver, fit = self.process.solver, self.process.fit
        self.dof = max(float(solver.dof), 1.0)
        #: The scale of the kernel that maximises the likelihood.
        self.scale = fit.quadratic[0] / self.dof + TINY / EPS
        self.precision = solver.precision().diagonal().clamp_min(TINY / EPS)
        #: What leaving out each row gets wrong; nothing for a row that the mean alone explains.
        own = self.precision * self.process.observed.prior_variance > 1e-10
        self.residuals = torch.where(own, fit.dual[:, 0] / self.precision, 0.0)

    @cached_property
    def solution(self) -> Marginal:
        """The solution at the probes."""
        return self.process(Evaluation(self.data.probes))

    @cached_property
    def influence(self) -> tuple[Tensor, Tensor]:
        """The solution's squared weights on the rows, ``probes x N``, and its variances."""
        variances = self.solution.model_variance
        most = _LEVERAGE * variances.unsqueeze(-1) * self.precision
        return torch.minimum(self.solution.weights.square(), most), variances

    def error(self, yardstick: Yardstick) -> Tensor:
        """The log of the solution's error, as the residuals suggest it."""
        importance, variance = yardstick
        # A kernel that is far too smooth can pass the data off as its own rounding errors.
        jitter = EPS * len(importance) * self.process.observed.prior_variance
        ignored = importance @ (jitter * self.process.fit.dual[:, 0]).square()
        penalty = (ignored / (_INTERPOLATION**2 * variance)).square().log1p()
        return (importance @ self.residuals.square() + TINY).log() / 2 + penalty

    def loss(self, yardstick: Yardstick) -> Tensor:
        """Minus the log posterior per row, plus :meth:`error`."""
        misfit = (self.process.solver.log_det + self.dof * self.scale.log()) / 2
        prior = self.kernel.lengthscale_prior.log_prob(self.kernel.lengthscale).sum()
        return (misfit - prior) / len(self.data.values) + self.error(yardstick)

    def inflation(self, doubt: Tensor) -> Tensor:
        """By how much to multiply the standard deviation, 1 or more.

        Leaving out row i moves the solution at x by w_i(x) r_i. The sum of their squares is a
        variance that does not trust the kernel. ``doubt`` is another, at each probe.
        """
        weights, variances = self.influence
        rounding = 64 * EPS * self.solution.mean.abs().max()
        check = _SHARE**2 * (weights @ self.residuals.square()).maximum(doubt) + rounding**2
        return (check / (self.scale * variances)).quantile(_QUANTILE).clamp_min(1).sqrt()


class Fitted(NamedTuple):
    """A prior, and the factor by which its standard deviation has been widened."""

    kernel: Kernel
    mean: Mean
    inflation: float


def _kernel(data: Collocation, nu: float) -> Kernel:
    options = {"ard_num_dims": len(data.widths), **log_normal("lengthscale", data.widths, 1.5)}
    kernel = RadialMaternKernel(nu, **options) if nu in MATERN_POLYNOMIALS else RBFKernel(**options)
    return kernel.to(data.widths)


def _shortest(data: Collocation, kernel: Kernel, order: int) -> Tensor:
    """The least log lengthscales. Below them, wiggles between the nodes can satisfy the equation.

    For a Matérn kernel, the spectral mass of the right-hand side at the spacing h of the nodes is
    (h / l)^a with a = 2 (nu - order) + d. It must stay below the mass l^(2 order) of a trend.
    """
    spare, dim = getattr(kernel, "nu", math.inf) - order, len(data.widths)
    power = 1 / (1 + 2 * order / (2 * spare + dim))
    return ((1.2 + 1.4 / spare) * spacing(round(data.interior), dim) ** power * data.widths).log()


def _yardstick(data: Collocation, order: int) -> Yardstick:
    """One for all candidates, from a stable kernel that is not fitted."""
    kernel = _kernel(data, order + 1.5)
    kernel.raw_lengthscale.copy_(_shortest(data, kernel, order) + 0.5)
    fixed = Candidate(data, kernel)
    values = fixed.solution.mean
    variance = values.var() + (EPS / _INTERPOLATION * values.norm()).square() + TINY / EPS**2
    return Yardstick(fixed.influence[0].mean(0), variance)


def _search(data: Collocation, yardstick: Yardstick, order: int, nu: float, degree: int) -> Kernel:
    """The kernel of least loss: a scan of the lengthscales, then L-BFGS-B on their logarithms."""
    kernel = _kernel(data, nu)
    raw, shortest = kernel.raw_lengthscale, _shortest(data, kernel, order)
    seen: list[tuple[float, np.ndarray]] = []
    unit = 0.3  # the optimiser's first step

    def evaluate(steps: np.ndarray) -> Tensor:
        raw.data.copy_(shortest + unit * raw.new_tensor(steps))
        loss = Candidate(data, kernel, degree).loss(yardstick)
        seen.append((loss.nan_to_num(math.inf).item(), steps.copy()))
        return loss

    @torch.enable_grad()
    def with_gradient(steps: np.ndarray) -> tuple[float, np.ndarray]:
        (gradient,) = torch.autograd.grad(evaluate(steps), raw)
        return seen[-1][0] - origin, unit * gradient[0].nan_to_num(0, 0, 0).cpu().numpy()

    longest = ((20 * data.widths).log() - shortest)[0].item() / unit
    for step in np.linspace(1, longest, 7)[:-1]:
        evaluate(np.full(len(shortest), step))
        if len(seen) > 2 and seen[-1][0] > seen[-2][0] > seen[-3][0]:
            break
    origin, start = min(seen, key=lambda pair: pair[0])
    # Rounding makes the loss of a smooth kernel noisy, so the best point seen is what counts.
    options = {"maxfun": 10, "maxls": 3, "ftol": 3e-3, "gtol": 1e-2}
    bounds = [(0, longest)] * len(start)
    minimize(with_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    raw.copy_(shortest + unit * raw.new_tensor(min(seen, key=lambda pair: pair[0])[1]))
    return kernel


@torch.no_grad()
def fit(data: Collocation, order: int) -> Fitted:
    """The default prior for an equation and conditions of at most this ``order``."""
    few, yardstick = data.thinned(_SEARCHED), _yardstick(data, order)
    short = yardstick if few is data else _yardstick(few, order)

    def candidate(nu: float, degree: int = 0) -> Candidate:
        return Candidate(data, _search(few, short, order, nu, degree), degree)

    nus = [nu for nu in (order + 0.5, order + 2.5) if nu in MATERN_POLYNOMIALS]
    rivals = [candidate(nu) for nu in (*nus, math.inf)]
    best = min(rivals, key=lambda c: c.loss(yardstick).item())
    if isinstance(best.kernel, RBFKernel):
        # A very smooth solution is limited by rounding, in proportion to the kernel's scale. A
        # polynomial mean takes most of that scale away.
        dim, rows = len(data.widths), len(few.values)
        degree = sum(3 * math.comb(dim + p, p) <= rows for p in range(1, _MAX_DEGREE + 1))
        other = candidate(math.inf, degree)
        determined = other.dof == len(data.values) - math.comb(dim + degree, degree)
        if determined and other.error(yardstick) < best.error(yardstick):
            best = other
    # A bias that all rows share hides from the jackknife, but other kernels have other biases.
    shares = [(best.error(yardstick) - c.error(yardstick)).clamp_max(0).exp() for c in rivals]
    gaps = [share * (c.solution.mean - best.solution.mean) for share, c in zip(shares, rivals)]
    inflation = best.inflation(torch.stack(gaps).square().amax(0))
    return Fitted(scaled(best.kernel, best.scale * inflation**2), best.mean, inflation.item())
