"""Sums of independent levels, each with a result of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.combined import Sum
from pn_torch.inference.distribution import Distribution, t_factor
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense import Inference, TableFit, integral_of
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.view import split_outputs


def _half_widths(parts: Sequence[Result]) -> Tensor:
    return torch.stack([part.distribution.half_width for part in parts])


def _times(factor: Tensor, spread: Tensor) -> Tensor:
    return torch.where(factor != 0, factor * spread, 0.0)  # which 0 times infinity is not


def _combined(center: Tensor, parts: Sequence[Result], factors: Tensor) -> Distribution:
    """A Student-t distribution for an error that is the sum of ``L x m`` factors times the parts'.

    The 95% half-widths add in squares, which errs on the wide side for Student-t variables. The
    degrees of freedom are Welch's, but at least 3, so that the variance is finite.
    """
    dofs = [part.distribution.dof for part in parts]
    squares = _times(factors.square(), _half_widths(parts).square())
    shares = (squares / squares.sum(0)).nan_to_num(0)
    inverse = (shares.square() / shares.new_tensor(dofs).unsqueeze(-1)).sum(0).max().item()
    dof = max(3.0, 1 / inverse) if inverse else 3.0
    scales = factors * factors.new_tensor([*map(t_factor, dofs)]).unsqueeze(-1) / t_factor(dof)
    matrix = partial(_matrix, [part.distribution for part in parts], scales)
    return Distribution(center, squares.sum(0) / t_factor(dof) ** 2, matrix, dof)


def _matrix(parts: Sequence[Distribution], scales: Tensor) -> Tensor:
    matrices = torch.stack([part.scale_matrix() for part in parts])
    return _times(scales.unsqueeze(-1) * scales.unsqueeze(-2), matrices).sum(0)


def weighted_sum(
    center: Tensor, parts: Sequence[Result], factors: Tensor, model: Any, name: str, **fields: Any
) -> Result:
    """The result at ``center`` whose error is the sum of ``L x m`` factors times the parts'."""
    distribution = _combined(center, parts, factors)
    widths = _times(factors.abs(), _half_widths(parts))
    # A level's cautions are noise unless the level matters.
    matters = (widths.square() >= 0.05 * widths.square().sum(0)).any(-1).tolist()
    flags = [f"{name} {i}: {f}" for i, part in enumerate(parts) for f in part.flags if matters[i]]
    own = _times(factors.square(), torch.stack([part.model_variance for part in parts]))
    nodes: list[Any] = [part.X for part in parts]
    diagnostics = {
        "levels": list(parts),
        "evaluations": [len(X) for X in nodes],
        "half_widths": widths,
    }
    return Result(
        distribution,
        model,
        labelled(nodes),
        model_variance=own.sum(0),
        method=", ".join(dict.fromkeys(part.method for part in parts)),
        flags=tuple(flags),
        measure=parts[0].measure,
        summarize=parts[0].summarize,
        moments=partial(_fewest_moments, parts),
        diagnostics=diagnostics | fields.pop("diagnostics", {}),
        **fields,
    )


def _fewest_moments(parts: Sequence[Result], output: int) -> int:
    """Never 0, since another level may be what leaves the mean unknown."""
    return max(1, min(part.moments(output) if part.moments else 2 for part in parts))


def labelled(nodes: Sequence[Tensor]) -> Tensor:
    """The nodes of all levels, with each row's level in a last column."""
    return torch.cat([torch.nn.functional.pad(X, (0, 1), value=i) for i, X in enumerate(nodes)])


def multilevel(levels: Sequence[Table], measure: Measure, inference: Inference) -> Result:
    """The sum of the integrals of independent levels."""
    parts = [integral_of(TableFit(inference, level, measure)) for level in levels]
    means = torch.stack([part.mean for part in parts])
    ones = torch.ones_like(means)
    posteriors: list[Any] = [part.posterior for part in parts]
    return weighted_sum(
        means.sum(0),
        parts,
        ones,
        ModelListGP(*(m for part in parts for m in split_outputs(part.model))),
        "Level",
        Y=torch.cat([level.Y for level in levels]),
        rule=partial(_side_by_side, parts),
        posterior=Sum(posteriors, ones, ones, 0 * ones[0]),
    )


def _side_by_side(parts: Sequence[Result]) -> Tensor:
    return torch.cat([part.weights for part in parts], -1)
