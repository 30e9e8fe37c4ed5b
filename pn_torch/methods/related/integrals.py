"""Each row's integral under one fit over (x, t), with the integrals of that fit's errors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.discrepancy.faces import at_faces
from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.discrepancy.regimes import are_outer, regime_changes, regime_error
from pn_torch.embeddings import Method
from pn_torch.families import Family
from pn_torch.functionals import Evaluation, Integral
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.data import spread_of
from pn_torch.inference.errors import Error
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.jackknife import Jackknife, weights_of_sum
from pn_torch.inference.over_draws import Average
from pn_torch.inference.posterior import CHUNK, Fitted
from pn_torch.inference.quadrature import points_in
from pn_torch.inference.rules import Rule
from pn_torch.measures import Empirical, Measure, NoExactRule
from pn_torch.methods.related.rows import crossed
from pn_torch.methods.related.rule import focus_in_x, row_average, row_rule
from pn_torch.methods.related.tails import face_errors, tail_errors
from pn_torch.tensors import EPS, TINY, root_sum_of_squares, sum_of

# The points in each row for a double sum, and the most for a mean.
_DOUBLE, _FINEST = 128, 2048

# The mean takes its finer sum, or all of a chain, if that has no more kernel entries than this.
_AFFORDABLE = 2**28

# The rough process's ratio at even nodes on a line, as in the jackknife of a whole integral.
_EVEN_KAPPA = 1 / 6


class RowBelief(NamedTuple):
    """The belief about ``k`` outputs in ``D`` rows. Each tensor is ``k x D``, in the user's units.

    Attributes:
        mean: The estimates.
        errors: Their parts, by cause. A process's part is given by its standard deviation alone.
        shapes: The signed parts that are one variable for all rows.
        changes: ``k x D x n``, how much leaving out each node may move each integral. The other
            errors of two rows are as correlated as these.
        model_variance: The best member's own.
        method: How the means were computed.
    """

    mean: Tensor
    errors: list[Error]
    shapes: list[Error]
    changes: Tensor
    model_variance: Tensor
    method: Method


class _Linear(NamedTuple):
    """A process's ``D x (k or 1) x n`` weights on its values, and its variances at unit scale."""

    weights: Tensor
    variance: Tensor

    def kappa(self, candidate: Candidate) -> Tensor:
        """Each variance over the sum of squared changes that the process expects."""
        return self.variance / (self.weights.square() @ candidate.left_out.variances + TINY)


def closed_form(candidate: Candidate, measure: Measure, rows: Tensor) -> ConditionedMarginal | None:
    """The candidate's marginal of the integrals over x in ``D x p`` rows, if it has one."""
    family: Any = candidate.family
    charted = getattr(type(family), "coordinates", None) is Family.coordinates
    # A long sum over a finite measure would be squared for each row.
    if not (charted and family.integral()) or points_in(measure) > _DOUBLE // 4:
        return None
    d = family.chart.space.dim - rows.shape[-1]
    node = candidate.hypothesis.data.X[:1, : measure.dim]
    held = family.chart(crossed(node, rows)[:, 0])[:, d:]
    with suppress(NoExactRule):
        space = family.chart.space.marginal(range(d))
        marginal = candidate.process(Integral(space, dims=range(d), at=held))
        return None if marginal.method is Method.DISCRETIZED else marginal
    return None


