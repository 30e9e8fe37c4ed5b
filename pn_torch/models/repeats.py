"""Nodes that repeat, and noise-free values at them."""

from __future__ import annotations

import torch
from torch import Tensor


def first_equal(X: Tensor) -> Tensor:
    """For each row of the matrix ``X``, the index of the first row that equals it."""
    X, rows = X.detach(), torch.arange(len(X), device=X.device)
    if _differ_at_once(X):
        return rows
    group = X.unique(dim=0, return_inverse=True)[1]
    return torch.full_like(rows, len(X)).scatter_reduce(0, group, rows, "amin")[group]


def is_new(X: Tensor, taken: Tensor) -> Tensor:
    """A mask of the rows of ``X`` that repeat no earlier row and no row of ``taken``."""
    first = first_equal(torch.cat([taken, X]))
    return (first == torch.arange(len(first), device=X.device))[len(taken) :]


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
    if _differ_at_once(X):
        return torch.ones_like(exact)
    # A label of its own keeps each noisy row apart.
    first = first_equal(torch.cat([X, ((rows + 1) * ~exact).unsqueeze(-1)], -1))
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


def _differ_at_once(X: Tensor) -> bool:
    """Distinct first coordinates settle the usual case without sorting whole rows."""
    return len(X[:, 0].unique()) == len(X)
