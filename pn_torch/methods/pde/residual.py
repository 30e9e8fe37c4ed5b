"""A solution's error, from its residual between the nodes.

The error e of a linear problem solves the same problem with the residual as its data. The check
solves that on polynomials. What it leaves of the residual, times a gain, bounds what it misses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.inference.candidate import Candidate
from pn_torch.methods.pde.chebyshev import Polynomials
from pn_torch.methods.pde.check import Check
from pn_torch.methods.pde.problem import Part
from pn_torch.methods.pde.tuning import CHECK
from pn_torch.models.hyperparameters import stationary_kernel
from pn_torch.tensors import TINY, sum_of


class Checked(NamedTuple):
    """What the check finds of one candidate, in its own units.

    Attributes:
        residuals: Each part's residual at the check's points.
        shapes: Independent errors of one standard deviation. The first is the estimate of e, and
            the others are what that may miss.
        size: Their root mean square together.
    """

    residuals: Sequence[Tensor]
    shapes: Polynomials
    size: Tensor


class Residual:
    """Maps a candidate to what the check finds of it.

    Where values are not known between the nodes, a part of the residual cannot be seen. That may be
    as large as the leave-one-out residual of the nearest node, with either sign, and gives one more
    error for each amplified function.

    Args:
        check: The problem on polynomials.
        parts: The conditions and the equation, with their values.

    Attributes:
        is_complete: Whether the residual is known wherever the equation or a condition holds.
        values: Each part's values at the check's points, or the middle of what they can be.
    """

    def __init__(self, check: Check, parts: Sequence[Part]) -> None:
        self.check, self.sizes, widths = check, list(map(len, check.points)), check.widths
        loads = (check.weights[:, None] * check.Q @ check.amplified).split(self.sizes)
        self.is_complete, self.values, margins, drives = True, list[Tensor](), [], []
        for i, (part, cells, X) in enumerate(zip(parts, check.cells, check.points)):
            if cells.values is None:
                values, margin = _interpolated(part, X, widths)
            else:
                values, margin = cells.values[check.chosen[i]], torch.zeros_like(X[:, 0])
            is_end = len(widths) == 1 and part is not parts[-1]  # which stands for no more
            own = loads[i].new_zeros(len(part.X), loads[i].shape[-1])
            if not (is_end or (part.can_grow and cells.values is not None)):
                self.is_complete = False
                own.index_add_(0, torch.cdist(X / widths, part.X / widths).argmin(-1), loads[i])
            self.values.append(values)
            margins.append(margin)
            drives.append(own)
        #: How much a residual of 1 around each node drives each amplified function.
        self.drives = torch.cat(drives)
        self.margins, self._found = torch.cat(margins), dict[Candidate, Checked]()

    def __call__(self, candidate: Candidate) -> Checked:
        if candidate not in self._found:
            self._found[candidate] = self._checked(candidate)
        return self._found[candidate]

    def _checked(self, candidate: Candidate) -> Checked:
        check, unit = self.check, candidate.hypothesis.warp.unit
        data: Any = candidate.hypothesis.data
        found = torch.cat([candidate(rows).mean[0] for rows in check.rows])
        residual = torch.cat(self.values) / unit - found
        residual = residual - residual.clamp(-self.margins / unit, self.margins / unit)
        seen = check.Q.mT @ (check.weights * residual)
        # What the last third of the degrees adds stands for what higher ones would.
        last = seen * (torch.arange(len(seen), device=seen.device) >= check.size_without(2))
        missed = self._missed(check.weights * residual - check.Q @ seen)
        # The fit has made the residuals that matter small, so the expected ones count too.
        values, variances = candidate.left_out
        squares = values[0].square() + candidate.scale * variances * (not data.adapted)
        unseen = (squares @ self.drives[data.kept].square()).sqrt() * data.inflation
        loads = [seen, last, check.typical * missed, check.amplified * unseen]
        stacked = torch.column_stack(loads)
        shapes = Polynomials(check.inverse @ stacked, check.bounds, check.degree)
        return Checked(residual.split(self.sizes), shapes, (check.amplifier @ stacked).norm())

    def _missed(self, left: Tensor) -> Tensor:
        """The error that the weighted residual ``left`` causes, which no polynomial accounts for.

        Its smooth part, as beside an unresolved layer, has the problem's own gain; it is orthogonal
        to the amplified functions, so theirs does not count. The rest is short waves.
        And the check's sums are over a stratified sample, whose error the cells' variances give.
        """
        check, parts = self.check, left.split(self.sizes)
        smooth = torch.cat([basis.mT @ own for basis, own in zip(check.smooth, parts)]).norm()
        sides, inside = (own.norm() for own in (check.even * left).tensor_split([-self.sizes[-1]]))
        short = check.short_gain * inside + min(check.short_gain, 1.0) * sides
        effects = (check.effects * left).split(self.sizes)
        sampling = sum_of(map(_stratified_variance, effects, check.chosen)).sqrt()
        bound = min(check.gain, CHECK.amplified) * smooth + short + sampling
        return bound if check.follows else CHECK.lost * bound


def _stratified_variance(terms: Tensor, chosen: Tensor) -> Tensor:
    """The variance of the sum of terms at the ``C x K`` chosen points of the cells."""
    table = terms.new_zeros(chosen.shape).masked_scatter(chosen, terms)
    counts = chosen.sum(-1, keepdim=True)
    deviations = (table - table.sum(-1, keepdim=True) / counts) * chosen
    return (deviations.square() * counts / (counts - 1).clamp_min(1)).sum()


def _interpolated(part: Part, X: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """A part's values at ``X`` from those at its nodes alone, and how far off they can be."""
    assert part.values is not None
    values = part.values.detach()
    if (values == values[0]).all():
        return values[0].expand(len(X)), torch.zeros_like(X[:, 0])
    unit = values.abs().max()
    prior = Prior(stationary_kernel(1.5, widths), PolynomialMean(), len(widths), unit.new_zeros(1))
    process = Conditioned(prior, Observation(Evaluation(part.X), values / unit))
    (residuals, variances), between = process.leave_one_out(), process(Evaluation(X))
    scale = (residuals.square() / variances).max() + TINY
    return unit * between.mean, unit * CHECK.margin * (scale * between.model_variance).sqrt()
