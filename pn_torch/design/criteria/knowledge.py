"""How much the largest of some means is expected to rise: the knowledge gradient.

An experiment moves ``t`` means from a to a + z B, for standard normal z. The rise is
E max(a + z B) - max(a). Source: Frazier, Powell and Dayanik (2009), *The Knowledge-Gradient Policy
for Correlated Normal Beliefs*.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from botorch.utils.safe_math import log_fatplus
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

# Lines are steeper than each other by at least this, in units of the prior's spread.
_LEAST_SLOPE = 1e-100

# A draw without a rise counts for about this much, so that the logarithm keeps a slope.
_SOFTNESS = 1e-8

# Past this many standard deviations a corner's logarithm falls as that of a power. The true one
# falls so fast that it would swamp an optimiser, and the rise is below 1e-16 either way.
_FAR = 8.0

# The logarithm of what a line adds that is not on the envelope.
_NOTHING = -1e5

# The logistic function of this multiple of z is within 0.01 of the normal distribution function.
_LOGISTIC = 1.7

# New values leave at least this share of a constraint's variance, which is only linearised.
_LEFT = 1e-2


def log_excess(c: Tensor) -> Tensor:
    """log E max(z - c, 0) for standard normal z and c >= 0."""
    near, beyond = c.clamp_max(_FAR), (c / _FAR).clamp_min(1).log()
    mills = math.sqrt(math.pi / 2) * torch.special.erfcx(near / math.sqrt(2))
    log_density = -(near * near + math.log(2 * math.pi)) / 2
    return log_density + torch.log1p(-near * mills) - (_FAR**2 + 2) * beyond


def log_gain(gaps: Tensor, spread: Tensor) -> Tensor:
    """log E max(gaps + spread z, 0) for standard normal z."""
    return torch.logaddexp(spread.log() + log_excess(gaps.abs() / spread), gaps.relu().log())


def log_feasible(means: Tensor, stddev: Tensor) -> Tensor:
    """The log chance that a margin is positive. Its logistic tails allow for a wrong model."""
    return logsigmoid(_LOGISTIC * means / stddev)


def log_rise(means: Tensor, slopes: Tensor) -> Tensor:
    """The exact ``[batch]`` log rise for one observation, from ``[batch] x t`` lines a + b z.

    The upper envelope of the lines turns by b' - b at each corner c, and each corner adds
    (b' - b) E max(z - |c|, 0).
    """
    means, slopes = torch.broadcast_tensors(means, slopes)
    slopes, order = slopes.sort(-1)
    means = means.gather(-1, order)
    with torch.no_grad():
        turns = (slopes.unsqueeze(-2) - slopes.unsqueeze(-1)).clamp_min_(_LEAST_SLOPE)
        crossings = (means.unsqueeze(-1) - means.unsqueeze(-2)).div_(turns)
        steeper = torch.ones(crossings.shape[-2:], dtype=torch.bool, device=means.device).triu(1)
        # A line leads from where it passes the last flatter one until a steeper one passes it.
        begins = crossings.masked_fill(~steeper, -torch.inf).amax(-2)
        ends = crossings.masked_fill_(~steeper, torch.inf).amin(-1)
        leads = begins <= ends
        index = torch.arange(means.shape[-1], device=means.device)
        before = torch.where(leads, index, -1).cummax(-1).values.roll(1, -1)
        is_corner = leads & (0 <= before) & (before < index)
        before = before.clamp_min(0)
    turn = torch.where(is_corner, slopes - slopes.gather(-1, before), 1.0).clamp_min(_LEAST_SLOPE)
    gap = (means.gather(-1, before) - means).abs()
    logs = turn.log() + log_excess(gap / turn)
    return logs.masked_fill(~is_corner, _NOTHING).logsumexp(-1)


def log_rise_by_draws(means: Tensor, shifts: Tensor, normal: Tensor, pending: int = 0) -> Tensor:
    """``R x [batch]`` estimates of the log rise for ``k`` observations.

    Args:
        means: ``[batch] x t``.
        shifts: ``[batch] x k x t``, the matrix B.
        normal: ``R x S x k`` draws of z.
        pending: The rise that the first observations, this many, would bring is left out.
    """
    z, log_weights = _widened(normal)
    present = means.unsqueeze(-2) + z[:, :pending] @ shifts[..., :pending, :]
    future = present + z[:, pending:] @ shifts[..., pending:, :]
    # The present leader keeps its mean on average, so only what another gains on it counts.
    leader = present.argmax(-1, keepdim=True)
    other = future.scatter(-1, leader, -torch.inf).amax(-1)
    logs = log_fatplus(other - future.gather(-1, leader).squeeze(-1), tau=_SOFTNESS)
    return _replicates(logs + log_weights, normal)


def log_feasible_rise(
    means: Tensor, stddev: Tensor, shifts: Tensor, normal: Tensor, sources: Sequence[int]
) -> Tensor:
    """As :func:`log_rise_by_draws`, for an objective times the chance that no margin is negative.

    Source: Ungredda and Branke (2024), *Bayesian Optimisation for Constrained Problems*.

    Args:
        means: ``G x t``: the objective, which is 0 where a margin is negative, and the margins.
        stddev: Their ``G x t`` standard deviations.
        shifts: ``[batch] x G x k x t``.
        normal: ``R x S x m k`` draws, for ``k`` observations of ``m`` independent outputs.
        sources: The output that each of the ``G`` rows reads.
    """
    z, log_weights = _widened(normal)
    z = z.unflatten(-1, (-1, shifts.shape[-2])).movedim(-2, 0)[list(sources)]
    future = means.unsqueeze(-2) + z @ shifts
    left = (stddev**2 - shifts.square().sum(-2)).maximum(_LEFT * stddev**2).sqrt().unsqueeze(-2)

    def log_worth(means: Tensor, stddev: Tensor) -> Tensor:
        chances = log_feasible(means[..., 1:, :, :], stddev[..., 1:, :, :]).sum(-3)
        return softplus(means[..., 0, :, :].clamp_min(-8), 8).log() + chances

    leader = log_worth(means.unsqueeze(-2), stddev.unsqueeze(-2)).argmax(-1)
    worth = log_worth(future, left)
    other, own = worth.index_fill(-1, leader, -torch.inf).amax(-1), worth[..., leader][..., 0]
    unit = other.maximum(own)  # where nothing is feasible, every worth is tiny
    logs = unit + log_fatplus((other - unit).exp() - (own - unit).exp(), tau=_SOFTNESS)
    return _replicates(logs + log_weights, normal)


def _widened(normal: Tensor) -> tuple[Tensor, Tensor]:
    """The rise often comes from rare values, so the draws are widened and then weighted back."""
    k, z = normal.shape[-1], normal.flatten(0, 1)
    widening = 1 + 3 / k
    log_weights = (k * math.log(widening) - (widening - 1) * z.square().sum(-1)) / 2
    return math.sqrt(widening) * z, log_weights


def _replicates(logs: Tensor, normal: Tensor) -> Tensor:
    """The ``R x [batch]`` log means of ``[batch] x R S`` logarithms."""
    logs = logs.unflatten(-1, normal.shape[:2]).logsumexp(-1)
    return logs.movedim(-1, 0) - math.log(normal.shape[1])
