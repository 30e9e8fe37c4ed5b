"""One belief from all rows of a table that is too long to solve.

The mean has three terms: the fit to some of the rows, its centres; a regression of what that leaves
at all rows; and what is still left, from the nearest rows. Among the rows, the last term's error
takes the place of the fit's, which return in full beyond them.
"""

from __future__ import annotations

from collections import deque
from functools import cached_property
from typing import Any

import torch
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.prior import Prior
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Wrapped
from pn_torch.inference.rules import inner_rule, is_same
from pn_torch.measures import Measure
from pn_torch.methods.dense.centres import outlying
from pn_torch.methods.dense.neighbours import Nearest, Neighbours
from pn_torch.methods.dense.regression import Regression, Weights
from pn_torch.quantities.scatter import interpolated
from pn_torch.tensors import TINY, sum_of

# The errors of an integral that more rows between the same outermost nodes lower.
_BETWEEN = ("model", "allowance", "members", "bias")

# A regression is not used if its variance is so many times that of its centres' own rule, or if
# values are set apart and the sizes of its weights add up to as much.
_WORSE = 1.5

# The points that stand for a measure without a closed form, and the rules that are remembered.
_SUMMED, _REMEMBERED = 8192, 8

# The rows in the outermost class of fitted values. Each class further in has twice as many.
_OUTERMOST = 32

# Points at a time, for a mean.
_CHUNK = 512

# The points that give each row its share of the measure, and how many typical neighbourhoods away.
_COUNTED, _REACH = 2**17, 3.0


