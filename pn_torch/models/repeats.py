"""Noise-free values at a repeated node."""

from __future__ import annotations

import torch
from torch import Tensor


def first_rows(X: Tensor, Y: Tensor, exact: Tensor, precision: float, name: str = "X") -> Tensor:
    """A mask of the rows to keep: all but the repeats of a row that has no noise.

    A repeat tells nothing new, yet the likelihood would count it as a perfect prediction.

    Args:
        X: ``n x d`` nodes.
        Y: ``n x m`` values.
        exact: ``n`` flags for the rows without noise.
        precision: The relative rounding of ``Y``.
        name: What to call ``X`` in the error.

    Raises:
        ValueError: If such rows have the same node and different values.
    """
    X, Y, rows = X.detach(), Y.detach(), torch.arange(len(X), device=X.device)
    # Distinct first coordinates settle the usual case without sorting whole rows.
    if len(X[:, 0].unique()) == len(X):
        return torch.ones_like(exact)
    group = torch.cat([X, (rows + 1).unsqueeze(-1) * ~exact.unsqueeze(-1)], -1).unique(
        dim=0, return_inverse=True
    )[1]
    first = torch.full_like(rows, len(X)).scatter_reduce(0, group, rows, "amin")[group]
    tolerance = 1e-8 * (Y.amax(0) - Y.amin(0)) + 4 * precision * Y.abs()
    conflicts = ((Y - Y[first]).abs() > tolerance).any(-1).nonzero()
    if len(conflicts):
        j = int(conflicts[0])
        raise ValueError(
            f"Rows {int(first[j])} and {j} of {name} are the same node but have different values, "
            f"{Y[first[j]].tolist()} and {Y[j].tolist()}. If the values are noisy, give their "
            "noise variance (Yvar, or a model's train_Yvar) or pass learn_noise=True."
        )
    return first == rows
