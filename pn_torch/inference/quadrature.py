"""The integral of a fit's mean: by closed forms where it has them, and else by an inner sum."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.repeats import first_equal
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.inner_sum import Control, product_control, sharpened
from pn_torch.inference.jackknife import weights_of_sum
from pn_torch.inference.over_draws import over_points, over_rules
from pn_torch.inference.posterior import CHUNK, Fitted
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.inference.subspace import active
from pn_torch.inference.warps import Logarithm
from pn_torch.measures import BATCHES, Empirical, Measure, Mixture, Product
from pn_torch.measures.scores import normal_inputs, scored
from pn_torch.tensors import EPS, TINY, root_sum_of_squares, sum_of

# The points in a single sum over the measure: in few inputs, and otherwise.
_FINE, _COARSE = 2**14, 2**13

# A value is so many times the usual size, and lies beyond this normal score.
_OUTLYING, _NEAR_FACE = 20.0, 2.3

# The most nodes for a first sum with fewer points.
_FEW_NODES = 96

# The most points in a finer sum for each node, and its most work. An entry costs its inputs and so
# many. Past the last number of nodes the work grows as the fit's, or the error would rise.
_PER_NODE, _AFFORDABLE, _OVERHEAD, _MANY_NODES = 1024, 2**28, 4, 256


def points_in(measure: Measure) -> int:
    """The length of the longest sum that integrating against ``measure`` takes."""
    if isinstance(measure, Product):
        return max(map(points_in, measure.factors))
    if isinstance(measure, Mixture):
        return sum(map(points_in, measure.components))
    return len(measure.points) if isinstance(measure, Empirical) else 1


def _visits(measure: Measure, fitted: Fitted) -> tuple[Tensor, Rule | None]:
    """The mass of each node and the rule for the rest, if exact values hold most of a finite one.

    Those values are then summed as they are, and only the rest has an error.
    """
    family: Any = fitted.best.family
    X, exact = fitted.data.X, not family.setting.noisy
    masses = X.new_zeros(len(X))
    if exact and isinstance(measure, Empirical) and len(measure.points) <= _COARSE:
        rows = first_equal(torch.cat([X, measure.points]))[len(X) :]
        seen = rows < len(X)
        if measure.weights[seen].sum() > 0.5:
            masses.index_add_(0, rows[seen], measure.weights[seen])
            return masses, Rule(measure.points, measure.weights * ~seen + TINY**0.25, False)
    return masses, None


class Quadrature:
    """The integrals of a fit's ``k`` outputs against a probability measure.

    A member with closed forms uses them. Any other is summed over an inner rule. The ordinary
    GP ``plain`` is one of that sum's control variates.

    Args:
        fitted: The fit.
        measure: The measure.
        plain: An ordinary GP on the same data.
        own: Whether it is the measure under which the fit was made.

    Attributes:
        mean: The ``k`` estimates.
        weights: ``k x n`` weights, whose product with the values is the mean, and its derivative.
        slopes: For each member, the ``(k or 1) x n`` derivatives in the latent values.
        slope: Their average.
        offsets: For each member, the ``k x 1`` parts of its latent integral that are no such sum.
        origin: The ``k x 1`` typical values.
        base: The same, or the floors of a logarithm.
        unit: The ``k`` units of the slopes and of variances.
        inner_variance: The ``k`` variances of the inner sum.
        draws_error: A ``k x BATCHES`` root of the error of draws that stand for the measure.
        exact: For each member, its marginal of the integral if it has closed forms.
        visited: ``n`` masses of the nodes, if they are most of a finite measure; else zeros.
        method: The least exact way in which a member was integrated.
    """

    def __init__(self, fitted: Fitted, measure: Measure, plain: Candidate, own: bool) -> None:
        self.fitted, self.measure, self.plain, self.own = fitted, measure, plain, own
        Y = fitted.data.Y.mT
        self.linear, warp = not fitted.logarithm, cast(Logarithm, fitted.warp)
        self.origin = (warp.origin if self.linear else Y.median(-1).values).unsqueeze(-1)
        self.base = self.origin if self.linear else warp.floor.unsqueeze(-1)
        self.unit = root_sum_of_squares(Y - self.origin, -1).clamp_min(TINY) / len(Y.mT) ** 0.5
        self.scaled = (Y - self.origin) / self.unit.unsqueeze(-1)
        self.visited, self._unvisited = _visits(measure, fitted)
        self.exact = exact = [self.closed_form(member.candidate) for member in fitted.members]
        self.method = max(Method.DISCRETIZED if m is None else m.method for m in exact)
        self.method = self.method if self._unvisited is None else Method.CLOSED_FORM
        self.inner_variance, self._marginals = 0 * self.unit, dict[int, Any]()
        self.slopes = [
            weights_of_sum(self._on_rule(member.candidate), self._loadings)
            if marginal is None
            else marginal.weights
            for member, marginal in zip(fitted.members, exact)
        ]
        self.offsets = list(map(self._offset, fitted.members, self.slopes))
        self._estimate()
        self.draws_error = self._over_draws()

    def _offset(self, member: Member, slope: Tensor) -> Tensor:
        own = member.candidate
        if own.family.is_linear:
            return 0 * self.origin
        total = self._latent(own) * self._loadings
        return total.sum(-1, keepdim=True) - (slope * own.hypothesis.values).sum(-1, keepdim=True)

    def closed_form(self, candidate: Candidate) -> ConditionedMarginal | None:
        """The candidate's marginal of the integral, if it has one."""
        functional = candidate.family.integral(None if self.own else self.measure)
        if functional is None or self._unvisited is not None:
            return None
        marginal = candidate.process(functional)
        return None if marginal.method is Method.DISCRETIZED else marginal

    def _at(self, candidate: Candidate, X: Tensor) -> ConditionedMarginal:
        family: Any = candidate.family
        return candidate.process(family.summands(X)) if self.own else candidate(Evaluation(X))

    @property
    def _size(self) -> int:
        """The usual number of points in a sum."""
        return _FINE if self.measure.dim <= 3 and self.fitted.size <= 256 else _COARSE

    @cached_property
    def rule(self) -> Rule:
        """A quarter of the usual points resolve a few even nodes. :meth:`sharpen` may take more."""
        even = self.fitted.size <= _FEW_NODES and not self.fitted.best.family.is_local
        quick = even and points_in(self.measure) <= self._size // 4
        return self._unvisited or self._rule(self._size // 4 if quick else self._size)

    def _rule(self, size: int) -> Rule:
        X, sizes = self.fitted.data.X, self.scaled.abs()
        top = X[sizes.argmax(-1)[sizes.amax(-1) > _OUTLYING * sizes.median(-1).values]]
        focus = self.fitted.best.focus
        if self.fitted.best.family.is_local and len(top) and focus.peak is None:
            # Even points would hit a peak next to a face once or never.
            chart = scored(self.measure)
            if (chart.standardize(top).abs() > _NEAR_FACE).any():
                return inner_rule(chart, X, size, self.magnitude, past=top)
        if (
            size > self._size
            and all(part is None for part in focus)
            and normal_inputs(self.measure).any()
        ):
            # A family that learns no directions may still have found a function of a few.
            focus = active(self.fitted, self.measure)
        return inner_rule(self.measure, X, size, self.magnitude, focus=focus)

    @property
    def magnitude(self) -> Callable[[Tensor], Tensor] | None:
        """For a logarithm or a peak, the map from points to sizes that a rule should follow."""
        if self.linear and self.fitted.best.focus.peak is None:
            return None
        return lambda X: ((self.fitted.mean(X) - self.base.mT) / self.unit).abs().mean(-1)

    def _on_rule(self, candidate: Candidate) -> list[ConditionedMarginal]:
        """The candidate at the rule's points, in chunks."""
        if (key := id(candidate)) not in self._marginals:
            chunks = self.rule.points.split(max(CHUNK // 8 // self.fitted.size, 256))
            self._marginals[key] = [self._at(candidate, X) for X in chunks]
        return self._marginals[key]

    def _latent(self, candidate: Candidate) -> Tensor:
        """The candidate's ``k x N`` means at the rule's points."""
        return torch.cat([marginal.mean for marginal in self._on_rule(candidate)], -1)

    @cached_property
    def values(self) -> Tensor:
        """The posterior's ``k x N`` values at the rule's points."""
        latent = self.fitted.average([self._latent(m.candidate) for m in self.fitted.members])
        return self.fitted.values(latent.mT).mT

    @cached_property
    def _loadings(self) -> Tensor:
        """The ``(k or 1) x N`` derivatives of the rule's sum in the latent process, in units."""
        weights = self.rule.weights.unsqueeze(0)
        return weights if self.linear else weights * (self.values - self.base) / self.unit[:, None]

    def _estimate(self) -> None:
        """Set the mean and the weights."""
        fitted, unit = self.fitted, self.unit.unsqueeze(-1)
        self.slope = fitted.average(self.slopes)
        if self.linear:
            self.weights, relative = self.slope, (self.slope * self.scaled).sum(-1)
            relative = relative + fitted.average(self.offsets)[:, 0]
        else:
            self.weights = self.slope * unit / (fitted.data.Y.mT - self.base)
            relative = (self.values - self.origin) / unit @ self.rule.weights
        self.weights = self.weights + self.visited
        self.mean = self.origin[:, 0] + self.unit * (relative + self.scaled @ self.visited)
        if not self.linear:  # an integral far below the median value keeps its digits
            rest, warp = 1 - self.weights.sum(-1, keepdim=True), cast(Logarithm, fitted.warp)
            self.weights = self.weights + rest * warp.floor_weights.mT
            self.mean = (self.weights * fitted.data.Y.mT).sum(-1)

    def sharpen(self, others: Tensor) -> None:
        """Correct the share of the estimate that is a sum, while it matters beside ``others``."""
        shares = [m.share for m, own in zip(self.fitted.members, self.exact) if own is None]
        if not shares or not self.rule.sampled or self.measure.has_draws:
            return
        share = sum_of(shares)
        fitted, unit, X = self.fitted, self.unit.unsqueeze(-1), self.fitted.data.X
        origin = self.base

        def function(X: Tensor) -> Tensor:
            return (fitted.mean(X).mT - origin) / unit

        def controls() -> Iterator[Control]:
            if not self.linear and (product := product_control(function, self.measure, self.rule)):
                yield product
            if (exact := self.closed_form(self.plain)) is not None:
                # A kernel that is too smooth for the values has huge coefficients, which cancel.
                terms = self.plain.process.fit.dual * exact.observed_cross
                yield Control(self._plain_mean, exact.mean[:, 0], EPS * terms.abs().sum((-2, -1)))

        each = fitted.size * len(fitted.members) * (X.shape[-1] + _OVERHEAD) + _OVERHEAD * len(unit)
        work = _AFFORDABLE * max(fitted.size / _MANY_NODES, 1) ** 2
        sizes = self._size, min(work / each, _PER_NODE * fitted.size)
        values = (self.values - origin) / unit
        rest = others / share.square()
        found = sharpened(function, values, self.rule, controls(), self._rule, sizes, rest)
        self.inner_variance = share.square() * found.variance
        self._move(share * (found.mean - values @ self.rule.weights))

    def _move(self, change: Tensor) -> None:
        """Add ``k`` units to the mean, by the least change of the weights that keeps their sum."""
        direction = self.scaled - self.scaled.mean(-1, keepdim=True)
        factor = change / direction.square().sum(-1).clamp_min(EPS**2)
        self.weights = self.weights + direction * factor[:, None]
        self.mean = self.mean + self.unit * change

    def _mean(self, candidate: Candidate, X: Tensor) -> Tensor:
        """A candidate's ``k x t`` latent means."""
        return torch.cat([self._at(candidate, x).mean for x in self.fitted.chunks(X)], -1)

    def _plain_mean(self, X: Tensor) -> Tensor:
        return self._mean(self.plain, X)

    def _over_draws(self) -> Tensor:
        """Move the estimate by any control variates of the draws, and return their error."""
        fitted, measure, X = self.fitted, self.measure, self.fitted.data.X
        if not measure.has_draws:
            return self.unit.new_zeros(len(self.unit), BATCHES)

        def function(points: Tensor) -> Tensor:
            latent = fitted.average([self._mean(m.candidate, points) for m in fitted.members])
            values = (fitted.values(latent.mT).mT - self.origin) / self.unit.unsqueeze(-1)
            if not self.visited.any():
                return values
            rows = first_equal(torch.cat([X, points]))[len(X) :]
            return self.scaled[:, rows.clamp_max(len(X) - 1)].where(rows < len(X), values)

        if isinstance(measure, Empirical):
            found = over_points(function, measure)
        else:
            family: Any = self.plain.family
            control = None
            if self.own and self.closed_form(self.plain) is not None:
                spaces = [family.chart.space, *map(family.chart.space.batch, range(BATCHES))]
                exact = self.plain.process(Functional.stack(*map(family.over, spaces))).mean
                ratio = (self.plain.hypothesis.warp.unit / self.unit).unsqueeze(-1)
                control = lambda X: ratio * self._plain_mean(X), ratio * exact

            def rule(batch: Measure, seed: int) -> Rule:
                return inner_rule(batch, X, _FINE // BATCHES, self.magnitude, seed)

            found = over_rules(function, measure, rule, control)
        self._move(found.mean - (self.mean - self.origin[:, 0]) / self.unit)
        return found.error
