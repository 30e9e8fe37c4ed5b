"""Directions in which a table's nodes do not vary, though the measure does.

A kernel that looks smooth along the data says nothing of those, and neither does any residual.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from scipy.special import bdtr
from torch import Tensor

from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Posterior, Wrapped
from pn_torch.measures import Categorical, Measure
from pn_torch.measures.categorical import Corners, evened
from pn_torch.measures.scores import factors_of

# A polynomial is unexplored if its variance over the nodes is below this share of that under the
# measure. Few nodes can come near that by chance, so they must do so exactly.
_UNEXPLORED, _EXACTLY = 1e-4, 1e-9

# A pattern in the nodes is no gap if so many random draws could show one with this probability, as
# they do where a feature is nearly always 0.
_BY_CHANCE = 0.01

# An input at up to so many values, each in several rows, shows nothing of what lies between them.
_FEW_LEVELS = 3

# Inputs are measured in standard deviations, up to this many.
_FARTHEST = 4.0

# The most inputs among which pairs are examined, and the draws that stand for the measure.
_PAIRED, _DRAWS = 100, 1024

_START = "In the table, "
_END = (
    ", so it cannot tell the integral. Add rows that vary all inputs together, such as "
    "measure.sample(n, method='sobol'), or integrate under a measure that the table covers."
)


@dataclass(frozen=True, eq=False)
class Gap:
    """Some columns of the measure's ``Corners``, and the cause in words."""

    columns: tuple[int, ...]
    cause: str


class Coverage:
    """How ``n x d`` nodes cover a probability measure.

    Attributes:
        gaps: What they leave unexplored.
        grids: For each input that has a few more levels, the rows of each level.
    """

    def __init__(self, measure: Measure, X: Tensor) -> None:
        self.measure, self.corners = measure, Corners(measure)
        self.X, self.dim = self.corners(X), self.corners.space.dim
        self.draws = self.corners(measure.sample(_DRAWS, seed=0, method="sobol"))
        self.grids: list[list[Tensor]] = []
        ordered = (i for i, flag in enumerate(self.corners.flags) if not flag)
        self.gaps = [*filter(None, map(self._column, ordered)), *self._labels(X)]
        if not self.gaps and len(X) > 2:
            self.gaps = [*self._pairs()] or [*self._collinear()]

    @cached_property
    def _frame(self) -> tuple[Tensor, Tensor]:
        lower, center, upper = self.draws.quantile(self.X.new_tensor([0.16, 0.5, 0.84]), dim=0)
        unit = torch.where(upper > lower, (upper - lower) / 2, self.draws.std(0).clamp_min(1e-150))
        return center, unit

    def _scaled(self, X: Tensor) -> Tensor:
        center, unit = self._frame
        return ((X - center) / unit).clamp(-_FARTHEST, _FARTHEST)

    def _column(self, i: int) -> Gap | None:
        x, draws = self.X[:, i], self.draws[:, i]
        step = 1e-9 * (draws.max() - draws.min())
        if len(x) < 3 or not step:
            return None
        levels, level, counts = (x / step).round().unique(return_inverse=True, return_counts=True)
        seen = torch.isin((draws / step).round(), levels).double().mean().item()
        if len(levels) > len(x) / 2 or seen > 0.9 or self.measure.dim * seen ** len(x) > _BY_CHANCE:
            share = ((x.min() - step <= draws) & (draws <= x.max() + step)).double().mean()
            narrow = share < 0.1 and len(x) >= 6
            return Gap((i,), f"covers only {share:.0%} of its distribution") if narrow else None
        if len(levels) > _FEW_LEVELS:
            self.grids.append(list(level.argsort().split(counts.tolist())))
            return None
        return Gap(
            (i,), "is held fixed" if len(levels) == 1 else f"takes only {len(levels)} values"
        )

    def _labels(self, X: Tensor) -> Iterator[Gap]:
        """Labels that no node has. Those of the others set no bound on their values."""
        factors = (f for f in factors_of(self.measure) if isinstance(f, Categorical))
        for i, factor in zip(self.measure.categories if len(X) else (), factors):
            unseen = (factor.weights > 0).index_fill(0, factor.index(X[:, [i]]), False)
            if names := [repr(factor.labels[j]) for j in unseen.nonzero()[:, 0].tolist()]:
                columns = tuple(j for j, own in enumerate(self.corners.inputs) if own == i)
                listed = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
                yield Gap(columns, f"never has the label{'s' * (len(names) > 1)} {listed}")

    def _pairs(self) -> Iterator[Gap]:
        """Pairs that lie on a conic, such as a line or the cross of a one-at-a-time sweep."""
        d = self.dim
        if not 2 <= d <= _PAIRED or len(self.X) < 7:
            return
        first, second = torch.triu_indices(d, d, 1, device=self.X.device)

        def quadratics(X: Tensor) -> Tensor:
            a, b = (self._scaled(X[:_DRAWS]).mT[rows] for rows in (first, second))
            return torch.stack([a, b, a * a, b * b, a * b], -1)

        rows = torch.linspace(0, len(self.X) - 1, min(len(self.X), _DRAWS)).long()
        ratios, _, shares = _least_ratio(quadratics(self.X[rows]), quadratics(self.draws[:256]))
        found = ratios < (_UNEXPLORED if len(self.X) >= 16 else _EXACTLY)
        found &= self._unlikely(shares, 5)
        columns = torch.cat([first[found], second[found]]).unique().tolist()
        if columns:
            yield Gap(tuple(columns), "do not vary independently, as when one is swept at a time")

    def _collinear(self) -> Iterator[Gap]:
        if 2 < self.dim <= min(len(self.X) / 2, _PAIRED):
            ratio, direction, share = _least_ratio(self._scaled(self.X), self._scaled(self.draws))
            if ratio < _UNEXPLORED and self._unlikely(share, self.dim):
                columns = (direction.abs() > 0.05 * direction.abs().max()).nonzero()[:, 0]
                yield Gap(tuple(columns.tolist()), "are tied by a linear relation")

    def _unlikely(self, shares: Tensor, free: int) -> Tensor:
        """Flags for patterns that random draws would break, as these shares of the measure do.

        A pattern with ``free`` coefficients can pass through as many nodes, whatever they are.
        """
        chances = bdtr(free, len(self.X), shares.cpu().numpy())
        return torch.as_tensor(shares.numel() * chances < _BY_CHANCE, device=shares.device)

    def messages(self) -> list[str]:
        """One for each gap."""

        def inputs(gap: Gap) -> str:
            own = dict.fromkeys(self.corners.inputs[i] for i in gap.columns)
            return " and ".join(map(self.measure.label, own))

        return [f"{_START}{inputs(gap)} {gap.cause}{_END}" for gap in self.gaps]

    def hides(self, X: Tensor) -> Tensor:
        """``... x t`` flags for the points that differ from every node in some gap's columns."""
        X, hidden = self.corners(X), torch.zeros_like(X[..., 0], dtype=torch.bool)
        for gap in self.gaps:
            columns = list(gap.columns)
            seen, wanted = (self._scaled(x.detach())[..., columns] for x in (self.X, X))
            hidden |= torch.cdist(wanted, seen).amin(-1) > 0.05
        return hidden


