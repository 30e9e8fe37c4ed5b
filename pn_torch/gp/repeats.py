"""Nodes that repeat, and noise-free values at them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.functionals import block_shape
from pn_torch.gp.conditioned import Observation


def first_equal(X: Tensor) -> Tensor:
    """For each row of the matrix ``X``, the index of the first row that equals it."""
    X, rows = X.detach(), torch.arange(len(X), device=X.device)
    if _differ_at_once(X):
        return rows
    group = X.unique(dim=0, return_inverse=True)[1]
    return torch.full_like(rows, len(X)).scatter_reduce(0, group, rows, "amin")[group]


def first_close(X: Tensor, tolerance: Tensor) -> Tensor:
    """For each row of ``X``, the first that is within ``d`` tolerances of it in every column."""
    Z = ((X - X[:1]) / tolerance).detach().cpu().numpy()
    near = KDTree(Z).query_ball_point(Z, 1.0, p=math.inf) if len(Z) else []
    return torch.tensor([min(rows) for rows in near], dtype=torch.long, device=X.device)


def is_new(X: Tensor, taken: Tensor) -> Tensor:
    """A mask of the rows of ``X`` that repeat no earlier row and no row of ``taken``."""
    first = first_equal(torch.cat([taken, X]))
    return (first == torch.arange(len(first), device=X.device))[len(taken) :]


def conflicts(X: Tensor, Y: Tensor, exact: Tensor, precision: float) -> tuple[Tensor, Tensor]:
    """For each ``exact`` row the first such at its node, and ``n x m`` flags for other values."""
    rows = torch.arange(len(X), device=X.device)
    if _differ_at_once(X):
        return rows, torch.zeros_like(Y, dtype=torch.bool)
    # A label of its own keeps each noisy row apart.
    first = first_equal(torch.cat([X, ((rows + 1) * ~exact).unsqueeze(-1)], -1))
    tolerance = 1e-8 * (Y.amax(0) - Y.amin(0)) + 4 * precision * Y.abs()
    return first, (Y - Y[first]).abs() > tolerance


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
    first, apart = conflicts(X.detach(), Y.detach(), exact, precision)
    if apart.any():
        j = int(apart.any(-1).nonzero()[0])
        raise ValueError(
            f"Rows {int(first[j])} and {j} of {name} are the same node but have different values, "
            f"{Y[first[j]].tolist()} and {Y[j].tolist()}. If the values are noisy, give their "
            "noise variance (Yvar, or a model's train_Yvar) or pass learn_noise=True."
        )
    return first == torch.arange(len(X), device=X.device)


def check_agreement(observations: Sequence[Observation], noise: Tensor, precision: float) -> None:
    """Refuse an exact value or derivative in the last observation that contradicts another.

    ``noise`` is the process's own variance for each output. Sums, integrals and batches are not
    compared.
    """
    new = _exact_rows(observations[-1], noise, precision)
    if not len(new):
        return
    table = torch.cat([*(_exact_rows(seen, noise, precision) for seen in observations[:-1]), new])
    spread = table[:, -1].max() - table[:, -1].min()
    table = table[torch.isin(table[:, 0], new[:, 0])]  # spares sorting all the rest
    values, first = table[:, -1], table[first_equal(table[:, :-1]), -1]
    conflicts = ((values - first).abs() > 1e-8 * spread + 4 * precision * values.abs()).nonzero()
    if len(conflicts):
        j = int(conflicts[0])
        node = table[j, : observations[-1].functional.dim].tolist()
        raise ValueError(
            f"The node {node} is observed twice with different values, {first[j].item()} and "
            f"{values[j].item()}. If the values are noisy, give their variance as noise, or build "
            "the model with learn_noise=True."
        )


def _exact_rows(seen: Observation, noise: Tensor, precision: float) -> Tensor:
    """Rows (point, order, output, value) for the plain components whose only noise is rounding."""
    tables, end = [noise.new_zeros(0, 2 * seen.functional.dim + 2)], 0
    if seen.values is None or (variances := seen.noise + torch.zeros_like(seen.values)).ndim > 1:
        return tables[0]
    for block in seen.functional.blocks:
        *batch, n, k = block_shape(block, len(noise))
        own = slice(end, end := end + n * k)
        if batch or any(term.atom.measure for term in block):
            continue
        factors = torch.stack([(noise.new_ones(n, k) * t.coefficient).flatten() for t in block])
        # A gradient has several terms, but each of its components reads only one.
        single, values = factors.count_nonzero(0) == 1, seen.values[own]
        for term, factor in zip(block, factors):
            outputs = term.outputs(len(noise)).expand(n, k).flatten()
            X = term.atom.X.expand(n, -1).repeat_interleave(k, 0)
            order = X.new_tensor(term.atom.order).expand_as(X)
            total = variances[own] + seen.process_noise * noise[outputs]
            rows = single & (factor != 0) & (total <= (precision * values) ** 2)
            tables.append(torch.column_stack([X, order, outputs, values / factor])[rows].detach())
    return torch.cat(tables)


def _differ_at_once(X: Tensor) -> bool:
    """Distinct first coordinates settle the usual case without sorting whole rows."""
    return len(X[:, 0].unique()) == len(X)
