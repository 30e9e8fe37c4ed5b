"""Sums of independent levels, each with a result of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.atoms import Atoms, declared_atoms
from pn_torch.inference.combined import Sum
from pn_torch.inference.limited import limited
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense import Inference, TableFit, integral_of
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.view import split_outputs
from pn_torch.tensors import map_tensors


class LevelFit(TableFit):
    """That of one term of a sum. Only the whole sum has the output's limits."""

    has_limits = False


def _half_widths(parts: Sequence[Result]) -> Tensor:
    return torch.stack([part.distribution.half_width for part in parts])


def _times(factor: Tensor, spread: Tensor) -> Tensor:
    return torch.where(factor != 0, factor * spread, 0.0)  # which 0 times infinity is not


def weighted_sum(
    center: Tensor,
    parts: Sequence[Result],
    factors: Tensor,
    posterior: Posterior,
    model: Any,
    name: str,
    atoms: Atoms,
    **fields: Any,
) -> Result:
    """The integral of a ``posterior`` with ``L x m`` factors on its parts' errors."""
    measure: Any = parts[0].measure
    widths = _times(factors.abs(), _half_widths(parts))
    # The level with the widest interval shapes the tails.
    dof = max(3.0, parts[int(widths.nan_to_num(0, 0).amax(-1).argmax())].distribution.dof)
    probability = map_tensors(measure, Tensor.detach).normalized()
    posterior = limited(posterior, atoms, probability)
    belief: Any = posterior.integral(probability)
    distribution = belief.distribution(dof)
    mass = map_tensors(measure.mass, Tensor.detach)
    center = center + (center.clamp(*mass * atoms.limits) - center).detach()
    distribution = replace(distribution.times(mass), center=center)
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
        posterior=posterior,
        measure=measure,
        summarize=parts[0].summarize,
        fits=tuple(fitted for part in parts for fitted in part.fits),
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
    parts = [integral_of(LevelFit(inference, level, measure)) for level in levels]
    means = torch.stack([part.mean for part in parts])
    ones = torch.ones_like(means)
    posteriors: list[Any] = [part.posterior for part in parts]
    return weighted_sum(
        means.sum(0),
        parts,
        ones,
        Sum(posteriors, ones, ones, 0 * ones[0]),
        ModelListGP(*(m for part in parts for m in split_outputs(part.model))),
        "Level",
        declared_atoms(inference.output_range, levels[0].Y),
        Y=torch.cat([level.Y for level in levels]),
        rule=partial(_side_by_side, parts),
    )


def _side_by_side(parts: Sequence[Result]) -> Tensor:
    return torch.cat([part.weights for part in parts], -1)
