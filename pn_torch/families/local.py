"""Jumps, kinks, peaks and fronts: a lengthscale that varies in space, along axes at any angle.

Adaptive nodes crowd where the function is hard, so their spacing shows where the lengthscale is
short. The kernel is that of Paciorek and Schervish (2004), *Nonstationary Covariance Functions for
Gaussian Process Regression*, with the local factor rho(x) = (spacing near x)^power exp(slope . x).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from scipy.linalg.lapack import dsyev
from scipy.special import expit
from torch import Tensor

from pn_torch.families.base import Family
from pn_torch.families.gram import Profile
from pn_torch.families.setting import Setting
from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels.distance import coordinates, squared_distance
from pn_torch.kernels.matern import decay, matern
from pn_torch.tensors import TINY, Array

#: The most inputs.
LOCAL_DIM = 4

# A larger power would let sparse nodes pass for a sign that the function is smooth there.
_MOST_POWER = 1.3

# A plateau would pay for any slope, which leaves the other side with no correlation at all.
_MOST_SLOPE = 1.0

# The prior standard deviations of the power's logit, the slopes and the shears.
_POWER_WIDTH, _SLOPE_WIDTH, _SHEAR_WIDTH = 1.5, 0.7, 1.0


class LocalKernel(Kernel):
    """k = (rho rho' / r^2)^(d/2) Matérn(‖A (x - x')‖ / r), with r^2 = (rho^2 + rho'^2) / 2.

    Its points have ``d + 1`` coordinates, the last of which is the log of the local spacing.

    Args:
        nu: The smoothness.
        metric: The ``d x d`` matrix A.
        loadings: ``d + 1`` factors, whose product with a point is log rho.
    """

    is_level = True

    def __init__(self, nu: float, metric: Tensor, loadings: Tensor) -> None:
        super().__init__()
        self.nu, self.metric, self.loadings = nu, metric, loadings

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        left, right = ((x @ self.loadings[:, None]).exp() for x in (x1, x2))
        ((a, b),) = coordinates(left, right, diag)
        inverse = 2 / (a * a + b * b)
        squares = squared_distance(
            x1[..., :-1] @ self.metric, x2[..., :-1] @ self.metric, 1.0, diag
        )
        overlap = (a * b * inverse) ** (len(self.metric) / 2)
        if math.isinf(self.nu):
            return overlap * decay(squares * inverse, 0.5)
        r = (2 * self.nu * squares * inverse).clamp(TINY, 1e6).sqrt()
        return overlap * matern(self.nu, r)


class Local(Family):
    """The extra parameters are the ``d`` slopes, the power, and the shears that turn the axes."""

    label = "with a local lengthscale"
    optional = refines = True
    has_embeddings = False
    is_local = True
    own_scale = 0.0
    optimism = 3.0  # the lengthscale follows the spacing of all nodes, the left-out one included

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        # On the sphere it is likelier for any rough field, yet integrates it worse.
        applies = setting.may_sum and setting.chart.space.dim <= LOCAL_DIM and not setting.on_sphere
        for log in setting.logarithms if applies else ():
            yield from cls.ladder(setting, setting.chart, log)

    def extra_root(self) -> Tensor:
        d = len(self.lengthscale)
        widths = [_SLOPE_WIDTH] * d + [_POWER_WIDTH] + [_SHEAR_WIDTH] * math.comb(d, 2)
        return self.lengthscale.new_tensor(widths).diag()

    def kernel(self, theta: Tensor) -> Kernel:
        (ratios, extra, _), d = self.split(theta), len(self.lengthscale)
        above = tuple(torch.triu_indices(d, d, 1, device=theta.device))
        shears = theta.new_zeros(d, d).index_put(above, extra[d + 1 :])
        metric = torch.matrix_exp(shears + shears.mT - ratios.diag())
        slopes = _MOST_SLOPE * (extra[:d] / _MOST_SLOPE).tanh()
        loadings = torch.cat([slopes, _MOST_POWER * extra[d : d + 1].sigmoid()])
        return LocalKernel(self.nu, metric, loadings)

    def closed_form(self, Z: Array) -> ClosedForm:
        """The derivative of A^2 = exp(2 S) is that of Daleckii and Krein, in S's eigenvectors."""
        d, X = self.width - 1, np.ascontiguousarray(Z[:, :-1].T)
        gaps, pairs = (X[:, :, None] - X[:, None]).reshape(d, -1), np.triu_indices(d, 1)
        # S is linear in the log lengthscales and the shears, with these derivatives.
        axes = np.eye(d)
        sheared = axes[pairs[0], :, None] * axes[pairs[1], None]
        directions = np.concatenate([-axes[:, :, None] * axes, sheared + sheared.swapaxes(1, 2)])
        of_metric = np.r_[:d, 2 * d + 1 : d + 1 + len(directions)]

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            logs, vectors, _ = dsyev(directions.T @ theta[of_metric])
            turned = (vectors * np.exp(logs)).T @ gaps
            squares = np.square(turned).sum(0).reshape(len(Z), -1)
            bounded, power = np.tanh(theta[d : 2 * d] / _MOST_SLOPE), expit(theta[2 * d])
            rho = np.exp(Z @ np.append(_MOST_SLOPE * bounded, _MOST_POWER * power))
            inverse = 2 / (rho[:, None] ** 2 + rho**2)
            scaled = squares * inverse
            profile = Profile(
                self.nu, scaled / 2 if math.isinf(self.nu) else np.sqrt(2 * self.nu * scaled)
            )
            matrix = profile.values() * np.sqrt(rho[:, None] * rho * inverse) ** d

            def slopes() -> Iterator[Array]:
                rates, apart = profile.log_slopes(), logs[:, None] - logs
                ratios = np.divide(np.sinh(apart), apart, np.ones((d, d)), where=apart != 0)
                # In the turned coordinates, each direction changes the squares by a quadratic form.
                forms = (vectors.T @ directions @ vectors * ratios).reshape(-1, d * d)
                changes = forms @ (turned[:, None] * turned).reshape(d * d, -1)
                changes *= (-matrix * rates / (squares + TINY**0.5)).ravel()
                changes = changes.reshape(-1, *matrix.shape)
                yield changes[:d]
                own = matrix * (d / 2 + (rates - d) * inverse * (rho[:, None] ** 2 / 2))
                loadings = np.append(1 - bounded**2, _MOST_POWER * power * (1 - power))
                half = own * (Z * loadings).T[:, :, None]
                yield half + half.swapaxes(1, 2)
                if d > 1:
                    yield changes[d:]

            return matrix, slopes()

        return form

    @cached_property
    def width(self) -> int:
        return len(self.lengthscale) + 1

    @cached_property
    def _nodes(self) -> tuple[Tensor, Tensor, Tensor]:
        """The nodes' centre, the nodes in lengthscales from it, and their squared gaps."""
        Z = self.chart(self.setting.X) / self.lengthscale
        squares = squared_distance(Z, Z, 1.0, False)
        gaps = squares.topk(min(Z.shape[-1] + 2, len(Z)), largest=False).values[:, 1:].mean(-1)
        center = Z.mean(0)
        return center, Z - center, gaps + TINY**0.25

    @cached_property
    def _typical(self) -> Tensor:
        return self._log_spacing(self._nodes[1]).quantile(0.75)

    def _log_spacing(self, Z: Tensor) -> Tensor:
        """A smooth minimum over the nodes of sqrt(distance^2 + that node's gap^2)."""
        _, nodes, gaps = self._nodes
        sharpness = 1 if Z.shape[-1] == 1 else 2
        inverse = (squared_distance(Z, nodes, 1.0, False) + gaps).reciprocal()
        return (inverse**sharpness).sum(-1).log() / (-2 * sharpness)

    def coordinates(self, X: Tensor) -> Tensor:
        Z = self.chart(X) / self.lengthscale - self._nodes[0]
        return torch.cat([Z, (self._log_spacing(Z) - self._typical).unsqueeze(-1)], -1)
