"""A label that only one or two nodes have. The fit lends it the others' shape, hardly checked.

Its error is r prod_i g_i wherever it occurs, with g_i = 1 - exp(-‖(z - z_i) / s‖^2) for its nodes
z_i and the inputs' spreads s. For one node, r is the leave-one-out residual. Two nodes check each
other only once, and only across their distance. So r is their residual over the root of g there,
widened as for one degree of freedom. A label that is like the others adds nothing.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pn_torch.inference.candidate import Candidate
from pn_torch.inference.distribution import t_factor
from pn_torch.inference.errors import Error
from pn_torch.tensors import EPS


def lone_labels(best: Candidate) -> list[tuple[int, Tensor]]:
    """The input and the rows of each such label."""
    family: Any = best.family
    found = []
    for i in family.chart.measure.categories if hasattr(family, "chart") else ():
        _, labels, counts = best.hypothesis.data.X[:, i].unique(True, True, True)
        found += [(i, (labels == label).nonzero()[:, 0]) for label in (counts <= 2).nonzero()]
    return found


def lone_errors(
    best: Candidate, residuals: Tensor, lone: list[tuple[int, Tensor]], X: Tensor
) -> list[Error]:
    """Theirs at ``[batch] x 1 x t x d`` points, given the ``k x n`` latent residuals."""
    family: Any = best.family
    nodes, (lower, upper) = best.hypothesis.data.X, best.hypothesis.values.aminmax(dim=-1)
    Z, seen = (family.chart(points) / family.chart.moments[1] for points in (X, nodes))

    def away(Z: Tensor, rows: Tensor) -> Tensor:
        return (-(-(Z.unsqueeze(-2) - seen[rows]).square().sum(-1)).expm1()).prod(-1)

    errors = []
    for i, rows in lone:
        size = residuals[:, rows].abs().amax(-1) / (away(seen[rows[0]], rows[1:]) + EPS).sqrt()
        size = size * (t_factor(1) / t_factor(3)) ** (len(rows) - 1)
        # A node that fixes a parameter alone has no prediction, and any residual.
        shape = away(Z, rows) * (X[..., i] == nodes[rows[0], i])
        cause = f"{i} {int(rows[0])}: labels"
        errors.append(Error(size.minimum(upper - lower).unsqueeze(-1) * shape, cause=cause))
    return errors
