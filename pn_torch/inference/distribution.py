"""The distribution that a result describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from scipy.special import ndtri, stdtr, stdtrit
from torch import Tensor

from pn_torch.gp.process import check_proper
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky
from pn_torch.tensors import TINY

# A log-normal's standard deviation stops at so many nats, where its moments are still numbers.
_WIDEST_LOG = 10.0


def t_factor(dof: float) -> float:
    """The half-width of a standard Student-t variable's 95% interval."""
    return float(stdtrit(dof, 0.975))


def half_width_factor(dof: float) -> float:
    """The same over its standard deviation, for at least 3 degrees of freedom."""
    return t_factor(max(dof, 3)) * (1 - 2 / max(dof, 3)) ** 0.5


@dataclass(frozen=True, eq=False)
class Distribution:
    """A multivariate Student-t distribution, or an equal mixture of ``K`` of them.

    Attributes:
        center: ``[batch] x m``, or ``[batch] x K x m`` for a mixture.
        spread: The squared scales, of the same shape. They may be infinite.
        matrix: Computes the ``... x m x m`` scale matrices, whose diagonal is ``spread``.
            ``None`` means uncorrelated outputs.
        dof: The degrees of freedom; infinite for a Gaussian.
        mixture: Whether the last batch dimension holds the members of a mixture.
        unit: ``spread`` and ``matrix`` are in the square of this unit, which broadcasts to
            ``center``. It serves values whose squares would overflow.
    """

    center: Tensor
    spread: Tensor
    matrix: Callable[[], Tensor] | None = None
    dof: float = math.inf
    mixture: bool = False
    unit: Tensor | float = 1.0

    @property
    def _inflation(self) -> float:
        """The variance of a standard Student-t variable."""
        return 1 / (1 - 2 / self.dof) if self.dof > 2 else math.inf

    @property
    def scale(self) -> Tensor:
        """In the user's units; each member's, for a mixture."""
        return self.unit * self.spread.sqrt()

    @property
    def half_width(self) -> Tensor:
        """That of the 95% interval, without a graph; each member's, for a mixture."""
        return t_factor(self.dof) * self.scale.detach()

    def scale_matrix(self) -> Tensor:
        """``... x m x m``, in the user's units."""
        unit = self.unit * torch.ones_like(self.center.detach())
        matrix = torch.diag_embed(self.spread) if self.matrix is None else self.matrix()
        return unit.unsqueeze(-1) * matrix * unit.unsqueeze(-2)

    def mean(self) -> Tensor:
        return self.center.mean(-2) if self.mixture else self.center

    def variance(self) -> Tensor:
        within = torch.where(self.spread > 0, self.spread * self._inflation, 0.0)
        within = within * self.unit * self.unit
        return within.mean(-2) + self.center.var(-2, correction=0) if self.mixture else within

    def stddev(self) -> Tensor:
        if self.mixture:
            return self.variance().sqrt()
        return torch.where(self.spread > 0, self.scale * self._inflation**0.5, 0.0)

    def covariance(self) -> Tensor:
        matrix = self.scale_matrix()
        within = torch.where(matrix != 0, matrix * self._inflation, 0.0)
        if not self.mixture:
            return within
        deviations = self.center - self.center.mean(-2, keepdim=True)
        return within.mean(-3) + deviations.mT @ deviations / deviations.shape[-2]

    def quantile(self, p: float) -> Tensor:
        own = self.center + float(stdtrit(self.dof, p)) * self.scale
        if not self.mixture:
            return own
        # The mixture's quantile lies between those of its members.
        lower, upper = own.detach().amin(-2), own.detach().amax(-2)
        for _ in range(60):
            middle = (lower + upper) / 2
            z = ((middle.unsqueeze(-2) - self.center) / self.scale).detach()
            below = z.new_tensor(stdtr(self.dof, z.cpu().numpy())).mean(-2) < p
            lower, upper = middle.where(below, lower), upper.where(below, middle)
        return (lower + upper) / 2

    def times(self, factor: Tensor | float) -> Distribution:
        """That of the variable times a positive ``factor``."""
        return replace(self, center=factor * self.center, unit=factor * self.unit)

    def without(self, outputs: Tensor) -> Distribution:
        """The distribution with no spread in the flagged ``outputs``, which are uncorrelated."""
        spread, matrix = self.spread.masked_fill(outputs, TINY), self.matrix
        return replace(
            self, spread=spread, matrix=matrix and (lambda: matrix().diagonal_scatter(spread))
        )

    def rsample(self, shape: Sequence[int]) -> Tensor:
        check_proper(self.spread)
        noise = torch.randn(*shape, *self.center.shape).to(self.center)
        if self.matrix is None:
            noise = noise * self.spread.sqrt()
        else:
            root = cholesky(self.matrix(), tries=MAX_TRIES)
            noise = torch.einsum("...ij,...j->...i", root, noise)
        if math.isfinite(self.dof):
            chi2 = torch.distributions.Chi2(noise.new_tensor(self.dof)).sample(noise.shape[:-1])
            noise = noise * (self.dof / chi2).sqrt().unsqueeze(-1)
        draws = self.center + self.unit * noise
        if not self.mixture:
            return draws
        member = torch.randint(draws.shape[-2], (*draws.shape[:-2], 1, 1), device=draws.device)
        return draws.take_along_dim(member, dim=-2).squeeze(-2)


