"""A fit with the errors that only show under a measure. Every answer is a question to it.

Three errors join the fit's own. Each is one normal variable times a shape in space.

- A bias, in proportion to the fit's standard deviation. It makes up what the fit's errors leave
  of the jackknife variance of the integral, as when many residuals have one sign.
- What no node has seen, in a tail or on a pole. It lies where the values are also largest.
- A stretch of the values about their middle. A fit shrinks whatever it does not resolve, so its
  errors at high values share a sign, and those at low values the other. The integral does not
  change, and so no jackknife shows it, but a variance and a tail do.
"""

from __future__ import annotations

import math
from collections import deque
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pn_torch.discrepancy.continuation import continuation_error, truncation_error
from pn_torch.discrepancy.flanks import Flank, flank
from pn_torch.discrepancy.leave_one_out import LeftOut
from pn_torch.discrepancy.regimes import are_outer, regime_changes, regime_error
from pn_torch.discrepancy.residuals import LocalAllowance
from pn_torch.discrepancy.sums import SUMMED_NODES, ErrorSums
from pn_torch.discrepancy.tails import Tails
from pn_torch.embeddings import Method
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate, Hypothesis
from pn_torch.inference.distribution import half_width_factor, t_factor
from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Fitted, Wrapped
from pn_torch.inference.quadrature import Quadrature
from pn_torch.inference.rules import is_same
from pn_torch.measures import Measure, draws_in
from pn_torch.measures.scores import scored
from pn_torch.tensors import EPS, TINY, root_sum_of_squares, smooth_step, sum_of

# A variance that comes from residuals rests on few of them, and has about this many degrees of
# freedom. They shape the tails; the 95% half-width does not depend on them.
_RESIDUAL_DOF = 3.0

# Residuals have heavy tails, so this many count as one degree of freedom in the half-width, which
# is Satterthwaite's count for a kurtosis of 9. Noise lightens them. The count stops at the last.
_RESIDUALS_PER_DOF, _NOISY_PER_DOF, _FEWEST_DOF = 4.0, 3.0, 2.0

# A t statistic's 97.5% point moves by (2 z^2 + 1) / 6 times the skewness of the mean.
_EDGEWORTH = 1.45

# The unseen part lies where at least this share of the integrated standard deviation does.
_TOP = 1 / 64

# It counts from this share of the other errors. Without it, the integral's own points serve for
# the shapes too, while this share of them count.
_NOTICED, _EVEN = 0.3, 1 / 8

# The stretch grows as the square of a standard value, and levels off from about the second number
# at the first, in standard deviations of the fit.
_STRETCH, _STRETCHED = 1.0, 2.5

# A peak this many times the mean has most of the variance on few even points.
_TOWERING = 300.0

# Each output of a model asks for the same integrals, so the last few are kept.
_REMEMBERED = 32

# The relative error of the 1-D rule for a density.
_LINE_RULE = 1e-10

# The rounding that each further coefficient of the mean adds, in machine epsilons.
_PER_COEFFICIENT = 16


def result_dof(free: int, noisy: bool) -> float:
    """The degrees of freedom of a result from ``free`` more values than the mean takes."""
    return max(free, 1) if noisy else min(max(free, 1), _RESIDUAL_DOF)


