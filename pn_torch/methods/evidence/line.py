"""Whether a likelihood of one parameter is rugged, and where a higher peak could still hide.

On a line the nodes are themselves a transect, so this costs none until they show ripples.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pn_torch.methods.evidence.depth import FLOOR, depths
from pn_torch.methods.evidence.landscape import Landscape
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import distances

_MODES, _PLACES = TUNING.modes, 2048


def is_rugged(nodes: Landscape) -> bool:
    """Whether the values, in the order of their nodes, cross several valleys."""
    order = nodes.Z[:, 0].argsort(stable=True)
    depth, blur = depths(nodes.Y)[order], _blur(nodes)[order]
    turns, sign, turn = 0, 1, math.inf
    for value, slack in torch.stack([depth, blur], -1)[depth < FLOOR].tolist():
        if sign * value - slack > turn + _MODES.valley:
            turns, sign, turn = turns + 1, -sign, math.inf
        turn = min(turn, sign * value + slack)
    return turns >= 2 * _MODES.valleys


def _blur(nodes: Landscape) -> Tensor:
    """The most that each value's own noise may move it."""
    return _MODES.noise * nodes.noise.sqrt()


def hiding_places(nodes: Landscape, seed: int) -> tuple[Tensor, float]:
    """Even draws from the prior at which a peak would have raised no value, and their share.

    That peak is as high as the best one and half as wide. The best one's shape is taken to be the
    parabola that passes below every value. Ripples are much alike in the user's coordinates.
    """
    X, depth = nodes.scores.fold(nodes.X), depths(nodes.Y)
    places = nodes.scores.fold(nodes.plain.measure.sample(_PLACES, seed + 1, "sobol"))
    radii = (X - X[depth.argmin()]).norm(dim=-1)
    below = (depth > _MODES.valley + _blur(nodes)) & (depth < FLOOR) & (radii > 0)
    curvature = (depth / radii.square()).where(below, 0.0).max()
    gaps = distances(places, X)
    # A deep valley beside a peak says no more about it than the usual level does.
    level = depth.where(depth < FLOOR, torch.nan)[gaps.argmin(-1)].nanmedian()
    hidden = (4 * curvature * gaps.square() >= depth.fmin(level) + 1).all(-1)
    return nodes.plain(places[hidden]), hidden.double().mean().item()
