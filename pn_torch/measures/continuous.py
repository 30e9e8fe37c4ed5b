"""A 1-D distribution with a density, and its quadrature rule."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pn_torch.measures.base import Measure, panel_rule
from pn_torch.measures.gaussian import Gaussian
from pn_torch.tensors import EPS, TensorTree

# Mass beyond this many normal standard deviations (1e-15) joins the end panels of the rule.
_TAIL = 7.9


class Law(TensorTree, ABC):
    """The three functions that :class:`Continuous` needs of a distribution."""

    @abstractmethod
    def log_density(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def cdf(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def quantile(self, u: Tensor) -> Tensor: ...


class Continuous(Measure):
    """A 1-D probability measure with a density. :func:`as_measure` makes these.

    Its standard coordinate is the normal score z = Phi^-1(F(x)), and its ``bounds`` are the
    quantiles at z = -5 and 5.
    """

    dim = 1

    def __init__(self, law: Law, device: torch.device | None = None) -> None:
        self.law = law
        self.shift = torch.zeros(1, dtype=torch.float64, device=device)
        self.scale = torch.ones_like(self.shift)
        with torch.no_grad():
            self._knots, self._masses = _panels(law, self.shift)

    def __repr__(self) -> str:
        return repr(self.law)

    @property
    def bounds(self) -> Tensor:
        return self.unstandardize(self.shift.new_tensor([[-5.0], [5.0]]))

    @property
    def device(self) -> torch.device:
        return self.shift.device

    def from_unit(self, U: Tensor) -> Tensor:
        return self.shift + self.scale * self.law.quantile(U).clamp(*self._knots[[0, -1]])

    def standard(self) -> Measure:
        return Gaussian(torch.zeros_like(self.shift), 1.0)

    def standardize(self, X: Tensor) -> Tensor:
        x = (X - self.shift) / self.scale
        with torch.no_grad():
            inside = x.clamp(*self._knots[[0, -1]])
            z = torch.special.ndtri(self.law.cdf(inside).clamp(EPS, 1 - EPS))
        return z + self._slope(inside, z) * (x - x.detach()) if x.requires_grad else z

    def unstandardize(self, Z: Tensor) -> Tensor:
        z = Z.detach()
        x = self.law.quantile(_normal_cdf(z).clamp(EPS, 1 - EPS)).clamp(*self._knots[[0, -1]])
        return self.shift + self.scale * (x + (Z - z) / self._slope(x, z) if Z.requires_grad else x)

    def _slope(self, x: Tensor, z: Tensor) -> Tensor:
        """dz/dx, which SciPy's functions do not carry."""
        log_slope = self.law.log_density(x).detach() + z * z / 2
        return log_slope.clamp(-300, 300).exp() * math.sqrt(2 * math.pi)

    def affine(self, shift: Tensor, scale: Tensor) -> Measure:
        new = copy.copy(self)
        new.shift, new.scale = shift + scale * self.shift, scale * self.scale
        return new

    def moments(self, powers: Tensor) -> Tensor:
        nodes, weights = self.rule(self.shift[:0])
        return nodes**powers @ weights

    def knots(self) -> Tensor:
        return self.shift + self.scale * self._knots

    def rule(self, cuts: Tensor) -> tuple[Tensor, Tensor]:
        nodes, weights = panel_rule(self._knots, (cuts - self.shift) / self.scale)
        log_density = self.law.log_density(nodes).clamp(-600, 600)
        raw = weights * log_density.detach().exp()
        # Giving each panel its exact mass absorbs the error at a singular end of the density.
        panel = torch.bucketize(nodes, self._knots[1:-1])
        totals = raw.new_zeros(*raw.shape[:-1], len(self._masses)).scatter_add(-1, panel, raw)
        weights = raw * (self._masses / totals.clamp_min(1e-300)).gather(-1, panel)
        return self.shift + self.scale * nodes, weights * (log_density - log_density.detach()).exp()


def _normal_cdf(z: Tensor) -> Tensor:
    return torch.erfc(-z / math.sqrt(2)) / 2  # torch's ndtr loses the left tail


def _panels(law: Law, like: Tensor) -> tuple[Tensor, Tensor]:
    """Knots between which 16 Gauss nodes resolve the density, and the mass of each panel."""
    knots = law.quantile(_normal_cdf(torch.linspace(-_TAIL, _TAIL, 41).to(like)))
    spread = knots[23] - knots[17]
    if not spread > 0:
        raise ValueError(f"{law} has no spread or has invalid parameters.")
    knots = knots[knots.isfinite()].unique()
    # Stay inside the support, where the density is finite, and keep panels wider than rounding.
    knots[0], knots[-1] = knots[0].nextafter(knots[-1]), knots[-1].nextafter(knots[0])
    knots = torch.cat([knots[:1], knots[1:][knots.diff() > 256 * EPS * knots[1:].abs()]])
    for _ in range(40):
        nodes, weights = panel_rule(knots)
        measured = (weights * law.log_density(nodes).exp()).view(len(knots) - 1, -1).sum(-1)
        error = (measured - law.cdf(knots).diff()).abs() * (knots.diff() / spread).clamp_max(1)
        coarse = error > 1e-13
        if not coarse.any() or len(knots) > 200:
            break
        knots = torch.cat([knots, (knots[1:] + knots[:-1])[coarse] / 2]).unique()
    cdf = law.cdf(knots)
    cdf[0], cdf[-1] = 0, 1
    return knots, cdf.diff().clamp_min(0)
