"""Points around the rows of a long table that show what a rule's own points would miss."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.inference.rules import Rule
from pn_torch.measures import Gaussian, Uniform
from pn_torch.measures.scores import factors_of, scored
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.proposal import Normal, Proposal

# A shorter table's rows each stand for so much mass that a rule has points there.
_LONG = 1024

# The rows at which the posterior mean is asked, and the most of them that become spots.
_ASKED, _SPOTS = 512, 128

# A spot is missed by so many times what this share of the rule's points stay within.
_FAR, _USUAL = 2.0, 0.99

# A spot reaches as far as so many other rows.
_REACH = 4

# The spots get this share of a rule's points on top.
_ADDED = 0.25


def may_hide(inputs: Inputs, Y: Tensor | None) -> bool:
    """Whether a table with these values can show what the rules for the ``inputs`` would miss."""
    summed = inputs.finite is not None or inputs.standard.has_draws
    return Y is not None and len(Y) >= _LONG and not summed


def spots_of(
    inputs: Inputs, nodes: Tensor, misses: Tensor, usual: Tensor, miss: Callable[[Tensor], Tensor]
) -> Proposal | None:
    """A normal around each row that a simple guess misses by far more than a rule's points show.

    Args:
        inputs: The measure.
        nodes: The rows' ``n x d`` coordinates.
        misses: The ``n`` sizes of the guess's errors in their values, which may be noise.
        usual: Those in the posterior mean, at the rule's points.
        miss: Maps rows to those in the posterior mean there.
    """
    least = _FAR * usual.quantile(_USUAL) + 1e-9
    sizes, rows = misses.nan_to_num(0).topk(min(_ASKED, len(misses)))
    scores, placed = _scores(inputs, nodes)
    if not len(rows := rows[sizes > least]) or not placed.any():
        return None
    sizes, order = miss(rows).topk(min(_SPOTS, len(rows)))
    normals, rows = [], rows[order[sizes > least]]
    for center in scores[rows]:
        squares = (scores - center).square().sum(-1)
        width = (squares.where(squares > 0, 1e9).kthvalue(_REACH).values / placed.sum()).sqrt()
        normals.append(Normal(1 / len(rows), center, width.clamp_max(1).where(placed, 1.0)))
    return Proposal(tuple(normals)) if normals else None


def with_spots(inputs: Inputs, rule: Rule, spots: Proposal, seed: int) -> Rule:
    """``rule`` and further points, which share the mass by their densities (Veach, 1997)."""
    if not rule.sampled:  # a Gauss rule would not resolve its own share
        size = 2 ** (len(rule.weights) - 1).bit_length()
        rule = Proposal.centered(inputs).watching(_ADDED).draw(inputs, size, seed)[1]
    sizes = len(rule.weights), int(_ADDED * len(rule.weights))
    own = spots.draw(inputs, sizes[1], seed + 1)[1]
    points = torch.cat([rule.points, own.points])
    scores = _scores(inputs, points)[0]
    ratios = _ADDED * (spots.log_density(scores) + scores.square().sum(-1) / 2).exp()
    weights = torch.cat([rule.weights, torch.full_like(own.weights, 1 / sizes[0])]) / (1 + ratios)
    # Each batch, and every beginning, holds its share of both.
    order = torch.cat([(torch.arange(size).to(weights) + 0.5) / size for size in sizes]).argsort()
    return Rule(points[order], weights[order] / weights.sum(), True)


def _scores(inputs: Inputs, Z: Tensor) -> tuple[Tensor, Tensor]:
    """The ``n x D`` scores of coordinates, and ``D`` flags. Without one, a score is left at 0."""
    factors, scores, placed = factors_of(inputs.standard), [], []
    for factor, own in zip(factors, Z.split([factor.dim for factor in factors], -1)):
        known = isinstance(factor, Uniform | Gaussian)
        scores.append(
            scored(factor).standardize(own) if known else own.new_zeros(len(Z), factor.unit_dim)
        )
        placed += [known] * factor.unit_dim
    found = torch.cat(scores, -1).nan_to_num(0)
    return found, found.new_tensor(placed).bool() & (found != found[0]).any(0)
