"""A belief whose values keep to the outputs' limits, plateaus and steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pn_torch.inference.atoms import Atoms
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.errors import Belief
from pn_torch.inference.posterior import ANCHORS, Posterior, Wrapped
from pn_torch.measures import Measure
from pn_torch.tensors import TINY

# The points that show how far a fit ripples on a plateau, and the share of the ripples that counts.
_POINTS, _RIPPLES = 256, 0.9


@dataclass(frozen=True, eq=False)
class Mapped(Distribution):
    """A ``factor`` times g of a ``latent`` distribution. Another has its ``moments``."""

    latent: Distribution = field(kw_only=True)
    g: Atoms = field(kw_only=True)
    moments: Distribution = field(kw_only=True)
    factor: Tensor | float = field(default=1.0, kw_only=True)

    def times(self, factor: Tensor | float) -> Distribution:
        return replace(super().times(factor), factor=factor * self.factor)  # type: ignore[call-arg]

    def mean(self) -> Tensor:
        return self.factor * self.g.clip(self.moments.mean())

    def stddev(self) -> Tensor:
        return self.factor * self.moments.stddev()

    def variance(self) -> Tensor:
        return self.stddev().square()

    def covariance(self) -> Tensor:
        return torch.diag_embed(self.variance())

    def quantile(self, p: float) -> Tensor:
        # A value within a margin may be a ripple on the plateau, or truly there. A band holds both.
        h, bare = self.latent.quantile(p), self.g._replace(margins=self.g.margins * self.g.is_flag)
        outer = torch.maximum if p > 0.5 else torch.minimum
        return self.factor * outer(self.g(h), bare(h))

    def rsample(self, shape: Sequence[int]) -> Tensor:
        return self.factor * self.g(self.latent.rsample(shape))


class Limited(Wrapped):
    """The belief about y = g(h). Its bands and its draws are g of those of h.

    Args:
        inner: The belief about y that has its means, its errors and its integrals.
        latent: That about h. Where no h was fitted, the former stands for it.
        atoms: g.

    Attributes:
        refit: Maps ``n x 1`` values at the table's rows to the belief from a fit of their own.
        apart: ``m`` flags for the outputs that need a latent function, and had no fit to give one.
    """

    refit: Callable[[Tensor], Posterior] | None = None
    apart: Tensor | None = None

    def __init__(self, inner: Posterior, latent: Posterior, atoms: Atoms) -> None:
        super().__init__(inner)
        self.latent, self.atoms = latent, atoms

    def mean(self, X: Tensor) -> Tensor:
        return self.atoms.clip(self.inner.mean(X))

    def median(self, X: Tensor) -> Tensor:
        return self.atoms(self.latent.mean(X))

    def _clipped(self, belief: Belief) -> Belief:
        return replace(belief, mean=self.atoms.clip(belief.mean.mT).mT)

    def at(self, X: Tensor) -> Belief:
        return self._clipped(self.inner.at(X))

    def integral(self, measure: Measure) -> Belief | None:
        found = self.inner.integral(measure)
        return found and replace(self._clipped(found), limits=self.atoms.limits)

    def predict(self, X: Tensor) -> Distribution:
        own = self.inner.predict(X)
        latent = own if self.latent is self.inner else self.latent.predict(X)
        center = self.atoms.clip(own.center)
        return Mapped(center, own.spread, unit=own.unit, latent=latent, g=self.atoms, moments=own)

    @torch.no_grad()
    def paths(
        self, X: Tensor, count: int, seed: int = 0, exact: int = ANCHORS, steep: bool = False
    ) -> Tensor:
        return self.atoms(self.latent.paths(X, count, seed, exact, steep))


@torch.no_grad()
def limited(
    posterior: Posterior, atoms: Atoms, measure: Measure, latent: Posterior | None = None
) -> Posterior:
    """``posterior`` within the ``atoms``, if there are any.

    A fit to a plateau's values ripples around it, by as much within the limit as beyond it. So the
    margin of g, unless a ``latent`` function has made it 0, takes in those ripples. It takes in no
    other value whose band rules the plateau out. Around a dead zone the ripples are the fit's
    departures from its value, where its band still holds that.
    """
    if not atoms.matter.any():
        return posterior
    if (rippling := (atoms.margins > 0) & ~atoms.is_flag).any():
        band = posterior.predict(measure.sample(_POINTS, 0, "sobol"))
        beyond = torch.stack([atoms.limits[0] - band.center, band.center - atoms.limits[1]])
        held = (-beyond).where(-beyond <= 2 * band.scale, 0).amax(1).clamp_min(TINY)
        ripples = beyond.where(beyond > 0, torch.nan).nanquantile(_RIPPLES, 1).nan_to_num(0)
        ripples = ripples.minimum(atoms.limits.diff(dim=0) / 4)
        margins = atoms.margins.minimum(held).maximum(ripples)
        atoms = atoms._replace(margins=margins.where(rippling, atoms.margins))
    if (zoned := atoms.zones[0].isfinite()).any():
        band = (latent or posterior).predict(measure.sample(_POINTS, 0, "sobol"))
        gaps = (band.center - atoms.zones[0]).abs()
        ripples = (
            gaps.where(gaps <= 2 * band.scale, torch.nan).nanquantile(_RIPPLES, 0).nan_to_num(0)
        )
        reach = (ripples + 1e-9 * gaps.median(0).values).where(zoned, 0)
        atoms = atoms._replace(zones=torch.stack([atoms.zones[0], reach]))
    return Limited(posterior, latent or posterior, atoms)
