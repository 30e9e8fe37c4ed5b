"""The part of a learnt noise that recurs at a repeated node, and so belongs to the function.

A fit takes whatever varies below the spacing of the nodes for noise. If a share phi of that is the
function's own, the standardised residuals z at one node have the correlation phi. So k of them have

    -2 log p = sum (z - mean z)^2 / (1 - phi) + k (mean z)^2 / (1 + (k - 1) phi)
               + (k - 1) log(1 - phi) + log(1 + (k - 1) phi).

This is the split into pure error and lack of fit: Draper and Smith, *Applied Regression Analysis*.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.gp.repeats import first_equal

# The values of phi, and their prior chances. None is near 1, since counts agree by chance.
_SHARES, _CHANCES = (0.0, 0.5, 0.75, 0.9), (0.85, 0.05, 0.05, 0.05)


def recurring_share(X: Tensor, residuals: Tensor) -> Tensor:
    """The ``k`` posterior means of phi, from ``k x n`` residuals at ``n x d`` nodes.

    Without a repeat, the noise is taken at its word.
    """
    _, labels, counts = first_equal(X).unique(return_inverse=True, return_counts=True)
    if len(counts) == len(X):
        return torch.zeros_like(residuals[:, 0])
    means = (
        residuals.new_zeros(len(residuals), len(counts)).index_add(1, labels, residuals) / counts
    )
    within = (residuals - means[:, labels]).square().sum(-1)
    shares, chances = residuals.new_tensor([_SHARES, _CHANCES]).unsqueeze(-1)
    together = 1 + (counts - 1) * shares
    misfit = within / (1 - shares) + (counts / together) @ means.square().mT
    misfit += (len(X) - len(counts)) * (1 - shares).log() + together.log().sum(-1, keepdim=True)
    return (shares * (chances.log() - misfit / 2).softmax(0)).sum(0)
