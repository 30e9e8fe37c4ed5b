"""Choose a prior for collocation data, and widen it until its band holds.

The marginal likelihood alone is a poor guide here. It counts all rows alike, whatever they do to
the solution, and it is easily flattered by a right-hand side or boundary values that are constant.
So a kernel is also judged by its leave-one-out residuals, weighted by their effect on the solution.
"""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel, RBFKernel
from gpytorch.means import Mean
from scipy.optimize import minimize
from torch import Tensor

from pn_torch.kernels import RadialMaternKernel
from pn_torch.kernels.matern import MATERN_POLYNOMIALS
from pn_torch.methods.pde.candidate import Candidate, Yardstick
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.nodes import spacing
from pn_torch.models import PolynomialMean
from pn_torch.models.hyperparameters import log_normal, scaled
from pn_torch.tensors import EPS, TINY

# Lengthscales are searched on at most this many rows.
_SEARCHED = 600

# A rival loses its say in the band once its loss is this much above the least.
_DECISIVE = 1.5

_MAX_DEGREE = 8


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
    return ((1.2 + 1.4 / spare) * spacing(data.sizes[-1], dim) ** power * data.widths).log()


def _reference(data: Collocation, order: int) -> tuple[Candidate, Yardstick]:
    """A stable kernel that is not fitted, and from it one yardstick for all candidates."""
    kernel = _kernel(data, order + 1.5)
    kernel.raw_lengthscale.copy_(_shortest(data, kernel, order) + 0.5)
    reference = Candidate(data, kernel)
    values = reference.solution.mean
    variance = values.var() + (1e6 * EPS * values.norm()).square() + TINY / EPS**2
    return reference, Yardstick(reference.influence.mean(0), variance)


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
    if data.is_constant:
        warnings.warn(
            "Every value seen agrees with a constant solution, so its scale is unknown and the "
            "band is a guess. If the problem has narrow features, use more nodes.",
            stacklevel=4,
        )
        size = data.values.abs().max()
        kernel = _kernel(data, order + 0.5)
        kernel.lengthscale = data.widths
        return Fitted(scaled(kernel, torch.where(size > 0, size, 1.0) ** 2), PolynomialMean(), 1.0)
    few, (reference, yardstick) = data.thinned(_SEARCHED), _reference(data, order)
    short = yardstick if few is data else _reference(few, order)[1]

    def candidate(nu: float, degree: int = 0) -> Candidate:
        return Candidate(data, _search(few, short, order, nu, degree), degree)

    nus = [nu for nu in (order + 0.5, order + 2.5) if nu in MATERN_POLYNOMIALS]
    rivals = [reference, *map(candidate, (*nus, math.inf))]
    losses = torch.stack([rival.loss(yardstick) for rival in rivals])
    best = rivals[int(losses.argmin())]
    if isinstance(best.kernel, RBFKernel):
        # A very smooth solution is limited by rounding, in proportion to the kernel's scale. A
        # polynomial mean takes most of that scale away.
        dim, rows = len(data.widths), len(few.values)
        degree = sum(3 * math.comb(dim + p, p) <= rows for p in range(1, _MAX_DEGREE + 1))
        other = candidate(math.inf, degree)
        determined = other.dof == len(data.values) - math.comb(dim + degree, degree)
        if determined and other.error(yardstick) < best.error(yardstick):
            best = other
    # The band covers the kernel's own doubt nearly everywhere. A rival that does nearly as well
    # has a say too, also by its distance: a bias that all rows share hides from a jackknife.
    gaps = torch.stack([rival.error(yardstick) for rival in rivals]) - best.error(yardstick)
    shares = (-gaps.maximum(losses - losses.min() - _DECISIVE).clamp_min(0).square()).exp()
    doubts = [
        share * (rival.doubt() + (rival.solution.mean - best.solution.mean).square())
        for share, rival in zip(shares, rivals)
    ]
    inflation = max(best.inflation(best.doubt(), 0.9), *(best.inflation(v, 0.75) for v in doubts))
    return Fitted(scaled(best.kernel, best.scale * inflation**2), best.mean, inflation)