class WithDiscrepancy(Wrapped):
    """The belief about a fit's ``k`` outputs.

    Args:
        fitted: The fit.
        measure: The probability measure under which it was made.
        plain: An ordinary GP on the same data.
        free: The number of values, less that of the mean's coefficients.
        precision: Their relative rounding.
        grids: For each input that has few levels, the rows of each level.
    """

    def __init__(
        self,
        fitted: Fitted,
        measure: Measure,
        plain: Candidate,
        free: int,
        precision: float,
        grids: list[list[Tensor]],
    ) -> None:
        self.fitted, self.measure, self.plain, self.grids = fitted, measure, plain, grids
        super().__init__(fitted)
        self._integrals: deque[tuple[Measure, Belief]] = deque(maxlen=_REMEMBERED)
        self.free, self.precision = max(free, 1), precision
        family: Any = fitted.best.family
        noisy = family.setting.noisy
        fewer = self.free / (_NOISY_PER_DOF if noisy else _RESIDUALS_PER_DOF)
        self._unit = half_width_factor(result_dof(free, noisy))
        # The errors' scale is itself in doubt, so they are widened as Student's t would.
        factor = t_factor(max(fewer, min(self.free, _FEWEST_DOF)))
        if family.setting.learn_noise:  # a sample that lacks a long tail looks low and precise
            skews = normalize(fitted.errors.residuals, eps=TINY).pow(3).sum(-1)
            factor += _EDGEWORTH * skews.abs().mean().item()
        self.widening, self.draws_factor = factor / self._unit, t_factor(self.free) / self._unit

    def at(self, X: Tensor) -> Belief:
        at = self.fitted.at(X)
        at = at.plus(self._errors(self._shape.of(at) * self._shape.amplitudes.unsqueeze(-1)))
        return at.times(self.widening)

    def peak(self, output: int) -> Tensor | None:
        """The family's own, or else that of a logarithm whose top towers over its integral."""
        X, sizes = self.fitted.data.X, self.fitted.data.Y[:, output].abs()
        if (found := self.inner.peak(output)) is not None or not self.signed[output]:
            return found
        top, mean = sizes.argmax(), self.left_out.quadrature.mean[output].abs()
        if sizes[top] < _TOWERING * mean or are_outer(self.measure, X[top]):
            return None
        Z = (chart := scored(self.measure)).standardize(X)
        width = (Z - Z[top]).norm(dim=-1).where(sizes < sizes[top] / 2, 1).min().clamp_max(1)
        return torch.stack([X[top], chart.unstandardize(Z[top] - width * Z[top].sign())])

    def integral(self, measure: Measure) -> Belief:
        for known, belief in self._integrals:
            if is_same(known, measure):
                return belief
        self._integrals.append((measure, self._integrate(measure)))
        return self._integrals[-1][1]

    @torch.no_grad()
    def _integrate(self, measure: Measure) -> Belief:
        own = is_same(self.measure, measure)
        left_out = self.left_out if own else self._left_out(measure)
        quadrature, unit = left_out.quadrature, left_out.quadrature.unit
        if own:
            errors, bias, unseen, stretch = self._own_errors, 0 * unit, self.unseen, 0 * unit
        else:
            errors = (sums := ErrorSums(quadrature)).errors
            bias, unseen, stretch = self._shape.amplitudes * self._shape.integrated(sums)
        bias = bias.maximum(_shortfall(left_out.variance, errors, unit))
        diverges = unit.new_tensor([not self.tails.moments(j) for j in range(len(unit))]).bool()
        unseen = unseen.masked_fill(diverges, math.inf)
        errors = [*errors, *self._errors(torch.stack([bias, unseen, stretch]).unsqueeze(-1))]
        errors = [error.times(self.widening) for error in errors]

        # The computed mean has errors of its own, which are not the function's.
        coefficients = self.size - float(self.fitted.best.process.solver.dof)
        solved = EPS * (2 + _PER_COEFFICIENT * (coefficients - 1))
        digits = _LINE_RULE if quadrature.method is Method.LINE_RULE else solved
        terms = (quadrature.weights * self.fitted.data.Y.mT).norm(dim=-1).nan_to_num(posinf=0)
        numerical = {
            "inner sum": quadrature.inner_variance.sqrt() * unit * self.widening,
            "rounding": max(self.precision, digits) * quadrature.mean.abs().maximum(terms),
        }
        errors += [self._error(size.unsqueeze(-1), cause) for cause, size in numerical.items()]
        root = quadrature.draws_error
        size = root.norm(dim=-1) * unit * self.draws_factor
        size = size if all(part.converged for part in draws_in(measure)) else size + math.inf
        errors.append(Error(size[:, None], None, "draws", normalize(root, eps=TINY)))
        mean = quadrature.mean.unsqueeze(-1)
        return Belief(mean, errors, weights=quadrature.weights, method=quadrature.method)

    @cached_property
    @torch.no_grad()
    def unwarped(self) -> WithDiscrepancy:
        """The belief of the best family on f itself, under which f may change its sign."""
        data, ranking = self.fitted.data, self.fitted.ranking
        linear = (Hypothesis(f, data).like(t) for f, t in ranking if not f.warp(data.Y).sign.any())
        best = next(linear, self.plain)
        fitted = Fitted([Member(best, torch.ones_like(data.Y[0]))], LocalAllowance, best, ranking)
        return WithDiscrepancy(
            fitted, self.measure, self.plain, self.free, self.precision, self.grids
        )

    def _left_out(self, measure: Measure | None) -> LeftOut:
        quadrature = Quadrature(self.fitted, measure or self.measure, self.plain, measure is None)
        left_out = LeftOut(quadrature, self.grids)
        quadrature.sharpen(left_out.variance)
        return left_out

    @cached_property
    @torch.no_grad()
    def left_out(self) -> LeftOut:
        """The jackknife under the fit's own measure, with its ``quadrature``."""
        return self._left_out(None)

    @cached_property
    @torch.no_grad()
    def _own_sums(self) -> ErrorSums | None:
        """With many nodes the jackknife stands for them, since they would cost another solve."""
        return ErrorSums(self.left_out.quadrature) if self.size <= SUMMED_NODES else None

    @property
    def _own_errors(self) -> list[Error]:
        return self._own_sums.errors if self._own_sums else []

    @cached_property
    @torch.no_grad()
    def tails(self) -> Tails:
        return Tails(self.fitted, self.measure)

    @cached_property
    @torch.no_grad()
    def flanks(self) -> list[Flank | None]:
        """For each output, that of any peak which no node has climbed."""
        return [flank(self.fitted, self.plain, self.measure, j) for j in range(len(self.signed))]

    @cached_property
    @torch.no_grad()
    def unseen(self) -> Tensor:
        """The ``k`` standard deviations of what no node has seen of the integrals."""
        fitted, measure, X = self.fitted, self.measure, self.fitted.data.X
        family: Any = fitted.best.family
        middle = fitted.data.Y.median(0).values

        def relative(X: Tensor) -> Tensor:
            return fitted.mean(X) - middle

        total = self.tails.stddev().hypot(truncation_error(relative, measure))
        if not (family.chart.label or family.is_exact):
            total = total.hypot(continuation_error(relative, measure, X))
        if found := list(regime_changes(fitted, measure, X)):
            own = self.left_out.quadrature
            masses = own.rule.weights * are_outer(measure, own.rule.points)
            outer = (own.values - middle.unsqueeze(-1)).abs() @ masses
            total = total.hypot(regime_error(found, outer, X.shape[-1]))
        for j, own_flank in enumerate(self.flanks):
            if own_flank:  # a second peak is taken to be of the size of what is known
                known = self.left_out.quadrature.mean - self.left_out.quadrature.base[:, 0]
                total[j] = total[j].hypot(own_flank.size or known[j] / 2)
        return total.where(self.left_out.quadrature.visited.sum() < 1 - 4 * self.size * EPS, 0)

    @cached_property
    @torch.no_grad()
    def _shape(self) -> _Shapes:
        quadrature, unit = self.left_out.quadrature, self.left_out.quadrature.unit
        variance = self.left_out.variance.maximum(_between(self._own_errors, unit))
        # The unseen part lies in few places, so if it counts the points always go there.
        counts = (self.unseen / unit > _NOTICED * variance.sqrt()).any()
        sums = self._own_sums
        if sums is None or sums.counted < (1 if counts else _EVEN):
            sums = ErrorSums(quadrature, fine=True)
        sizes = torch.stack([_shortfall(variance, sums.errors, unit), self.unseen])
        return _Shapes(sums, sizes, self.tails.level())

    def _errors(self, scales: Tensor) -> list[Error]:
        bias, unseen, stretch = scales.unbind(-3)
        # The stretch is odd in the values, so all outputs share its variable.
        shared = Error(stretch, None, "stretch", torch.ones_like(self._signs))
        return [self._error(bias, "bias"), self._error(unseen, "unseen"), shared]

    def _error(self, scale: Tensor, cause: str) -> Error:
        return Error(self._signs * scale, None, cause, self.fitted.errors.loadings)

    @cached_property
    def _signs(self) -> Tensor:
        return self.fitted.warp.slope(self.fitted.data.Y[:1]).detach().sign().mT


