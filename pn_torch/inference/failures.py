"""What is believed about runs that fail, and the error of a function where they do."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor
from torch.nn.functional import normalize

from pn_torch.inference.data import spread_of
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Posterior, Wrapped
from pn_torch.inference.rules import inner_rule, is_same
from pn_torch.measures import Measure
from pn_torch.tensors import TINY

#: The equally likely values that stand for a mass or a chance.
DRAWS = 512

# Where runs fail, the function may be off by so many of its standard deviations elsewhere.
_SPREADS = 2.0

# The points that sum that error, and the most nodes that give its size.
_POINTS, _NODES = 2048, 512


@dataclass(frozen=True, eq=False)
class Failures:
    """A run fails if it lies in a region, and elsewhere at a rate that is the same everywhere.

    Attributes:
        succeeded: The ``n x d`` nodes that gave values.
        stray: How many runs failed outside the region.
        region: The belief about the flag that is 1 in the region, if there is one.
        extent: The distribution of its integral.
        doubtful: The failed nodes that are worth running again, to tell which kind they are.
        fidelity: The simulator that all this is about.
        scope: Words for where the ``extent`` holds, if not under the measure of the nodes.
    """

    succeeded: Tensor
    stray: int = 0
    region: Posterior | None = None
    extent: Distribution | None = None
    doubtful: Tensor | None = None
    fidelity: int = 0
    scope: str = ""

    def chance(self, X: Tensor) -> Tensor:
        """The ``... x t`` chances that points lie in the region."""
        if self.region is None or not X.numel():
            return torch.zeros_like(X[..., 0])
        return self.region.mean(X.flatten(end_dim=-2)).clamp(0, 1).view(X.shape[:-1])

    @cached_property
    def masses(self) -> Tensor:
        """Equally likely masses of the region, in rising order."""
        if self.extent is None:
            return self.succeeded.new_zeros(DRAWS)
        levels = (np.arange(DRAWS) + 0.5) / DRAWS
        return torch.cat([self.extent.quantile(p) for p in levels.tolist()]).clamp(0, 1)

    @property
    def mass(self) -> Tensor:
        """The best guess of it."""
        return self.masses[0] if self.extent is None else self.extent.mean()[0].clamp(0, 1)

    def overall(self) -> tuple[Tensor, Tensor]:
        """The chance that a run fails for either reason: the best guess, and rising draws.

        After k stray failures in n runs, their rate is Beta(k, n - k + 1) or Beta(k + 1, n - k),
        with equal chances. That gives the mid-p interval, which for k = 0 ends at 3 / n.
        """
        k, rest = self.stray, len(self.succeeded)
        if self.region is not None and not k:
            return self.mass, self.masses
        levels = (np.arange(DRAWS // 2) + 0.5) / (DRAWS // 2)
        lower = betaincinv(k, rest + 1, levels) if k else 0 * levels
        upper = betaincinv(k + 1, rest, levels) if rest else 1 + 0 * levels
        rates = self.masses.new_tensor(np.random.default_rng(0).permutation([*lower, *upper]))
        center = self.mass + (1 - self.mass) * k / max(k + rest, 1)
        return center, (self.masses + (1 - self.masses) * rates).sort().values


def admitting(posterior: Posterior, failures: Failures) -> tuple[Posterior, Admitting]:
    """``posterior`` with that error and with any atoms that it has; and the part with the error."""
    if not isinstance(posterior, Limited):
        return (own := Admitting(posterior, failures)), own
    own = Admitting(posterior, failures, posterior.atoms.limits)
    return Limited(own, Admitting(posterior.latent, failures), posterior.atoms), own


def before_admitting(posterior: Any) -> Posterior:
    """The belief that :func:`admitting` was given, or one made from its result less that error."""
    own = posterior.inner if isinstance(posterior, Limited) else posterior
    return own.inner if isinstance(own, Admitting) else _Ignoring(posterior)


class _Ignoring(Wrapped):
    def at(self, X: Tensor) -> Belief:
        at = self.inner.at(X)
        return Belief(at.mean, [error for error in at.errors if error.cause != "failures"])


class Admitting(Wrapped):
    """A posterior that admits that no run has seen the function where runs fail.

    One more error joins the list: a normal variable times p(x) s(x), for the chance p of the region
    and s^2 = (2 sd / (1 - mass))^2 + (mean(x) - median)^2. The standard deviation and the median
    are those of the function at the nodes. So the function may be of another kind there, and where
    the fit foresees extreme values they may be several times as extreme. With ``2 x m`` ``limits``,
    s is at most half of their distance.
    """

    def __init__(self, inner: Posterior, failures: Failures, limits: Tensor | None = None) -> None:
        super().__init__(inner)
        # The error is not in proportion to the value, so it is not normal in a logarithm.
        self.failures, self.signed = failures, torch.zeros_like(inner.signed)
        self._nodes = failures.succeeded[:: len(failures.succeeded) // _NODES + 1]
        with torch.no_grad():
            Y = inner.mean(self._nodes)
        self._median, spread, same = Y.median(0).values, spread_of(Y) + TINY, (Y == Y[0]).all(0)
        # The outputs err together, as they vary between the nodes.
        self.loadings = normalize(((Y - Y.mean(0)) / spread).masked_fill(same, 1).mT, eps=TINY)
        # The nodes have seen only a share of the function's range.
        spread = _SPREADS * spread / (1 - failures.mass).clamp_min(1 / _NODES)
        self._most = spread + math.inf if limits is None else (limits[1] - limits[0]) / 2
        self._spread = self._most.where(same & self._most.isfinite(), spread)
        self._integrals: deque[tuple[Measure, Tensor]] = deque(maxlen=4)

    def unknown(self, X: Tensor, mean: Tensor | None = None) -> Tensor:
        """The ``... x t x m`` sizes p s at points, where the fit has this ``mean``."""
        mean = self.inner.mean(X) if mean is None else mean
        size = (mean - self._median).hypot(self._spread).minimum(self._most)
        return self.failures.chance(X).unsqueeze(-1) * size

    @torch.no_grad()
    def summed(self, measure: Measure) -> Tensor:
        """The ``m`` integrals of p s against a probability measure."""
        for known, size in self._integrals:
            if is_same(known, measure):
                return size
        rule = inner_rule(measure, self._nodes, _POINTS, self.failures.chance)
        self._integrals.append((measure, rule.weights @ self.unknown(rule.points)))
        return self._integrals[-1][1]

    def _with(self, belief: Belief, scale: Tensor) -> Belief:
        error = Error(scale, None, "failures", self.loadings)
        return belief.plus([error])

    def at(self, X: Tensor) -> Belief:
        at = self.inner.at(X)
        return self._with(at, self.unknown(X, at.mean.mT).mT)

    def integral(self, measure: Measure) -> Belief | None:
        found = self.inner.integral(measure)
        return found and self._with(found, self.summed(measure).unsqueeze(-1))
