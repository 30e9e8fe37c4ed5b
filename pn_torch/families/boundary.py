"""A latent process for values of which many only say on which side of a boundary a node lies.

With standardised inputs z, their relevances r of length 1, and u = r z, the kernel is

    s (c + v_1 u.u' + v_2 (u.u')^2 + v_3 q(z) q(z') + v_4 Matérn-3/2(‖u - u'‖ / l) + v_5 [z = z']),

for q = ‖z‖^2 - d over its deviation. The shares v add up to 1. They stand for a plane, a quadric, a
ball, a boundary of any shape, and sides that the inputs do not explain. With only the last, the
posterior of a side's mass is about the binomial one. All parameters maximise the evidence.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.families.setting import Chart
from pn_torch.functionals import Evaluation
from pn_torch.gp.classifier import Sites, propagate
from pn_torch.gp.conditioned import Conditioned, ConditionedMarginal, Observation
from pn_torch.gp.prior import Prior
from pn_torch.inference.gram import AutogradGram
from pn_torch.optimize import descend
from pn_torch.tensors import Array, on_host

# c. It gives the mass of a side about Jeffreys's prior.
_OFFSET = 3.0

# The prior medians and standard deviations of the logarithms of v before it is normalised, l and s.
_MEDIANS, _WIDTHS = (0.0, -2.0, -3.0, -1.5, -4.0, 0.0, 0.0), (3.0, 3.0, 3.0, 3.0, 3.0, 0.7, 3.0)

# The prior standard deviation of a log relevance.
_RELEVANCE = 0.8

# The rows on which parameters are searched, the evaluations of a search, and its tolerance.
_ROWS, _EVALUATIONS, _TOLERANCE = 192, 30, 0.02

# No parameter goes further from its median, in standard deviations.
_FARTHEST = 5.0


class BoundaryKernel(Kernel):
    """That kernel without its last term, whose variance is ``nugget``."""

    def __init__(self, theta: Tensor) -> None:
        super().__init__()
        relevance, logs = theta[: -len(_MEDIANS)], theta[-len(_MEDIANS) :]
        logs = theta.new_tensor(_MEDIANS) + theta.new_tensor(_WIDTHS) * logs
        self.rates = (2 * _RELEVANCE * relevance).softmax(0).sqrt()
        self.unit, self.scale = logs[5].exp() / math.sqrt(3), logs[6].exp()
        self.shares = logs[:5].softmax(0)
        self.nugget = self.scale * self.shares[4]

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        a, b, v = x1 * self.rates, x2 * self.rates, self.shares
        inner, left, right = a @ b.mT, a.square().sum(-1, True), b.square().sum(-1, True).mT
        r = (left + right - 2 * inner).clamp_min(1e-30).sqrt() / self.unit
        # With relevances of its own, a ball in many inputs could take in any few nodes.
        radial = (x1.square() - 1).mean(-1, True) * (x2.square() - 1).sum(-1, True).mT * v[2] / 2
        total = _OFFSET + inner * (v[0] + v[1] * inner) + radial + v[3] * (1 + r) * (-r).exp()
        return self.scale * total


def _covariance(theta: Tensor, Z: Tensor) -> Tensor:
    kernel = BoundaryKernel(theta)
    return kernel.forward(Z, Z) + kernel.nugget * torch.eye(len(Z)).to(Z)


class Boundary:
    """That process, given the ``2 x n`` lower and upper bounds of its values, of about unit size.

    Attributes:
        sites: What the bounds say.
        nugget: The variance of the last term, which the marginals leave out.
    """

    def __init__(self, chart: Chart, X: Tensor, bounds: Tensor) -> None:
        self.chart = chart
        Z, known = self._scaled(X), on_host(bounds)
        # The rarer kinds of rows say the most, so all of them are searched on if they are few.
        order = np.random.default_rng(0).permutation(len(X))
        kinds = ([1, 2] @ np.isinf(known))[order]
        counts = np.bincount(kinds)[kinds]
        rows = order[np.argsort(np.linspace(0.01, 1, len(X)) * np.sqrt(counts))[:_ROWS]]
        theta = Z.new_tensor(_likeliest(Z[rows.tolist()], known[:, rows]))
        self.sites = propagate(on_host(_covariance(theta, Z)), known[0], known[1])
        kernel = BoundaryKernel(theta)
        self.nugget = kernel.nugget
        values, noise = map(Z.new_tensor, self.sites[:2])
        seen = Observation(Evaluation(Z), values, noise)
        self.process = Conditioned(Prior(kernel, ZeroMean(), len(Z.mT), self.nugget[None]), seen)

    def _scaled(self, X: Tensor) -> Tensor:
        center, spread = self.chart.moments
        return (self.chart(X) - center) / spread

    def __call__(self, X: Tensor) -> ConditionedMarginal:
        return self.process(Evaluation(self._scaled(X)))


def _likeliest(Z: Tensor, bounds: Array) -> Array:
    """The mode of theta, whose prior is standard normal."""
    sites: Sites | None = None

    def loss(theta: Array) -> tuple[float, Array]:
        nonlocal sites
        gram = AutogradGram(_covariance, Z, Z, theta)
        sites = propagate(gram.matrix, bounds[0], bounds[1], sites)
        return theta @ theta / 2 - sites.log_evidence, theta - gram.gradient(sites.slope)

    start = np.zeros(len(Z.mT) + len(_MEDIANS))
    box = [start - _FARTHEST, start + _FARTHEST]
    with np.errstate(all="ignore"):
        return descend(loss, start, _EVALUATIONS, box, 0.5, _TOLERANCE, 5)[0]