class AllRows(Wrapped):
    """The belief about ``k`` outputs, from ``n`` rows.

    Args:
        inner: That from the centres.
        regression: That of all rows on the centres of ``inner.plain``.
        regressed: Whether the mean takes it. Exact values can do without, at far less cost.
    """

    inner: WithDiscrepancy

    def __init__(self, inner: WithDiscrepancy, regression: Regression, regressed: bool) -> None:
        super().__init__(inner)
        self.regression, self._regressed = regression, regressed
        self.family: Any = inner.plain.family
        self.warp, self.signed = inner.plain.hypothesis.warp, torch.zeros_like(inner.signed)
        self._rules: deque[tuple[Measure, Weights]] = deque(maxlen=_REMEMBERED)

    def _rule(self, measure: Measure) -> Weights:
        for known, rule in self._rules:
            if is_same(known, measure):
                return rule
        integral = self.family.integral(None if is_same(self.inner.measure, measure) else measure)
        points = (
            None if integral is not None else inner_rule(measure, self.inner.fitted.data.X, _SUMMED)
        )
        integral = self.family.sum_over(*points[:2]) if points else integral
        rule = self.regression.rule(integral, measure)
        # The centres alone extrapolate better, and weights that swing suit only smooth values.
        swings = self.regression.apart.any() and rule.weights.abs().sum() > _WORSE
        if rule.gain > _WORSE or swings:
            rule = self.regression.rule(integral, measure, self._cells(measure))
            rule = rule._replace(gain=rule.gain.clamp_max(1))
        if points:
            values = self.warp.latent(self.inner.mean(points.points)).mT
            rule = rule._replace(discretization=points.error(values).square().sum(-1))
        self._rules.append((measure, rule))
        return rule

    def _cells(self, measure: Measure) -> Tensor:
        """For each row, the mass that lies near it and nearer to no other."""
        nearest, Z = self._nearest, self._coordinates(measure.sample(_COUNTED, 1, "sobol"))
        rows = nearest.rows(Z, 1)[:, 0]
        near = (Z - nearest.Z[rows]).norm(dim=-1) < _REACH * nearest.radius
        return torch.zeros_like(nearest.Z[:, 0]).index_add_(0, rows, near.to(Z) / _COUNTED)

    def integral(self, measure: Measure) -> Belief:
        belief, rule = self.inner.integral(measure), self._rule(measure)
        unit = self.warp.unit.unsqueeze(-1)
        errors = [
            e.times(rule.gain.sqrt()) if e.cause.endswith(_BETWEEN) else e for e in belief.errors
        ]
        between = sum_of((e.scale / unit).square() for e in errors if e.cause.endswith(_BETWEEN))
        rest = (rule.sampling - between[:, 0]).relu() + rule.discretization
        errors.append(self._error(unit * rest.sqrt().unsqueeze(-1), None, "rows"))
        mean = self.warp.values(rule.weights @ self.regression.values).unsqueeze(-1)
        return Belief(mean, errors, weights=rule.weights.expand(len(unit), -1))

    def _error(self, scale: Tensor, marginal: Any, cause: str) -> Error:
        return Error(scale, marginal, cause, self.inner.fitted.errors.loadings)

    @cached_property
    def _residuals(self) -> tuple[bool, Tensor]:
        """Whether the mean takes the regression, and what is then left of the values."""
        if not self._regressed:
            return False, self.regression.misses()
        rule = self._rule(self.inner.measure)
        return rule.regressed, rule.residuals

    @cached_property
    def _lengths(self) -> Tensor:
        """Halfway to the fit's lengthscales, since it may have missed what an input does."""
        family, own = self.family, self.family.chart.lengthscale
        ratios = family.split(self.inner.plain.theta[: len(family.root)])[0]
        return own * (ratios / 2).exp() if ratios.shape == own.shape else own

    def _coordinates(self, X: Tensor) -> Tensor:
        return self.family.chart(X) / self._lengths

    @cached_property
    @torch.no_grad()
    def _nearest(self) -> Nearest:
        return Nearest(self._coordinates(self.regression.X))

    @cached_property
    @torch.no_grad()
    def _noise(self) -> Tensor:
        return self.regression.noise * self.inner.plain.scale.mean()

    @cached_property
    @torch.no_grad()
    def _neighbours(self) -> Neighbours:
        residuals, centres, setting = (
            self._residuals[1],
            self.regression.centres,
            self.family.setting,
        )
        # Where the centres take every row, only leaving one out shows how little is known.
        misses, own = residuals.clone(), self.inner.plain.left_out.values.mT
        misses[centres] = own.where(outlying(own) > 1, residuals[centres])
        return Neighbours(
            self._nearest,
            residuals,
            misses,
            self.regression.apart,
            self._noise,
            setting.noisy,
            setting.learn_noise,
        )

    def left_out(self) -> tuple[list[int], Tensor]:
        """``t`` random rows, and their ``t x k`` values less what the others predict."""
        return self._nearest.probed, self._neighbours.left_out * self.warp.unit

    @cached_property
    def _excess(self) -> Tensor:
        """The ``k x 1`` variances of the residuals, over those that the regression expects."""
        squares = (self._residuals[1] * ~self.regression.apart).square().mean(0, keepdim=True).mT
        expected = self.regression.variance * self.inner.plain.scale.unsqueeze(-1)
        return (squares / expected).clamp_min(1)

    @cached_property
    def _biases(self) -> tuple[Tensor, Tensor]:
        """The ``k x c`` middles of classes of the smooth values, and how far off each may be.

        Smoothing lowers every peak and fills every trough, so those errors do not average out along
        a level. Their size is the class's mean residual, with its standard error.
        """
        n, neighbours = len(self.regression.X), self._neighbours
        smooth, order = (self.regression.values - self._residuals[1]).sort(0)
        ends = [_OUTERMOST * (2**i - 1) for i in range(1, (n // (3 * _OUTERMOST)).bit_length())]
        ends += [n // 2, *(n - end for end in ends[::-1])]
        levels = torch.stack([part.mean(0) for part in smooth.tensor_split(ends)], -1)
        parts = (neighbours.residuals.gather(0, order) * neighbours.left).tensor_split(ends)
        sizes = torch.stack([own.mean(0).hypot(own.norm(dim=0) / len(own)) for own in parts], -1)
        return levels, sizes * (levels - smooth[n // 2, :, None]).sign()

    @cached_property
    def _rough(self) -> Prior:
        """The shape of the neighbours' error: it is correlated within a neighbourhood."""
        radius = self._nearest.radius
        kernel = RBFKernel().to(radius).requires_grad_(False)
        kernel.lengthscale = radius.clamp_min(1e-9) / 2
        return Prior(kernel, ZeroMean(), self._nearest.Z.shape[-1], radius.new_zeros(1))

    def _smooth(self, at: ConditionedMarginal) -> Tensor:
        return at.mean + self.regression.change(at) if self._residuals[0] else at.mean

    def mean(self, X: Tensor) -> Tensor:
        smooth = torch.cat([self._smooth(self.regression.at(x)) for x in X.split(_CHUNK)], -1)
        return self.warp.values(smooth.mT + self._neighbours(self._coordinates(X)).mean)

    def at(self, X: Tensor) -> Belief:
        before, at = self.inner.at(X), self.regression.at(X.unsqueeze(-3))
        Z, unit = self._coordinates(X.reshape(-1, self.dim)), self.warp.unit.unsqueeze(-1)
        mean, variance, edge, ratio = (
            t.reshape(*X.shape[:-1], t.shape[-1]).mT for t in self._neighbours(Z)
        )
        if self.family.setting.noisy and self._residuals[0]:
            own, gap = self.regression.variances(at)
            ratio = ((own + gap * ratio.square()) / at.model_variance).clamp(TINY, 1)
            ratio = (ratio * self._excess).sqrt()
        errors = list(before.errors)
        if self.inner.fitted.best is not self.inner.plain:
            other = before.mean - self.warp.values(at.mean.mT).mT
            errors.append(self._error(other, None, "ordinary: members"))
        rough = self._rough(Evaluation(Z.unflatten(0, X.shape[:-1]).unsqueeze(-3)))
        left = self._error(unit * (variance + TINY).sqrt(), rough, "rows")
        edges = self._error(unit * edge, None, "edges")
        smooth = self._smooth(at)
        biases = torch.stack(list(map(interpolated, smooth.unbind(-2), *self._biases)), -2)
        errors = [*(error.times(ratio) for error in errors), left, edges]
        errors.append(self._error(unit * biases, None, "smoothing"))
        return Belief(self.warp.values((smooth + mean).mT).mT, errors)
