"""Integrands that are one shape, which x shifts and stretches from row to row.

A wave cos(t x), a peak at t = x or a kink along a curve varies quickly in every input, but slowly
along the level sets of one phase u(x, t). So the kernel has u as a further coordinate,

    k(z, z') = RBF(z, z') Matérn(u(z) - u(z')),    u(z) = exp(s) sum_j w_j phi_j(z),

for z = (x, t) and the monomials phi up to some degree. The search for w starts where the gradients
of u are most nearly parallel to those of the best fit so far, which is an eigenvalue problem.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel, RBFKernel
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from pn_torch.families import Family, Setting
from pn_torch.families.base import SMOOTHNESS, shared_and_own
from pn_torch.families.gram import Profile, product_form
from pn_torch.functionals import Evaluation
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import ClosedForm
from pn_torch.inference.likelihood import Likelihood
from pn_torch.kernels import ProductMaternKernel
from pn_torch.kernels.distance import coordinates, squared_distance
from pn_torch.kernels.matern import decay, matern
from pn_torch.methods.related.rows import split
from pn_torch.optimize import newton
from pn_torch.tensors import TINY, Array, on_host, product_of

# The prior standard deviations of w, for monomials of degree 1, 2 and 3 in standardised inputs.
_WIDTHS = (0.7, 0.25, 0.06)

# Those of s, and of the log of a background's variance.
_SIZE_WIDTH, _BACKGROUND_WIDTH = 1.0, 3.0

# The most monomials, and the distinct points x that each needs.
_MOST, _NODES_EACH = 36, 3

# The prior median of a lengthscale in z, over the usual one.
_LONGER = 2.0

# The logarithms of u's standard deviation, of a factor on the lengthscales and of a background's
# variance, that are tried first.
_STARTS = ((-1, -1, -2), (-1, 0, -2), (0, 0, -2), (0, 1, 1), (1, 1, -2), (2, 1, 0))

# The smoothness of a first search, its most evaluations, and the gain at which it stops.
_COARSE_NU, _EVALUATIONS, _TOLERANCE = 2.5, 30, 0.5

# A plateau holds this share of the values, within the second share of an end of their range.
_PLATEAU, _TIED = 0.1, 1e-4

# The nodes at which gradients are compared, and the step of their differences.
_COMPARED, _STEP = 128, 1e-3


def _has_plateau(Y: Tensor, logarithm: bool) -> bool:
    """There the phase is free. The likelihood would fold it, and be sure of what lies beyond."""
    values = Y.abs().log() if logarithm else Y
    lower, upper = values.aminmax(dim=0)
    gaps = torch.stack([values - lower, upper - values])
    tied = (gaps <= _TIED * (upper - lower)).sum(1) - 1
    return bool((tied > _PLATEAU * len(Y)).any())


class AlignedKernel(Kernel):
    """k(z, z') = base(z, z') Matérn(u(z) - u(z')) + c RBF(z, z'), for u = ``phase``.

    The ``background`` holds the logarithms of c and of that kernel's lengthscales, or nothing.
    """

    def __init__(
        self, base_kernel: Kernel, nu: float, phase: Callable[[Tensor], Tensor], background: Tensor
    ) -> None:
        super().__init__()
        self.base_kernel, self.nu, self.phase, self.background = base_kernel, nu, phase, background

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        def rbf(lengthscale: Tensor) -> Tensor:
            return decay(squared_distance(x1, x2, lengthscale, diag), 0.5)

        base, background = self.base_kernel, self.background.exp()
        own = rbf(base.lengthscale) if type(base) is RBFKernel else base.forward(x1, x2, diag=diag)
        ((a, b),) = coordinates(self.phase(x1), self.phase(x2), diag)
        if math.isinf(self.nu):
            own = own * decay((a - b).square(), 0.5)
        else:
            own = own * matern(self.nu, math.sqrt(2 * self.nu) * (a - b).abs())
        return own + background[0] * rbf(background[1:]) if len(background) else own


@dataclass(frozen=True, eq=False)
class Aligned(Family):
    """The extra parameters are w, s, and any of a background. The smoothness is that along u.

    Attributes:
        degree: That of the phase.
        background: Whether a smooth function with lengthscales of its own is added.
    """

    degree: int = 2
    background: bool = False

    optional = True
    has_embeddings = False
    is_given = is_flexible = True  # so many parameters can tune the residuals away

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if setting.chart.corners:  # a phase is a polynomial in ordered inputs
            return
        # Rows that share a few points would let the phase take any course between those.
        points = setting.X[:, : split(setting.charts.measure)[0].dim].unique(dim=0)
        chart, most = setting.chart, min(_MOST, len(points) / _NODES_EACH) * setting.may_sum
        degrees = [d for d in (2, 3) if 0 < len(cls(setting, chart, degree=d)._factors) <= most]
        logs = [log for log in setting.logarithms if not _has_plateau(setting.Y, log)]
        for degree, background in zip(degrees[:1] + degrees[-1:], (False, True)):
            for log in logs:
                yield from (
                    cls(setting, chart, nu, log, degree, background) for nu in SMOOTHNESS[1:]
                )

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        own = f"along a phase of degree {self.degree}" + " with a background" * self.background
        return f"{own} {super().kind}".strip()

    @cached_property
    def _factors(self) -> Tensor:
        """The ``P x 3`` columns in each monomial, or -1. If many, none multiplies different x."""
        X, d = self.setting.X, split(self.chart.measure)[0].dim
        varying = (X.amax(0) > X.amin(0)).nonzero()[:, 0].tolist()[: _MOST + 1]
        found = [
            (*own, *[-1] * (3 - degree))
            for degree in range(1, self.degree + 1)
            for own in combinations_with_replacement(varying, degree)
        ]
        if len(found) > _MOST:
            found = [own for own in found if len({i for i in own if 0 <= i < d}) < 2]
        return torch.tensor(found, dtype=torch.long, device=X.device).view(-1, 3)

    @cached_property
    def _frame(self) -> tuple[Tensor, Tensor]:
        """The centre and the standard deviations of the measure, on the family's coordinates."""
        draws = self.chart.space.sample(256, 0, "sobol")
        spread = draws.std(0)
        return draws.mean(0), spread.where(spread > _STEP * self.lengthscale, self.lengthscale)

    def _features(self, Z: Tensor) -> Tensor:
        padded = torch.nn.functional.pad((Z - self._frame[0]) / self._frame[1], (0, 1), value=1.0)
        return product_of(padded[..., column] for column in self._factors.mT)

    def _phase(self, w: Tensor, Z: Tensor) -> Tensor:
        return self._features(Z) @ w.unsqueeze(-1)

    @cached_property
    def lengthscale(self) -> Tensor:
        return _LONGER * self.chart.lengthscale

    @cached_property
    def _widths(self) -> Tensor:
        return self.lengthscale.new_tensor(_WIDTHS)[(self._factors >= 0).sum(-1) - 1]

    def extra_root(self) -> Tensor:
        size, variance = self.lengthscale.new_tensor([_SIZE_WIDTH, _BACKGROUND_WIDTH])
        background = [variance, shared_and_own(self.lengthscale, 1, 1)] * self.background
        return torch.block_diag(self._widths.diag(), size, *background)

    def _parts(self, extra: Any) -> tuple[Any, Any, Any]:
        """w, s, and the logarithms of a background's variance and lengthscales."""
        count = len(self._factors)
        return extra[:count], extra[count], extra[count + 1 :]

    def stationary(self, **options: Any) -> Kernel:
        return ProductMaternKernel(0.5, **options) if self.nu == 0.5 else RBFKernel(**options)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        w, size, logs = self._parts(extra)
        logs = logs + torch.nn.functional.pad(self.chart.lengthscale.log(), (1, 0))[: len(logs)]
        return AlignedKernel(kernel, self.nu, partial(self._phase, size.exp() * w), logs)

    def closed_form(self, Z: Array) -> ClosedForm:
        d, smooth, end = Z.shape[-1], math.isinf(self.nu), Z.shape[-1] + len(self.extra_root())
        base = product_form(Z, 0.5 if self.nu == 0.5 else math.inf, on_host(self.lengthscale))
        added = self.background and product_form(Z, math.inf, on_host(self.chart.lengthscale))
        features = on_host(self._features(self.lengthscale.new_tensor(Z))).T

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            (w, size, logs), (own, of_own) = self._parts(theta[d:end]), base(theta)
            u = np.exp(size) * w @ features
            gaps = u[:, None] - u
            profile = Profile(self.nu, gaps**2 / 2 if smooth else (2 * self.nu) ** 0.5 * abs(gaps))
            along = profile.values()
            matrix, (other, of_other) = own * along, added(logs[1:]) if added else (own, iter(()))

            def slopes() -> Iterator[Array]:
                yield from (block * along for block in of_own)
                stretch = -matrix * profile.log_slopes()
                rates = np.exp(size) * stretch * gaps / (gaps**2 + TINY**0.5)
                yield from ((rates * (phi[:, None] - phi))[None] for phi in features)
                yield stretch[None]
                if added:
                    yield np.exp(logs[0]) * other[None]
                    yield from (np.exp(logs[0]) * block for block in of_other)

            return matrix + np.exp(logs[0]) * other if added else matrix, slopes()

        return form

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        other, theta = best or (None, None)
        if not isinstance(other, Family) or theta is None:
            return super().starts(best)
        theta, rows, zeros = theta[: len(other.root)], [], torch.zeros_like(self.lengthscale)
        ratios, extra, noise = other.split(theta)

        def row(ratios: Tensor, w: Tensor, size: Tensor, log: Tensor) -> Tensor:
            return torch.hstack([ratios, w, size, *[log, zeros] * self.background, noise])

        if isinstance(other, Aligned):
            w, size, _ = other._parts(extra)
            if other.kind == self.kind:
                return self._around(theta)
            w = (self._factors.unsqueeze(1) == other._factors).all(-1).to(w) @ w
            rows = [row(ratios + step, w, size, log) for _, step, log in zeros.new_tensor(_STARTS)]
        for w in self._directions(other, theta):
            rows += [row(zeros + step, w, s, log) for s, step, log in zeros.new_tensor(_STARTS)]
        return self._around(self._coarse(rows))

    def _around(self, theta: Tensor) -> Tensor:
        """``theta``, and the same with a slower or a faster phase, or shorter lengthscales."""
        d, steps = len(self.lengthscale), theta.new_zeros(5, len(theta))
        steps[:, d + len(self._factors)] = steps.new_tensor([0, -0.5, 0.5, 0, 0.5])
        steps[3:, :d] = -0.7
        return theta + steps

    @cached_property
    def _data(self) -> Data:
        return subset(Data(Evaluation(self.setting.X), self.setting.Y), 2 * _COMPARED)

    def _coarse(self, starts: list[Tensor]) -> Tensor:
        """The mode under a rougher kernel. A smooth one punishes a phase that is nearly right."""
        model = Hypothesis(replace(self, nu=_COARSE_NU), self._data).model

        def at(theta: Array) -> Likelihood | None:
            with suppress(NanError, NotPSDError):
                return Likelihood(model, theta)
            return None

        found = min(filter(None, map(at, map(on_host, starts))), key=lambda f: f.loss, default=None)
        if found is None:
            return starts[0]
        bounds = [np.full(len(self.root), end) for end in self.bounds]
        return self.root.new_tensor(newton(at, found, _EVALUATIONS, bounds, _TOLERANCE).theta)

    def _directions(self, other: Family, theta: Tensor) -> Tensor:
        """For each degree, the w that maximises ``sum (grad u . g)^2 / sum |grad u|^2 |g|^2``.

        g is the gradient of the ``other`` family's fit. The highest degree has its second best too.
        """
        data = self._data
        Z, d = self.chart(data.X[:_COMPARED]), len(self.lengthscale)
        steps = torch.nn.functional.pad(_STEP * self._frame[1].diag(), (0, 0, 0, 1))
        # Steps go inwards, and so stay in the support.
        moved = (Z.unsqueeze(1) + steps * (self._frame[0] - Z).unsqueeze(1).sign()).flatten(0, 1)
        X = self.chart.measure.unstandardize(moved) if self.chart.label else moved
        means = Hypothesis(other, data).like(theta)(Evaluation(X)).mean[0].unsqueeze(-1)
        values = torch.cat([means, self._features(moved)], -1).view(len(Z), d + 1, -1)
        changes = ((values[:, :-1] - values[:, -1:]) / _STEP).nan_to_num(0, 0, 0)
        g, slopes = changes[..., :1], changes[..., 1:] * self._widths
        # No few steep nodes may decide.
        squares = g.square().sum(1, keepdim=True)
        weights = 1 / (squares + squares.mean() + TINY)
        along = (g.mT @ slopes * weights.sqrt())[:, 0]
        whole = (slopes * (squares * weights).sqrt()).flatten(0, 1)
        whole = whole.mT @ whole
        whole.diagonal().add_(1e-3 * whole.diagonal().mean() + TINY**0.5)
        found, degrees = [], (self._factors >= 0).sum(-1)
        for count in (int((degrees <= degree).sum()) for degree in range(1, self.degree + 1)):
            whitener = torch.linalg.cholesky(whole[:count, :count]).inverse()
            _, vectors = torch.linalg.eigh((own := along[:, :count] @ whitener.mT).mT @ own)
            top = vectors[:, -1 - (count == len(whole)) :].mT @ whitener
            found.append(torch.nn.functional.pad(top, (0, len(whole) - count)))
        W = torch.cat(found) * self._widths
        return W / (W @ self._features(Z).mT).std(-1, keepdim=True).clamp_min(TINY**0.25)