def _between(errors: list[Error], unit: Tensor) -> Tensor:
    """The ``k`` variances of the integrated errors that a jackknife sees too, over ``unit``^2."""
    seen = [e.scale[:, 0] for e in errors if e.cause.endswith(("model", "allowance", "members"))]
    return sum_of((size / unit).square() for size in [0 * unit, *seen])


def _shortfall(variance: Tensor, errors: list[Error], unit: Tensor) -> Tensor:
    """The ``k`` standard deviations that those errors leave of a ``variance``."""
    return (variance - _between(errors, unit)).relu().sqrt() * unit


class _Shapes:
    """Those of the three errors. The integrals of the first two have the ``2 x k`` ``sizes``.

    The unseen part rises from half of the ``k`` values of ``level`` to all of it.
    """

    def __init__(self, sums: ErrorSums, sizes: Tensor, level: Tensor) -> None:
        (weights, at), self.origin = sums.sides[0], sums.quadrature.origin
        ordered, order = self._size(at).sort(descending=True)
        below = (weights * at.stddev()).gather(-1, order).cumsum(-1)
        top = ordered.gather(-1, (below < _TOP * below[:, -1:]).sum(-1, keepdim=True))[:, 0]
        self.level = top.minimum(level).clamp_min(TINY).unsqueeze(-1)
        # The values are standardised where the errors lie, and the stretch integrates to 0.
        shares = normalize(weights * at.stddev(), 1, eps=TINY)
        self.middle = (shares * at.mean).sum(-1, keepdim=True)
        spread = root_sum_of_squares(shares.sqrt() * (at.mean - self.middle), -1)
        self.reach = _STRETCHED * spread.unsqueeze(-1).clamp_min(TINY)
        self.offset = torch.zeros_like(self.reach)
        integrals = self.integrated(sums)
        self.offset = (integrals[2] / integrals[0]).nan_to_num(0, 0, 0).unsqueeze(-1)
        shrinks = not sums.fitted.best.family.is_exact  # a polynomial's prior is flat
        stretch = torch.full_like(sizes[:1], _STRETCH * shrinks)
        self.amplitudes = torch.cat([(sizes / integrals[:2]).nan_to_num(0, 0), stretch])

    def _size(self, at: Belief) -> Tensor:
        # Far beyond the nodes the mean falls back, and only its doubt shows how large f may be.
        return (at.mean - self.origin).abs() + at.stddev()

    def of(self, at: Belief) -> Tensor:
        """``[batch] x 3 x k x t``."""
        stddev, top = at.stddev(), 2 * self._size(at) / self.level - 1
        height = ((at.mean - self.middle) / self.reach).clamp(-_STRETCHED, _STRETCHED)
        height = (height * height.abs()).tanh() - self.offset
        return torch.stack([stddev, stddev * smooth_step(top), stddev * height], -3)

    def integrated(self, sums: ErrorSums) -> Tensor:
        """``3 x k``."""
        return sums.mean_of([self.of(at) for _, at in sums.sides])
