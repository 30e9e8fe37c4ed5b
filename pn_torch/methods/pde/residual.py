"""A solution's residual away from the nodes, carried to an error by the problem's amplification."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
from pn_torch.tensors import TINY


class Residual:
    """Maps a candidate to independent errors of one standard deviation, in its own units.

    The first is what its residual at the check's points causes, and the second the most that its
    spikes could. The user's functions are not called there, so a part of the residual cannot be
    seen. That may be as large as the leave-one-out residual of the nearest node, with either sign,
    and gives one more error for each amplified function.

    Args:
        check: The problem on polynomials.
        parts: The conditions and the equation, with their values.
    """

    def __init__(self, check: Check, parts: Sequence[Part]) -> None:
        self.check, widths = check, check.widths
        ranges = [_range_of(part, X, widths) for part, X in zip(parts, check.points)]
        self.lower, self.upper = map(torch.cat, zip(*ranges))
        loads = check.weights[:, None] * check.Q @ check.amplified
        cells = []
        for part, X, load in zip(parts, check.points, loads.split(list(map(len, check.points)))):
            own = load.new_zeros(len(part.X), load.shape[-1])
            if len(widths) > 1 or part is parts[-1]:  # an end of an interval stands for no more
                own.index_add_(0, torch.cdist(X / widths, part.X / widths).argmin(-1), load)
            cells.append(own)
        #: How much a residual of 1 around each node drives each amplified function.
        self.cells = torch.cat(cells)

    def __call__(self, candidate: Candidate) -> Polynomials:
        check, unit = self.check, candidate.hypothesis.warp.unit
        data: Any = candidate.hypothesis.data
        found = torch.cat([candidate(rows).mean[0] for rows in check.rows])
        residual = found.clamp(self.lower / unit, self.upper / unit) - found
        seen = check.Q.mT @ (check.weights * residual)
        # The fit has made the residuals that matter small, so the expected ones count too.
        values, variances = candidate.left_out
        squares = values[0].square() + candidate.scale * variances * (not data.adapted)
        unseen = (squares @ self.cells[data.kept].square()).sqrt() * data.caution
        unresolved = check.strongest * (check.spikes @ residual.abs())
        loads = torch.column_stack([seen, unresolved, check.amplified * unseen])
        return Polynomials(check.inverse @ loads, check.bounds, check.degree)


def _range_of(part: Part, X: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the largest that a part's values can be at ``X``, with no regard to the PDE."""
    assert part.values is not None
    values = part.values.detach()
    if X.equal(part.X) or (values == values[0]).all():
        known = values if X.equal(part.X) else values[0].expand(len(X))
        return known, known
    unit = values.abs().max()
    prior = Prior(stationary_kernel(1.5, widths), PolynomialMean(), len(widths), unit.new_zeros(1))
    process = Conditioned(prior, Observation(Evaluation(part.X), values / unit))
    (residuals, variances), between = process.leave_one_out(), process(Evaluation(X))
    scale = (residuals.square() / variances).max() + TINY
    doubt = CHECK.doubt * (scale * between.model_variance).sqrt()
    return unit * (between.mean - doubt), unit * (between.mean + doubt)
