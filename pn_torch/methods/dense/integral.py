"""The integral of a fitted posterior, and the parts of its variance."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings import Method, make_exact
from pn_torch.families.base import Stationary
from pn_torch.families.growth import Growth
from pn_torch.families.local import Local
from pn_torch.functionals import Functional, Integral
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.gp.repeats import first_equal
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.posterior import CHUNK, Fitted
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.measures import BATCHES, Empirical, Measure, Mixture, Product, batch_error
from pn_torch.methods.dense.allowance import WithUnseen
from pn_torch.methods.dense.data import subset
from pn_torch.methods.dense.inner_sum import Control, product_control, sharpened
from pn_torch.methods.dense.poles import poles
from pn_torch.methods.dense.scouts import are_outer, surprise_error, surprises
from pn_torch.methods.dense.tails import (
    EXTRAPOLATED,
    further_growth,
    tail_variance,
    truncation_variance,
)
from pn_torch.tensors import EPS, TINY, root_sum_of_squares, sum_of

# The points in a single sum over the measure: in few inputs, and otherwise.
_FINE, _COARSE = 2**14, 2**13

# The most points in a finer sum, and its most work. A kernel's entry costs its inputs and so many.
_FINEST, _AFFORDABLE, _OVERHEAD = 2**17, 2**28, 4

# The least and the most points in a double sum. Between them there are four for each node.
_DOUBLE = 1024, 4096

# The most nodes on which the rough kernel's ratio is computed.
_REFERENCE_NODES = 1024

# The rough process's ratio at even nodes on a line, and the most nodes for a grid's own check.
_EVEN_KAPPA, _GRID_NODES = 1 / 6, 4096


def points_in(measure: Measure) -> int:
    """The length of the longest sum that integrating against ``measure`` takes."""
    if isinstance(measure, Product):
        return max(map(points_in, measure.factors))
    if isinstance(measure, Mixture):
        return sum(map(points_in, measure.components))
    return len(measure.points) if isinstance(measure, Empirical) else 1


def affordable(kernel: Kernel, measure: Measure, points: int, worst: Method) -> Measure:
    """``measure``, or if its double integral is costly, ``points`` quasi-random draws from it."""
    if points_in(measure) <= points and make_exact(kernel, Integral(measure))[1] <= worst:
        return measure
    return inner_rule(measure, measure.bounds[:0], points).as_measure()


def _visits(measure: Measure, fitted: Fitted) -> tuple[Tensor, Rule | None]:
    """The mass of each node and the rule for the rest, if exact values hold most of a finite one.

    Those values are then summed as they are, and only the rest has an error.
    """
    X, family = fitted.data.X, fitted.best.family
    masses = X.new_zeros(len(X))
    exact = isinstance(family, Stationary) and not family.setting.noisy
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

    Leaving out node i would change the estimate by w_i r_i, its weight times its residual. An error
    process whose scale varies slowly gives the integral the variance kappa sum_i (w_i r_i)^2. The
    ratio kappa is that process's own variance of the integral over its expected sum. It is 1/6 for
    a rough process at even nodes on a line, 1/2 at random ones, and large if the nodes leave a part
    of the measure empty. Residuals of one sign add up to a bias, kappa (sum_i w_i r_i)^2, which
    counts for the rough process if it is the larger.

    Attributes:
        mean: The ``k`` estimates.
        weights: ``k x n`` weights, whose product with the values is the mean, and its derivative.
        unit: The ``k`` units of the variances.
        parts: The ``k`` variances that add up to the result's, by their cause.
        model_variance: The best member's own, with its fitted scale.
        visited: ``n`` masses of the nodes, if they are most of a finite measure; else zeros.
        kappa: The rough process's ratio.
        poles: By column, for the outputs that may have one.
        method: The least exact way in which a member was integrated.
    """

    def __init__(
        self, fitted: Fitted, measure: Measure, plain: Candidate, grids: Sequence[Sequence[Tensor]]
    ) -> None:
        self.fitted, self.measure, self.plain = fitted, measure, plain
        Y = fitted.data.Y.mT
        self.origin, self.linear = Y.median(-1, keepdim=True).values, not fitted.signed.any()
        self.unit = root_sum_of_squares(Y - self.origin, -1).clamp_min(TINY) / len(Y.mT) ** 0.5
        self.scaled = (Y - self.origin) / self.unit.unsqueeze(-1)
        self.visited, self._unvisited = _visits(measure, fitted)
        exact = [self._exact(member.candidate) for member in fitted.members]
        self.method = max(Method.DISCRETIZED if m is None else m.method for m in exact)
        self.method = self.method if self._unvisited is None else Method.CLOSED_FORM
        self.parts: dict[str, Tensor] = {}
        #: For each member, the ``(k or 1) x n`` derivatives of the integral in the latent values.
        self.slopes = [
            self._summed(member.candidate) if marginal is None else marginal.weights
            for member, marginal in zip(fitted.members, exact)
        ]
        self._estimate()
        self._variances(exact[0])
        if grids and fitted.size <= _GRID_NODES:
            self.parts["grid"] = sum_of(map(self._without_levels, grids))
        summed = [m.share for m, marginal in zip(fitted.members, exact) if marginal is None]
        if summed and self.rule.sampled:
            self._sharpen(sum_of(summed))

    def share_of(self, row: int) -> Tensor:
        """The ``k`` shares of the variance that one node's residual accounts for."""
        change = self.slope[:, row] * self.fitted.errors.excess[:, row]
        return self.kappa * change.square() / sum_of(self.parts.values())

    def _without_levels(self, levels: Sequence[Tensor]) -> Tensor:
        """The jackknife over one input's levels, whose nodes vouch for each other."""
        changes = self.slopes[0] * self.fitted.best.process.leave_one_out(levels).values
        return _EVEN_KAPPA * sum_of(changes[:, rows].sum(-1).square() for rows in levels)

    def _exact(self, candidate: Candidate) -> ConditionedMarginal | None:
        """The marginal of the integral, if the candidate has closed forms."""
        family: Any = candidate.family
        if family.logarithm or not family.has_embeddings or self._unvisited is not None:
            return None
        marginal = candidate.process(family.integral(family.chart.space))
        return None if marginal.method is Method.DISCRETIZED else marginal

    @cached_property
    def rule(self) -> Rule:
        X = self.fitted.data.X
        return self._unvisited or self._rule(
            _FINE if X.shape[-1] <= 3 and len(X) <= 256 else _COARSE
        )

    def _rule(self, size: int) -> Rule:
        X = self.fitted.data.X
        return inner_rule(self.measure, X, size, None if self.linear else self._magnitude)

    def _magnitude(self, X: Tensor) -> Tensor:
        return (self.fitted.mean(X) / self.unit).abs().mean(-1)

    def _on_rule(self, candidate: Candidate) -> list[ConditionedMarginal]:
        """The candidate at the rule's points, in chunks."""
        if (key := id(candidate)) not in self._marginals:
            family: Any = candidate.family
            chunks = self.rule.points.split(max(CHUNK // 8 // self.fitted.size, 256))
            self._marginals[key] = [candidate.process(family.summands(X)) for X in chunks]
        return self._marginals[key]

    @cached_property
    def _marginals(self) -> dict[int, list[ConditionedMarginal]]:
        return {}

    def _latent(self, candidate: Candidate) -> Tensor:
        """The candidate's ``k x N`` means at the rule's points."""
        return torch.cat([marginal.mean for marginal in self._on_rule(candidate)], -1)

    @cached_property
    def _values(self) -> Tensor:
        """The posterior's ``k x N`` values at the rule's points."""
        latent = self.fitted.average([self._latent(m.candidate) for m in self.fitted.members])
        return self.fitted.values(latent.mT).mT

    @cached_property
    def _loadings(self) -> Tensor:
        """The ``(k or 1) x N`` derivatives of the rule's sum in the latent process, in units."""
        weights = self.rule.weights.unsqueeze(0)
        return weights if self.linear else weights * self._values / self.unit.unsqueeze(-1)

    def _summed(self, candidate: Candidate) -> Tensor:
        """The derivatives of the rule's sum in the candidate's latent values."""
        marginals, loadings = self._on_rule(candidate), self._loadings
        parts = loadings.split([marginal.mean.shape[-1] for marginal in marginals], -1)
        cross = sum_of(m.observed_cross @ part.mT for m, part in zip(marginals, parts))
        basis = sum_of(part @ m.before.basis for m, part in zip(marginals, parts))
        solver = candidate.process.solver
        return solver.weights(solver.project(cross, basis))

    def _estimate(self) -> None:
        """Set the mean and the weights."""
        fitted, unit = self.fitted, self.unit.unsqueeze(-1)
        self.slope = fitted.average(self.slopes)
        if self.linear:
            self.weights, relative = self.slope, (self.slope * self.scaled).sum(-1)
        else:
            self.weights = self.slope * unit / fitted.data.Y.mT
            relative = (self._values - self.origin) / unit @ self.rule.weights
        self.weights = self.weights + self.visited
        self.mean = self.origin[:, 0] + self.unit * (relative + self.scaled @ self.visited)
        if not self.linear:  # an integral far below the median value keeps its digits
            self.mean = (self.weights * fitted.data.Y.mT).sum(-1)

    def _sharpen(self, share: Tensor) -> None:
        """Correct the ``share`` of the estimate that is a sum, and set that sum's variance."""
        fitted, unit, X = self.fitted, self.unit.unsqueeze(-1), self.fitted.data.X
        origin = self.origin * self.linear

        def function(X: Tensor) -> Tensor:
            return (fitted.mean(X).mT - origin) / unit

        def controls() -> Iterator[Control]:
            if not self.linear and (product := product_control(function, self.measure, self.rule)):
                yield product
            if (exact := self._exact(self.plain)) is not None:
                # A kernel that is too smooth for the values has huge coefficients, which cancel.
                terms = self.plain.process.fit.dual * exact.observed_cross
                yield Control(self._plain_mean, exact.mean[:, 0], EPS * terms.abs().sum((-2, -1)))

        def finer() -> Rule | None:
            each = fitted.size * len(fitted.members) * (X.shape[-1] + _OVERHEAD) + _OVERHEAD * len(
                unit
            )
            size = 2 ** int(math.log2(min(_AFFORDABLE / each, _FINEST)))
            return self._rule(size) if size >= 4 * len(self.rule.points) else None

        values = (self._values - origin) / unit
        rest = sum_of(self.parts.values()) / share.square()
        found = sharpened(function, values, self.rule, controls(), finer, rest)
        self.parts["inner rule"] = share.square() * found.variance
        # The least change of the weights that keeps their sum, and gives the new mean.
        change = share * (found.mean - values @ self.rule.weights)
        direction = self.scaled - self.scaled.mean(-1, keepdim=True)
        self.weights = self.weights + direction * (change / direction.square().sum(-1))[:, None]
        self.mean = self.mean + self.unit * change

    def _plain_mean(self, X: Tensor) -> Tensor:
        """The ordinary GP's ``k x t`` latent means."""
        family: Any = self.plain.family
        chunks = self.fitted.chunks(X)
        return torch.cat([self.plain.process(family.summands(x)).mean for x in chunks], -1)

    def _variances(self, best_exact: ConditionedMarginal | None) -> None:
        fitted, best = self.fitted, self.fitted.best
        errors: WithUnseen = fitted.errors
        expected = self.slopes[0].square() * best.left_out.variances
        kappa = self._kappa(best, best_exact)
        self.model_variance = kappa * expected.sum(-1) * best.scale
        self.parts["model"] = kappa * (expected * errors.scales).sum(-1)

        few = subset(fitted.data, _REFERENCE_NODES, at_random=True)
        rough = errors.rough if few is fitted.data else errors.rough_on(few)
        self.kappa = kappa if rough is best else self._kappa(rough, self._exact(rough))
        changes = self.slope * errors.excess
        jackknife = changes.square().sum(-1).maximum(changes.sum(-1).square())
        self.parts["allowance"] = self.kappa * jackknife

        def estimate(candidate: Candidate, slope: Tensor) -> Tensor:
            return (slope * candidate.hypothesis.values).sum(-1)

        means = [
            estimate(m.candidate, s).unsqueeze(-1) for m, s in zip(fitted.members, self.slopes)
        ]
        center = fitted.average(means)
        self.parts["members"] = fitted.average([(mean - center).square() for mean in means])[:, 0]
        if errors.pieces is not None:
            self.parts["breaks"] = errors.pieces.unseen_variance(self.rule)
        if best_exact is not None:
            self.parts["rounding"] = ROUNDING_FLOOR * self._prior_variance(best_exact) * best.scale
        self._variances_in_tails()
        grain = 0.5 / _FINE if best_exact is None and self.rule.sampled else 0.0
        self.poles, self.parts["poles"] = dict(poles(fitted, self.measure, grain)), 0 * self.unit
        for column, pole in self.poles.items():
            self.parts["poles"][column] = (pole.error / self.unit[column]).square()
        if self.measure.has_draws:
            self.parts["draws"] = self._draws()

    def _variances_in_tails(self) -> None:
        """The parts for what lies at or beyond the outermost nodes."""
        fitted, family, theta = self.fitted, self.fitted.best.family, self.fitted.best.theta
        X, values = fitted.data.X, self.scaled.mT
        if isinstance(family, Stationary) and not family.chart.label:
            self.parts["tails"] = tail_variance(self._relative, self.measure, X)
        if found := list(surprises(fitted, self.measure, X)):
            masses = self.rule.weights * are_outer(self.measure, self.rule.points)
            error = surprise_error(found, (self._values - self.origin).abs() @ masses, X.shape[-1])
            self.parts["surprises"] = (error / self.unit).square()
        if isinstance(family, Growth):
            beyond = family.beyond(theta, values.abs()).sum((0, 1))
            self.parts["tails"] = (EXTRAPOLATED * beyond).square()
            if X.shape[-1] == 1:  # the fitted power may be less than that of the last values
                seen = further_growth(family.chart.measure, X, values)
                self.parts["growth"] = ((seen - 2 * beyond).relu() / 2).square()
        elif found or isinstance(family, Local):
            self.parts["growth"] = (further_growth(self.measure, X, values) / 2).square()
        self.parts["truncation"] = truncation_variance(self._relative, self.measure)

    def _prior_variance(self, exact: ConditionedMarginal) -> Tensor:
        """That of the integral, or where the double sum is long, a bound on it."""
        if points_in(self.measure) > _DOUBLE[0]:
            return exact.process.observed.prior_variance.mean()
        return exact.prior_variance

    def _relative(self, X: Tensor) -> Tensor:
        return (self.fitted.mean(X) - self.origin[:, 0]) / self.unit

    def _kappa(self, candidate: Candidate, exact: ConditionedMarginal | None) -> Tensor:
        """The candidate's variance of the integral, over its expected jackknife sum."""
        family: Any = candidate.family
        size = min(max(_DOUBLE[0], 4 * len(candidate.hypothesis.data.Y)), _DOUBLE[1])
        if exact is None or points_in(family.chart.space) > 2 * size:
            rule = self.rule.first(size)
            weights = rule.weights
            if not self.linear:
                shape = self._values[:, : len(weights)].abs()
                weights = weights * (shape / shape.amax(-1, keepdim=True)).mean(0)
            kept = weights.topk(min(2 * size, len(weights))).indices
            points = Empirical(family.coordinates(rule.points[kept]), weights[kept])
            exact = candidate.process(family.integral(points))
        jackknife = exact.weights[0].square() @ candidate.left_out.variances
        return exact.model_variance[0] / jackknife

    def _draws(self) -> Tensor:
        """The variance from draws that stand for the measure, by the ordinary GP's batch means."""
        family: Any = self.plain.family
        batches = [family.integral(family.chart.space.batch(i)) for i in range(BATCHES)]
        return batch_error(self.plain.process(Functional.stack(*batches)).mean, -1).square().sum(-1)