def _least_ratio(seen: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The combination of ``F`` features whose variance is least in ``seen`` beside ``wanted``.

    Returns:
        The ``[batch]`` ratios of the variances, the ``[batch] x F`` combinations, and the shares
        of ``wanted`` at which those lie far outside their range in ``seen``.
    """
    a, b = (t - t.mean(-2, keepdim=True) for t in (seen, wanted))
    values, vectors = torch.linalg.eigh(b.mT @ b / b.shape[-2])
    varies = values > 1e-3 * values[..., -1:]  # what the measure holds fixed needs no nodes
    whitener = vectors * torch.where(varies, values, torch.inf).rsqrt().unsqueeze(-2)
    whitened = a @ whitener
    ratios, turns = torch.linalg.eigh(whitened.mT @ whitened / a.shape[-2] + (~varies).diag_embed())
    direction = (whitener @ turns)[..., :1]
    away = ((wanted - seen.mean(-2, keepdim=True)) @ direction).abs()
    outside = away > 3 * (a @ direction).abs().amax(-2, keepdim=True) + _EXACTLY
    return ratios[..., 0], direction[..., 0], outside.double().mean((-2, -1))


class Unexplored(Wrapped):
    """A posterior that knows nothing where the table has gaps."""

    def __init__(self, posterior: Posterior, coverage: Coverage) -> None:
        super().__init__(posterior)
        self.coverage = coverage

    def at(self, X: Tensor) -> Belief:
        return _unknown(self.inner.at(X), self.coverage.hides(X).unsqueeze(-2))

    def integral(self, measure: Measure) -> Belief | None:
        found, own = self.inner.integral(measure), self.coverage.measure.matches(measure)
        hidden = self.coverage.hides(evened(measure).sample(_DRAWS, 0, "sobol")).any() | own
        return found and _unknown(found, hidden)


def where_runs_succeed(posterior: Posterior, chance: Callable[[Tensor], Tensor]) -> Posterior:
    """``posterior`` without its gaps, if the ``chance`` of failing exceeds 1/2 all over them."""
    if isinstance(posterior, Limited):
        inner = where_runs_succeed(posterior.inner, chance)
        if inner is posterior.inner:
            return posterior
        same = posterior.latent is posterior.inner
        latent = inner if same else where_runs_succeed(posterior.latent, chance)
        return Limited(inner, latent, posterior.atoms)
    if not isinstance(posterior, Unexplored):
        return posterior
    X = evened(posterior.coverage.measure).sample(_DRAWS, 0, "sobol")
    chances = chance(X[posterior.coverage.hides(X)])
    return posterior.inner if len(chances) and chances.min() > 0.5 else posterior


def among_successes(message: str) -> str:
    """One of :meth:`Coverage.messages`, for a gap in which runs fail. Any other stays as it is."""
    if not message.endswith(_END):
        return message
    cause = message.removesuffix(_END).replace(_START, "Among the runs that succeeded, ")
    return f"{cause}. Runs fail elsewhere, so nothing bounds the values there."


def _unknown(belief: Belief, hidden: Tensor) -> Belief:
    scale = torch.zeros_like(belief.mean).masked_fill(hidden, torch.inf)
    return replace(belief, errors=[*belief.errors, Error(scale, cause="unexplored")])