@dataclass(frozen=True, eq=False)
class Bounded(Distribution):
    """A distribution that leans away from its limits a and b, and keeps within them.

    A deviation e from the centre c becomes e (1 + k e), for k = (1 / (c - a) - 1 / (b - c)) / 4.
    To that order it is symmetric in the arcsine of a share's root, as a binomial count's is.

    Attributes:
        limits: ``2 x m``.
    """

    limits: Tensor = field(kw_only=True)

    @classmethod
    def of(cls, free: Distribution, limits: Tensor) -> Bounded:
        """``free``, within ``2 x m`` limits."""
        center = free.center + (free.center.clamp(*limits) - free.center).detach()
        parts = center, free.spread, free.matrix, free.dof, free.mixture, free.unit
        return cls(*parts, limits=limits)

    def times(self, factor: Tensor | float) -> Distribution:
        return replace(super().times(factor), limits=factor * self.limits)  # type: ignore[call-arg]

    def _within(self, values: Tensor) -> Tensor:
        lower, upper = self.limits
        error, center = values - self.center, self.center.detach()
        lean = error / (center - lower).clamp_min(TINY) - error / (upper - center).clamp_min(TINY)
        # A centre on a limit has seen no event, and its error is already one-sided.
        lean = (
            (lean.detach() / 4).nan_to_num(0).clamp(-0.5, 0.5) * (lower < center) * (center < upper)
        )
        return (self.center + error * (1 + lean)).clamp(lower, upper)

    def quantile(self, p: float) -> Tensor:
        return self._within(super().quantile(p))

    def rsample(self, shape: Sequence[int]) -> Tensor:
        return self._within(super().rsample(shape))


@dataclass(frozen=True, eq=False)
class Band(Distribution):
    """Normal distributions, and log-normal ones for the outputs that keep one sign.

    Attributes:
        signed: ``m`` flags for those outputs. Their ``center`` is the median, and ``scale`` over
            it is the standard deviation of the logarithm.
    """

    signed: Tensor | None = None

    @property
    def _log_scale(self) -> Tensor:
        return (self.scale / self.center.abs().clamp_min(TINY)).clamp_max(_WIDEST_LOG)

    def _either(self, ratio: Tensor, normal: Tensor) -> Tensor:
        """The median times ``ratio`` for the outputs that keep one sign."""
        if self.signed is None or not self.signed.any():
            return normal
        return torch.where(self.signed & self.spread.isfinite(), self.center * ratio, normal)

    def mean(self) -> Tensor:
        # Past a nat, a log-normal's mean lies far above any value that the fit believes in.
        return self._either((self._log_scale.clamp_max(1) ** 2 / 2).exp(), self.center)

    def stddev(self) -> Tensor:
        squared = self._log_scale**2
        return self._either((squared.exp() * squared.expm1()).sqrt(), self.scale).abs()

    def variance(self) -> Tensor:
        return self.stddev().square()

    def covariance(self) -> Tensor:
        return torch.diag_embed(self.variance())

    def from_normal(self, z: Tensor) -> Tensor:
        """The values whose normal scores are ``z``."""
        ratio = (z * self.center.sign() * self._log_scale).exp()
        return self._either(ratio, self.center + z * self.scale)

    def quantile(self, p: float) -> Tensor:
        return self.from_normal(self.center.new_tensor(ndtri(p)))

    def rsample(self, shape: Sequence[int]) -> Tensor:
        check_proper(self.spread)
        return self.from_normal(torch.randn(*shape, *self.center.shape).to(self.center))
