"""Whether failures have anything to do with the place, by a permutation test."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pn_torch.tensors import TINY

# The permutations, and the most nodes of each kind that take part.
_PERMUTATIONS, _MOST = 999, 256


def p_value(succeeded: Tensor, failed: Tensor, Y: Tensor) -> float:
    """The chance of so clear a pattern, were the failures dealt to the nodes at random.

    The failures may lie to one side, at the ends of one input, far out, where the outputs are
    extreme, or close together. The least of those five p-values is ranked among its permutations.

    Args:
        succeeded: ``n x d`` normal scores.
        failed: ``k x d``.
        Y: The ``n x m`` values at the former.
    """
    random = np.random.default_rng(0)
    rows, others = (random.permutation(len(Z))[:_MOST].tolist() for Z in (succeeded, failed))
    Z = _standard(torch.cat([succeeded[rows], failed[others]]))
    flags = np.arange(len(Z)) >= len(rows)
    shuffled = random.permuted(np.tile(flags, (_PERMUTATIONS, 1)), axis=1)
    dealt = Z.new_tensor(np.vstack([flags, shuffled]) - flags.mean())

    ranks = _standard(Y[rows, :: Y.shape[-1] // 8 + 1].argsort(0).argsort(0).to(Z))
    own = Z[: len(rows)] - Z[: len(rows)].mean(0)
    trends = Z @ torch.linalg.solve(own.mT @ own + torch.eye(Z.shape[-1]).to(Z), own.mT @ ranks)
    squares = torch.cdist(Z, Z).square().fill_diagonal_(torch.inf)
    closeness = (-squares / (4 * squares.amin(-1).mean() + TINY)).exp()

    def largest(features: Tensor) -> Tensor:
        return (dealt @ _standard(features)).abs().amax(-1)

    statistics = torch.stack(
        [
            (dealt @ Z).norm(dim=-1),
            largest(torch.cat([Z, Z.square()], -1)),
            largest(Z.norm(dim=-1, keepdim=True)),
            largest(torch.cat([trends, trends.square()], -1)),
            (dealt @ closeness * dealt).sum(-1),
        ]
    )
    # Equal sets of nodes must tie, whatever the order of their sums.
    lowered = statistics - 1e-9 * statistics.abs().amax(-1, keepdim=True)
    beaten = torch.searchsorted(statistics.sort().values, lowered).amax(0)
    return (beaten >= beaten[0]).double().mean().item()


def _standard(columns: Tensor) -> Tensor:
    deviations = columns - columns.mean(0)
    return deviations / (deviations.square().mean(0).sqrt() + 1e-12 * columns.abs().amax(0) + TINY)
