"""The error of a log evidence, part by part."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pn_torch.functionals import Integral
from pn_torch.gp.conditioned import Conditioned
from pn_torch.inference.jackknife import Jackknife
from pn_torch.methods.evidence.depth import FLOOR, bulk_depth
from pn_torch.methods.evidence.modes import ModeSearch
from pn_torch.methods.evidence.search import is_quadratic
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.unseen import UnseenModes
from pn_torch.methods.evidence.warped import Linearization, WarpedGP, latent_at

_CAUTIONS = {
    "peak not reached": "The nodes have not reached the likelihood's peak; raise the budget.",
    "too few nodes": "Too few nodes lie near the peak to give its shape; raise the budget.",
    "other modes": "A node may lie on the flank of another mode; raise the budget.",
    "peak elsewhere": (
        "The likelihood is rugged, and its highest peak may be elsewhere. Pass start= with a point "
        "near it, or raise the budget."
    ),
}


def error_budget(
    model: WarpedGP, tangent: Linearization, modes: ModeSearch, seed: int
) -> dict[str, Tensor]:
    """The standard deviations of independent errors.

    Only the first trusts the GP. The second is the change in the estimate when each node is left
    out in turn. The third allows for a bias that the GP would expect to average away, such as a
    jump leaves.
    """
    process, rule, X = model.base.process(), tangent.rule, model.train_X
    nodes = modes.nodes
    Z, depth, d = nodes.Z, nodes.depth, nodes.dim
    assert isinstance(process, Conditioned)
    marginal = process(Integral(rule))
    changes = Jackknife(process).changes(marginal.weights[0])
    pointwise = rule.weights.abs() @ latent_at(model.base, rule.points)[1]
    # A peak is found once d + 1 nodes lie in its bulk, and little of it above the best of them.
    shortfall = depth[depth.isfinite()].sort().values[: d + 1][-1] - bulk_depth(d)
    supposed = UnseenModes(nodes.scores, X, depth, tangent.particles.X, tangent.shares, seed)
    unseen = modes.chance * supposed.share
    gaps = d == 1 or supposed.open > TUNING.modes.open
    elsewhere = gaps and (modes.is_open or modes.is_cut_short)
    return {
        "model": marginal.stddev[0],
        "leave-one-out": changes.norm(),
        "common bias": (TUNING.common * pointwise).maximum(
            TUNING.common_residual * changes.abs().sum()
        ),
        "too few nodes": _underdetermined(depth, d) * (not is_quadratic(Z, depth)),
        "peak not reached": shortfall.relu() + _rise(depth, tangent.level, changes.norm(), d),
        "other modes": unseen + TUNING.other_mode * (modes.other_mode is not None),
        "peak elsewhere": unseen.new_tensor(math.inf if elsewhere else 0.0),
        "summation": tangent.error.sqrt(),
    }


def _rise(depth: Tensor, level: Tensor, jackknife: Tensor, d: int) -> Tensor:
    """max(level, 0) + further r L: the higher ground that the model expects, and more of a climb.

    r is the rise in the last nodes, and L = min(1, jackknife / lost)^4 is near 1 if the model
    predicts badly. If L times the sum exceeds the bulk's depth, nothing bounds it.
    """
    earlier = depth[: math.ceil(len(depth) * (1 - TUNING.lately))].min().clamp_max(FLOOR)
    lost = (jackknife / TUNING.lost).clamp_max(1) ** 4
    rise = level.relu() + TUNING.further * earlier * lost
    return rise.where((rise * lost < bulk_depth(d)) | (earlier == 0), torch.inf)


def _underdetermined(depth: Tensor, d: int) -> Tensor:
    """A fit passes through nodes that are fewer than a quadratic's coefficients, right or wrong."""
    near = (1 / (1 + (depth / (TUNING.near * bulk_depth(d))) ** 2)).sum()
    missing = 1 - near / (TUNING.spare * (d + 1) * (d + 2) / 2)
    return TUNING.freedom * d * missing.relu()


def cautions(parts: dict[str, Tensor]) -> tuple[str, ...]:
    """What a user should know about the large parts."""
    flags = [text for name, text in _CAUTIONS.items() if parts[name] >= TUNING.other_mode]
    if torch.isinf(parts["summation"]):
        flags.append("The likelihood's peak is too thin, or too far in the prior's tail.")
    return tuple(flags)
