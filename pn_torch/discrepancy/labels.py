"""A label that only one node has. The fit lends it the others' shape, which no residual checks.

Its error is r (1 - exp(-‖(z - z_i) / s‖^2)) wherever it occurs, for that node's leave-one-out
residual r and the inputs' spreads s. A label that is like the others there adds nothing.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pn_torch.inference.candidate import Candidate
from pn_torch.inference.errors import Error


def lone_labels(best: Candidate) -> list[tuple[int, int]]:
    """The input and the row of each such label."""
    family: Any = best.family
    found = []
    for i in family.chart.measure.categories if hasattr(family, "chart") else ():
        _, labels, counts = best.hypothesis.data.X[:, i].unique(True, True, True)
        found += [(i, row) for row in (counts[labels] == 1).nonzero()[:, 0].tolist()]
    return found


def lone_errors(
    best: Candidate, residuals: Tensor, lone: list[tuple[int, int]], X: Tensor
) -> list[Error]:
    """Theirs at ``[batch] x 1 x t x d`` points, given the ``k x n`` latent residuals."""
    family: Any = best.family
    chart, nodes, (lower, upper) = (
        family.chart,
        best.hypothesis.data.X,
        best.hypothesis.values.aminmax(dim=-1),
    )
    # A node that fixes a parameter alone has no prediction, and any residual.
    sizes = residuals.abs().minimum((upper - lower).unsqueeze(-1))
    Z, seen = (chart(points) / chart.moments[1] for points in (X, nodes))
    errors = []
    for i, row in lone:
        shape = -(-(Z - seen[row]).square().sum(-1)).expm1() * (X[..., i] == nodes[row, i])
        errors.append(Error(sizes[:, [row]] * shape, cause=f"{i} {row}: labels"))
    return errors