class RowIntegrals:
    """Those of a fit's ``k`` outputs.

    Members with closed forms use them. Otherwise the fit's mean and each of its errors are summed
    over an inner rule. As for a whole integral, the variance is at least the jackknife's.

    Args:
        fitted: The fit.
        measure: The probability measure on x.
        columns: The ``D x p`` rows.
        grids: Lists of the nodes that share a level of some input, and are left out together.
    """

    def __init__(
        self, fitted: Fitted, measure: Measure, columns: Tensor, grids: list[list[Tensor]]
    ) -> None:
        self.fitted, self.measure, self.columns, self.grids = fitted, measure, columns, grids
        self.nodes = fitted.data.X[:, : measure.dim]
        self.focus = focus_in_x(fitted.best.focus, columns)
        self.exact = [closed_form(member.candidate, measure, columns) for member in fitted.members]
        #: The ``k x 1`` units of the weights and of the variances.
        self.unit = spread_of(fitted.data.Y).clamp_min(TINY).unsqueeze(-1)

    def belief(self, whole: WithDiscrepancy) -> RowBelief:
        """With the widening and the tails of the ``whole`` fit."""
        fitted, unit = self.fitted, self.unit
        simple = all(
            type(m.candidate.family).errors is ProcessFamily.errors for m in fitted.members
        )
        rough = (
            closed_form(fitted.errors.rough, self.measure, self.columns)
            if simple and all(self.exact)
            else None
        )
        errors, shapes, best, other = self._summed() if rough is None else self._closed(rough)
        parts = self._jackknife(best, other)
        seen = [e.scale for e in errors + shapes if e.cause.endswith(("model", "allowance"))]
        if not seen:
            errors += [Error(part.sqrt() * unit, cause=cause) for cause, part in parts.items()]
        else:
            short = sum_of(parts.values()) - sum_of((size / unit).square() for size in seen)
            errors.append(Error(short.relu().sqrt() * unit, cause="bias"))
        if self.focus.peak is not None and not fitted.logarithm:
            # The few nodes on a peak or a ball hardly show how far it reaches into other rows.
            own = sum_of((error.scale / unit).square() for error in errors + shapes)
            errors.append(Error((own.mean(-1, True) - own).relu().sqrt() * unit, cause="bias"))
        shapes += self._unseen(whole, best.weights)
        others = root_sum_of_squares(torch.stack([e.scale for e in errors + shapes]), 0)
        mean, inner, draws = self._mean(others)
        errors, shapes = (
            [error.times(whole.widening) for error in own]
            for own in ([*errors, Error(inner, cause="inner sum")], shapes)
        )
        weights = self._of_values(best.weights)
        terms = root_sum_of_squares(weights * fitted.data.Y.mT, -1).mT.nan_to_num(posinf=0)
        rounding = max(whole.precision, 2 * EPS) * mean.abs().maximum(terms)
        errors.append(Error(rounding, cause="rounding"))
        shapes += [Error(root, cause="draws") for root in draws.unbind(-1)]
        sizes = fitted.errors.scales * fitted.best.left_out.variances + fitted.errors.excess**2
        method = max(Method.DISCRETIZED if own is None else own.method for own in self.exact)
        own = (best.variance * fitted.best.scale).mT * unit.square()
        changes = (best.weights * sizes.sqrt()).transpose(0, 1)
        return RowBelief(mean, errors, shapes, changes, own, method)

    def _of_values(self, weights: Tensor) -> Tensor:
        """Weights on the latent values as weights on the user's."""
        return weights * self.unit / self.fitted.warp.slope(self.fitted.data.Y).mT

    def _closed(self, rough: ConditionedMarginal) -> tuple[list, list, _Linear, _Linear]:
        fitted, exact = self.fitted, [own for own in self.exact if own]
        unit, mean = fitted.warp.unit.unsqueeze(-1), fitted.average([own.mean for own in exact])
        shapes = [
            Error(member.share.sqrt().unsqueeze(-1) * (own.mean - mean) * unit, cause="members")
            for member, own in zip(fitted.members, exact)
        ]
        ratio = unit / self.unit
        best, other = (
            _Linear(own.weights.unsqueeze(1) * ratio, own.model_variance[:, None] * ratio.mT**2)
            for own in (exact[0], rough)
        )
        return [], shapes, best, other

    @cached_property
    def _coarse(self) -> Rule:
        size = _DOUBLE * (2 if self.fitted.size > 4 * _DOUBLE else 1)
        return row_rule(self.measure, self.nodes, size, peak=self.focus.peak)

    def _grids(self, rule: Rule) -> Any:
        """The rule's points in a few rows at a time."""
        each = len(rule.points) * max(self.fitted.size, len(self.unit), _DOUBLE)
        parts = self.columns.split(max(CHUNK // 2 // each, 1))
        return (crossed(rule.points, columns) for columns in parts)

    def _summed(self) -> tuple[list, list, _Linear, _Linear]:
        fitted, rule, unit, found = self.fitted, self._coarse, self.unit, []
        for points in self._grids(rule):
            at = fitted.at(points)
            loadings = fitted.warp.slope(at.mean.mT).mT / unit * rule.weights
            sizes, linear = [], {}
            for error in at.errors:
                own = error.scale / unit * rule.weights
                if error.marginal is None:
                    sizes.append(own.sum(-1))
                    continue
                matrix: Any = error.marginal.cross(error.marginal)[..., 0, :, :]
                sizes.append((own @ matrix * own).sum(-1).relu().sqrt())
                if error.cause in ("model", "allowance"):
                    weights = weights_of_sum([error.marginal], loadings.unsqueeze(1))[:, 0]  # type: ignore[list-item]
                    linear[error.cause] = weights, (loadings @ matrix * loadings).sum(-1).relu()
            found.append([*linear["model"], *linear["allowance"], *sizes])
        each = [torch.cat(parts) for parts in zip(*found)]
        pairs = [(e, Error(size.mT * unit, None, e.cause)) for e, size in zip(at.errors, each[4:])]
        errors = [summed for error, summed in pairs if error.marginal is not None]
        shapes = [summed for error, summed in pairs if error.marginal is None]
        return errors, shapes, _Linear(*each[:2]), _Linear(*each[2:4])

    def _jackknife(self, best: _Linear, rough: _Linear) -> dict[str, Tensor]:
        """The ``k x D`` variances, as in :class:`~pn_torch.discrepancy.leave_one_out.LeftOut`."""
        own, errors, weights = self.fitted.best, self.fitted.errors, best.weights

        def added(changes: Tensor) -> Tensor:
            return changes.sum(-1).square()

        expected = (weights.square() * own.left_out.variances * errors.scales).sum(-1)
        changes = weights * errors.excess
        parts = {
            "model": best.kappa(own) * expected.maximum(added(weights * errors.unexplained)),
            "allowance": rough.kappa(errors.rough)
            * changes.square().sum(-1).maximum(added(changes)),
        }
        if self.grids:
            groupings = Jackknife(own.process, self.grids).by_groups(weights)
            sums = [sum_of(squares for squares, _ in groups) for groups in groupings]
            parts["grid"] = _EVEN_KAPPA * torch.stack(sums).amax(0)
        parts |= at_faces(own, self.measure, self.nodes, weights)
        return {cause: part.mT for cause, part in parts.items()}

    def _unseen(self, whole: WithDiscrepancy, weights: Tensor) -> list[Error]:
        """What a tail or a pole hides of the rows' mean, in the rows that rest on its values."""
        fitted, joint, tails = self.fitted, whole.measure, whole.tails
        X, Y = fitted.data.X, fitted.data.Y
        middle, weights = Y.median(0).values, self._of_values(weights).abs()
        sizes, hidden = (Y - middle).abs().mT, tails.stddev()
        if found := list(regime_changes(fitted, joint, X)):
            outer = (weights.mean(0) * sizes * are_outer(joint, X)).sum(-1)
            hidden = hidden.hypot(regime_error(found, outer, X.shape[-1]))
        top = (2 * sizes / tails.level().clamp_min(TINY).unsqueeze(-1) - 1).clamp(0, 1)
        shares = (weights * sizes * top).sum(-1).mT
        shares = shares / shares.mean(-1, keepdim=True).clamp_min(TINY)
        ends = (errors(fitted, self.measure, self.columns) for errors in (tail_errors, face_errors))
        return [Error(size, cause="unseen") for size in (hidden.unsqueeze(-1) * shares, *ends)]

    def _magnitude(self, X: Tensor) -> Tensor:
        """The sizes in the middle row, which say how closely points should gather at a peak."""
        values = self.fitted.mean(crossed(X, self.columns.median(0, True).values)[0])
        return ((values - self.fitted.data.Y.median(0).values) / self.unit.mT).abs().mean(-1)

    def _average(self, size: int, function: Callable[[Tensor], Tensor]) -> Average:
        """The ``k x D`` means over ``size`` points of a map from nodes to ``t x k`` values."""
        magnitude = None if self.focus.peak is None else self._magnitude
        average = row_average(self.measure, self.nodes, size, self.focus, magnitude)
        k = len(self.unit)

        def in_rows(columns: Tensor, X: Tensor) -> Tensor:
            values = function(crossed(X, columns).flatten(0, 1))
            return values.view(len(columns), len(X), k).mT.flatten(0, 1)

        parts = self.columns.split(max(CHUNK // (size * k), 1))
        found = zip(*(average(partial(in_rows, columns)) for columns in parts))
        return Average(*(torch.cat(own).unflatten(0, (-1, k)).transpose(0, 1) for own in found))

    def _mean(self, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ``k x D`` means, the error of any sum, and a ``k x D x r`` root of that of draws."""
        fitted, warp, exact = self.fitted, self.fitted.warp, self.exact
        summed = [member for member, own in zip(fitted.members, exact) if own is None]
        most = _AFFORDABLE // (len(self.columns) * fitted.size * max(len(summed), 1))
        if self.measure.has_draws:  # control variates count only in the sum over all draws
            count = points_in(self.measure)
            size = count if isinstance(self.measure, Empirical) and count <= most else _FINEST
            mean, root = self._average(size, fitted.mean)
            return mean, 0 * others, root

        function: Callable[[Tensor], Tensor]
        if fitted.logarithm:
            known, function = 0 * others, fitted.mean
        else:
            latent = fitted.average([0 * others if own is None else own.mean for own in exact])
            known = warp.values(latent.mT).mT

            def function(Z: Tensor) -> Tensor:
                parts = map(Evaluation, Z.split(max(2**16 // fitted.size, 256)))
                means = (sum_of(s[:, None] * own(part).mean for own, s in summed) for part in parts)
                return torch.cat(list(means), -1).mT * warp.unit

        mean = inner = torch.zeros_like(others)
        for size in (_FINEST // 4, _FINEST)[: 1 + (most >= _FINEST)] if summed else ():
            mean, root = self._average(size, function)
            inner = root_sum_of_squares(root, -1)
            if (inner.norm(dim=-1) <= others.nan_to_num(0, 0).norm(dim=-1)).all():
                break
        return known + mean, inner, others.new_zeros(*others.shape, 0)
