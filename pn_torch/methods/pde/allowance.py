"""How wrong a PDE's solution may be, for any functional of it.

The check estimates the error from the residual between the nodes. Beside that estimate stands the
kernel's own error, scaled for each functional by itself with the help of the jackknife: leaving out
row i would change the functional by w_i r_i, for its weight w_i and the row's leave-one-out
residual r_i. So the band widens where, and for what, the rows that are predicted badly matter.

If the residual is known everywhere, the check gives the size of that error, and the jackknife only
its place. Otherwise the jackknife counts in full, and so do other kernels that fit nearly as well.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation, Functional
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.errors import Error
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.jackknife import Jackknife
from pn_torch.inference.posterior import Fitted
from pn_torch.methods.pde.residual import Residual
from pn_torch.methods.pde.tuning import TUNING
from pn_torch.tensors import EPS, TINY, sum_of


def influence(candidate: Candidate, marginal: ConditionedMarginal) -> Tensor:
    """``[batch] x t x N`` squared weights on the rows, each with a limited leverage."""
    most = TUNING.leverage * marginal.model_variance.unsqueeze(-1) / candidate.left_out.variances
    squares = marginal.weights.square().minimum(most)
    data: Any = candidate.hypothesis.data
    if data.adapted and data.functional.dim == 1:
        # The ends of an interval are exact, and would bring back the kernel's own scale.
        return squares * (torch.arange(len(data.Y)).to(squares) >= len(data.Y) - data.sizes[-1])
    return squares


class Leveraged:
    """The jackknife of one candidate, in which no row has more than a limited leverage."""

    def __init__(self, candidate: Candidate) -> None:
        data: Any = candidate.hypothesis.data
        self.candidate = candidate
        self.lines = Jackknife(candidate.process, list(data.lines()))

    def variance(self, marginal: ConditionedMarginal) -> Tensor:
        """The ``[batch] x t`` sums of the squared changes, one for each row.

        On a grid, the nodes of a line predict each other and share their errors, so then whole
        lines are left out too, in each direction. That doubles a gap, so half the sum counts.
        """
        weights, most = marginal.weights, TUNING.leverage * marginal.model_variance
        largest = influence(self.candidate, marginal) @ self.candidate.left_out.values[0].square()
        for lines in self.lines.by_groups(weights):
            total = sum_of(squares * most / expected.maximum(most) for squares, expected in lines)
            largest = largest.maximum(total / 2)
        return largest


class Allowance:
    """The errors of a fit to collocation data, in the units of its process.

    Args:
        fitted: The fit.
        weights: How much each other member's family counts, from 0 to 1.
        residual: Gives the errors that a candidate's residual between the nodes causes.
    """

    def __init__(
        self, fitted: Fitted, weights: Mapping[ProcessFamily, Tensor], residual: Residual
    ) -> None:
        data: Any = fitted.data
        self.checked, self.loadings = residual(fitted.best), data.Y.new_ones(1, 1)
        self.jackknife, probes = Leveraged(fitted.best), Evaluation(data.probes)
        self.alternatives = [(weights[other.family], other) for other, _ in fitted.members[1:]]
        own = fitted.best(probes)
        self.factor, local = data.inflation**2, self.jackknife.variance(own)
        squared = self.checked.size.square()
        variance = TUNING.typical * squared + _rounding(own).square()
        if residual.is_complete:
            self.factor = (squared / (local.mean() + TINY)).clamp_max(self.factor)
        else:
            # A small residual may be luck, so what is typical of any good kernel counts everywhere.
            variances = [
                weight * Leveraged(other).variance(other(probes))
                for weight, other in self.alternatives
            ]
            share = TUNING.typical_on_grid if self.jackknife.lines.groupings else TUNING.typical
            variance = variance + share * self.factor * torch.stack([local, *variances]).amax(0)
        self.scale = (
            fitted.best.scale * (not data.adapted) + (variance / own.model_variance).median()
        )

    def of(self, functional: Functional, best: ConditionedMarginal) -> list[Error]:
        local = self.factor * self.jackknife.variance(best) / best.model_variance.clamp_min(TINY)
        errors = [Error((self.scale + local).sqrt(), best, "model")]
        errors += [Error(e, cause="residual") for e in self.checked.shapes(functional).unbind(-1)]
        # A bias that all rows share hides from a jackknife, but not from another kernel.
        for weight, other in self.alternatives:
            gap = (other(functional).mean - best.mean).reshape(local.shape)
            errors.append(Error(weight.sqrt() * gap, cause="members"))
        return errors


def _rounding(solution: ConditionedMarginal) -> Tensor:
    """The rounding error of the mean, whose terms can be far larger than their sum."""
    terms = solution.observed_cross * solution.process.fit.dual[0]
    return EPS * (TUNING.rounding * solution.mean.abs().max() + terms.norm(dim=-2).max())
