"""One prior on collocation data, and the checks on it that do not trust the prior."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky, solve_triangular
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.models import PolynomialMean
from pn_torch.tensors import EPS, TINY

# Without a node that the problem cannot do without, such as an end of an interval, the variance
# explodes. That says nothing about the full solution, so one node may add this multiple at most.
_LEVERAGE = 12.0

# A fit may miss its own data by this share of the solution's variation, and a known smooth
# solution by this share of its own.
_INTERPOLATION, _CONSISTENCY = 1e-5, 0.2

# On a grid, the lengthscales may differ by about this factor, relative to the box.
_ANISOTROPY = 2.5


class Yardstick(NamedTuple):
    """How much each of ``N`` rows matters to the solution, and how much the solution varies."""

    importance: Tensor
    variance: Tensor


class Candidate:
    """The data under a kernel of unit scale and an unknown polynomial mean of ``degree``.

    Attributes:
        scale: The scale of the kernel that maximises the likelihood.
        residuals: What leaving out each row gets wrong there.
    """

    def __init__(self, data: Collocation, kernel: Kernel, degree: int = 0) -> None:
        self.data, self.kernel, self.mean = data, kernel, PolynomialMean(degree, data.bounds)
        prior = Prior(kernel, self.mean, data.functional.dim, data.values.new_zeros(1))
        self.process = Conditioned(prior, Observation(data.functional, data.values))
        solver, fit = self.process.solver, self.process.fit
        self.dof, self.dual = max(float(solver.dof), 1.0), fit.dual[:, 0]
        self.scale = fit.quadratic[0] / self.dof + TINY / EPS
        self.precision = solver.precision()
        # A row that only fixes the mean has no residual.
        own = self.precision.diagonal() * self.process.observed.prior_variance > 1e-10
        self.diagonal = torch.where(own, self.precision.diagonal(), 1.0)
        self.residuals = own * self.dual / self.diagonal

    @cached_property
    def solution(self) -> Marginal:
        """The solution at the probes."""
        return self.process(Evaluation(self.data.probes))

    @cached_property
    def influence(self) -> Tensor:
        """The solution's squared weights on the rows, ``probes x N``."""
        most = _LEVERAGE * self.solution.model_variance.unsqueeze(-1) * self.diagonal
        return self.solution.weights.square().minimum(most)

    def error(self, yardstick: Yardstick) -> Tensor:
        """The log of the solution's error as the residuals suggest it, plus two steep penalties."""
        importance, variance = yardstick
        # A kernel that is far too smooth can pass the data off as its own rounding errors.
        jitter = EPS * len(importance) * self.process.observed.prior_variance
        ignored = importance @ (jitter * self.dual).square() / (_INTERPOLATION**2 * variance)
        # One that is too short, even in one input, satisfies the equation at the nodes by wiggles.
        points, rows, truth = self.data.trial
        found = self.process(Evaluation(points)).weights @ rows
        missed = (found - truth).square().mean() / (_CONSISTENCY**2 * truth.var())
        penalty = (ignored**2).log1p() + (missed**4).log1p()
        return (importance @ self.residuals.square() + TINY).log() / 2 + penalty

    def loss(self, yardstick: Yardstick) -> Tensor:
        """Minus the log posterior per row, plus :meth:`error`."""
        misfit = (self.process.solver.log_det + self.dof * self.scale.log()) / 2
        prior = self.kernel.lengthscale_prior.log_prob(self.kernel.lengthscale).sum()
        # On a grid, a kernel that ignores an input would count each line's values as many.
        ratios = self.kernel.lengthscale / self.data.widths
        stretch = ratios.max() / ratios.min() / _ANISOTROPY if any(self.data.lines()) else 0 * prior
        return (misfit - prior) / len(self.dual) + self.error(yardstick) + (stretch**16).log1p()

    def jackknives(self) -> Iterator[Tensor]:
        """At each probe, the sum of the squared changes that leaving out each row would make.

        On a grid, the nodes of a line vouch for each other and share their errors, so then whole
        lines are left out too, in each direction. That doubles a gap, so half the sum counts.
        """
        yield self.influence @ self.residuals.square()
        weights, most = self.solution.weights, _LEVERAGE * self.solution.model_variance
        for lines in self.data.lines():
            total = torch.zeros_like(most)
            for rows in lines:
                root = cholesky(self.precision[rows][:, rows], tries=MAX_TRIES)
                own = solve_triangular(root, weights[:, rows].mT)
                change = own.mT @ solve_triangular(root, self.dual[rows, None])
                total += change[:, 0].square() * (most / own.square().sum(0)).clamp_max(1)
            yield total / 2

    def doubt(self) -> Tensor:
        """At each probe, the largest of the jackknives, plus the variance of rounding."""
        rounding = 64 * EPS * self.solution.mean.abs().max()
        return torch.stack(list(self.jackknives())).amax(0) + rounding**2

    def inflation(self, variances: Tensor, share: float) -> float:
        """The factor, 1 or more, on the band that covers ``variances`` at a share of probes."""
        # A check that rests on few residuals is itself uncertain, as Student's t allows for.
        allowance = (1 + 8 / self.data.sizes[-1]) ** 2
        ratio = allowance * variances / (self.scale * self.solution.model_variance)
        return ratio.quantile(share).clamp_min(1).sqrt().item()
