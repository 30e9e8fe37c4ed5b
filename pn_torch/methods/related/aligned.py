"""Integrands that are one shape, which x shifts and stretches from row to row.

A wave cos(t x), a peak at t = x or a kink along a curve varies quickly in every input, but slowly
along the level sets of one phase u(x, t). So the kernel has u as a further coordinate,

    k(z, z') = RBF(z, z') Matérn(u(z) - u(z')) + c RBF(z, z'),    u(z) = sum_j w_j phi_j(z),

for z = (x, t) and the monomials phi up to some degree. The search for w starts where the gradients
of u are most nearly parallel to those of the best fit so far, which is an eigenvalue problem.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor

from pn_torch.families import Family, Setting
from pn_torch.families.base import SMOOTHNESS, shared_and_own
from pn_torch.families.gram import Profile, product_form
from pn_torch.functionals import Evaluation
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels import ProductMaternKernel
from pn_torch.kernels.distance import coordinates, squared_distance
from pn_torch.kernels.matern import MATERN_POLYNOMIALS, polynomial_decay
from pn_torch.methods.related.rows import split
from pn_torch.tensors import TINY, Array, on_host

# The prior standard deviations of w, for monomials of degree 1, 2 and 3 in standardised inputs.
_WIDTHS = (0.7, 0.25, 0.06)

# The most monomials, and the nodes that each needs.
_MOST, _NODES_EACH = 36, 3

# The prior median of a lengthscale in z, over the usual one.
_LONGER = 2.0

# The prior standard deviations of the logarithms of w's size, and of c.
_SIZE_WIDTH, _SMOOTH_WIDTH = 1.0, 3.0

# The logarithms of u's standard deviation, of a factor on the lengthscales and of c, to try first.
_STARTS = ((-1, 0, -2), (0, 0, -2), (0, 1, -2), (0, 1, 1), (1, 1, -2), (1, 1, 1), (2, 1, 0))

# The nodes at which gradients are compared, and the step of their differences.
_COMPARED, _STEP = 128, 1e-3


def _monomials(Z: Tensor, factors: Tensor) -> Tensor:
    """``... x P`` products of the columns ``factors``, among which the last stands for 1."""
    padded = torch.nn.functional.pad(Z, (0, 1), value=1.0)
    return math.prod(padded[..., column] for column in factors.mT)  # type: ignore[return-value]


class AlignedKernel(Kernel):
    """k(z, z') = base(z, z') Matérn(u(z) - u(z')) + variance RBF(z, z'), for u = ``phase``.

    The last term has the lengthscales ``smooth``.
    """

    def __init__(
        self, base_kernel: Kernel, nu: float, phase: Any, variance: Tensor, smooth: Tensor
    ) -> None:
        super().__init__()
        self.base_kernel, self.nu, self.phase = base_kernel, nu, phase
        self.variance, self.smooth = variance, smooth

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        def rbf(lengthscale: Tensor) -> Tensor:
            return (squared_distance(x1, x2, lengthscale, diag) / -2).exp()

        base = self.base_kernel
        own = rbf(base.lengthscale) if type(base) is RBFKernel else base.forward(x1, x2, diag=diag)
        ((a, b),) = coordinates(self.phase(x1), self.phase(x2), diag)
        if math.isinf(self.nu):
            along = ((a - b).square() / -2).exp()
        else:
            r = math.sqrt(2 * self.nu) * (a - b).abs()
            along = polynomial_decay(MATERN_POLYNOMIALS[self.nu], r)
        return own * along + self.variance * rbf(self.smooth)


@dataclass(frozen=True, eq=False)
class Aligned(Family):
    """The extra parameters are those of :meth:`_parts`. The smoothness is that along u.

    Attributes:
        degree: That of the phase.
    """

    degree: int = 2

    optional = True
    has_embeddings = False
    is_given = True  # so many parameters can tune the residuals away

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        for degree in (2, 3) if setting.may_sum else ():
            count = len(cls(setting, setting.chart, degree=degree)._factors)
            for log in setting.logarithms * (count <= min(_MOST, len(setting.X) / _NODES_EACH)):
                yield from (cls(setting, setting.chart, nu, log, degree) for nu in SMOOTHNESS[1:])

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        return f"along a phase of degree {self.degree} {super().kind}".strip()

    @cached_property
    def _factors(self) -> Tensor:
        """``P x 3`` columns. If there are too many, those that multiply different x are dropped."""
        X, d = self.setting.X, split(self.chart.measure)[0].dim
        varying = (X.amax(0) > X.amin(0)).nonzero()[:, 0].tolist()
        found = [
            (*own, *[-1] * (3 - degree))
            for degree in range(1, self.degree + 1)
            for own in combinations_with_replacement(varying, degree)
            if degree < 3 or len(varying) < _MOST
        ]
        if len(found) > _MOST:
            found = [own for own in found if len({i for i in own if 0 <= i < d}) < 2]
        return torch.tensor(found, device=X.device).view(-1, 3)

    @cached_property
    def _frame(self) -> tuple[Tensor, Tensor]:
        """The centre and the standard deviations of the measure, on the family's coordinates."""
        draws = self.chart.space.sample(256, 0, "sobol")
        return draws.mean(0), draws.std(0).clamp_min(TINY**0.25)

    def _features(self, Z: Tensor) -> Tensor:
        return _monomials((Z - self._frame[0]) / self._frame[1], self._factors)

    def _phase(self, w: Tensor, Z: Tensor) -> Tensor:
        return self._features(Z) @ w.unsqueeze(-1)

    @cached_property
    def lengthscale(self) -> Tensor:
        return _LONGER * self.chart.lengthscale

    @cached_property
    def _widths(self) -> Tensor:
        return self.lengthscale.new_tensor(_WIDTHS)[(self._factors >= 0).sum(-1) - 1]

    def extra_root(self) -> Tensor:
        logs = self.lengthscale.new_tensor([_SIZE_WIDTH, _SMOOTH_WIDTH]).diag()
        return torch.block_diag(self._widths.diag(), logs, shared_and_own(self.lengthscale, 1, 1))

    def _parts(self, extra: Any) -> tuple[Any, ...]:
        """w over its size, the log of that size, log c, and the log lengthscales of that term."""
        count = len(self._factors)
        return extra[:count], extra[count], extra[count + 1], extra[count + 2 :]

    def stationary(self, **options: Any) -> Kernel:
        return ProductMaternKernel(0.5, **options) if self.nu == 0.5 else RBFKernel(**options)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        w, size, log, ratios = self._parts(extra)
        phase, smooth = partial(self._phase, size.exp() * w), self.chart.lengthscale * ratios.exp()
        return AlignedKernel(kernel, self.nu, phase, log.exp(), smooth)

    def closed_form(self, Z: Array) -> ClosedForm:
        d, smooth, end = Z.shape[-1], math.isinf(self.nu), Z.shape[-1] + len(self.extra_root())
        base = product_form(Z, 0.5 if self.nu == 0.5 else math.inf, on_host(self.lengthscale))
        added = product_form(Z, math.inf, on_host(self.chart.lengthscale))
        features = on_host(self._features(self.lengthscale.new_tensor(Z))).T

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            w, size, log, ratios = self._parts(theta[d:end])
            (own, of_own), (other, of_other) = base(theta), added(ratios)
            u = np.exp(size) * w @ features
            gaps = u[:, None] - u
            profile = Profile(self.nu, gaps**2 / 2 if smooth else (2 * self.nu) ** 0.5 * abs(gaps))
            along = profile.values()
            matrix = own * along

            def slopes() -> Iterator[Array]:
                yield from (block * along for block in of_own)
                stretch = -matrix * profile.log_slopes()
                rates = np.exp(size) * stretch * gaps / (gaps**2 + TINY**0.5)
                yield from ((rates * (phi[:, None] - phi))[None] for phi in features)
                yield np.stack([stretch, np.exp(log) * other])
                yield from (np.exp(log) * block for block in of_other)

            return matrix + np.exp(log) * other, slopes()

        return form

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        other, theta = best or (None, None)
        if not isinstance(other, Family) or theta is None:
            return super().starts(best)
        theta, rows = theta[: len(other.root)], []
        ratios, extra, noise = other.split(theta)
        if isinstance(other, Aligned):
            w, size, *rest = other._parts(extra)
            w = (self._factors.unsqueeze(1) == other._factors).all(-1).to(w) @ w
            rows = [torch.hstack([ratios, w, size + step, *rest, noise]) for step in (0, -0.5, 0.5)]
            if other.kind == self.kind:
                return torch.stack(rows)
        zeros = torch.zeros_like(self.lengthscale)
        for w in self._directions(other, theta):
            for size, step, log in zeros.new_tensor(_STARTS):
                rows.append(torch.hstack([zeros + step, w, size, log, zeros, noise]))
        return torch.stack(rows)

    def _directions(self, other: Family, theta: Tensor) -> Tensor:
        """For each degree, w that maximises ``sum (grad u . g)^2 / sum |grad u|^2 |g|^2``.

        g is the gradient of the ``other`` family's fit. The highest degree has its second best too.
        """
        data = subset(Data(Evaluation(self.setting.X), self.setting.Y), 2 * _COMPARED)
        Z, d = self.chart(data.X[:_COMPARED]), len(self.lengthscale)
        steps = torch.nn.functional.pad(_STEP * self._frame[1].diag(), (0, 0, 0, 1))
        moved = (Z.unsqueeze(1) + steps * (self._frame[0] - Z).unsqueeze(1).sign()).flatten(0, 1)
        X = self.chart.measure.unstandardize(moved) if self.chart.label else moved
        means = Hypothesis(other, data)(theta)(Evaluation(X)).mean[0].unsqueeze(-1)
        values = torch.cat([means, self._features(moved)], -1).view(len(Z), d + 1, -1)
        changes = ((values[:, :-1] - values[:, -1:]) / _STEP).nan_to_num(0, 0, 0)
        g, slopes = changes[..., :1], changes[..., 1:] * self._widths
        squares = g.square().sum(1, keepdim=True)
        weights = 1 / (squares + squares.mean() + TINY)
        along = (g.mT @ slopes * weights.sqrt())[:, 0]
        whole = (slopes * (squares * weights).sqrt()).flatten(0, 1)
        whole = whole.mT @ whole
        ridge = (1e-3 * whole.diagonal().mean() + TINY**0.5) * torch.eye(len(whole)).to(whole)
        found, degrees = [], (self._factors >= 0).sum(-1)
        for count in ((degrees <= degree).sum() for degree in range(1, self.degree + 1)):
            whitener = torch.linalg.cholesky((whole + ridge)[:count, :count]).inverse()
            _, vectors = torch.linalg.eigh((own := along[:, :count] @ whitener.mT).mT @ own)
            top = vectors[:, -1 - int(count == len(whole)) :].mT @ whitener
            found.append(torch.nn.functional.pad(top, (0, len(whole) - int(count))))
        W = torch.cat(found) * self._widths
        return W / (W @ self._features(Z).mT).std(-1, keepdim=True).clamp_min(TINY**0.25)
