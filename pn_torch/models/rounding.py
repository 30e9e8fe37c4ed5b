"""Values whose rounding does not stall a line search.

A nearly exact fit sums terms that are many decades larger than their total. Its mean is then right
to about 1e-8 of the prior's standard deviation, and what is left differs at random between the
closest points. An optimiser's last steps gain less than that, so its line search fails. The
gradient g is as accurate as the value, so a short step is known far better from it:

    f(x) = f(y) + (g(x) + g(y)) . (x - y) / 2,

for the nearest point y at which a gradient was lately asked for. That value is taken only if it
lies within the rounding of the computed one.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.gp.process import ROUNDING_FLOOR, Marginal
from pn_torch.tensors import TINY

# The points that are remembered, and the longest step as a share of the data's box.
_REMEMBERED, _REACH = 512, 0.02

# The step, in that box, over which a second difference is all rounding.
_PROBE = 1e-9

# Rounding is harmless below these shares of the means' spread, and of a standard deviation.
_HARMLESS = 1e-11, 1e-7


class Trail:
    """The last points of an optimiser, with the mean, the standard deviation and their gradients.

    Args:
        marginal_at: Maps ``[batch] x q x d`` points to their marginal, with ``m`` outputs each.
        X: Some such points, at which the rounding is measured.
        box: The ``2 x d`` box around the data.
    """

    def __init__(self, marginal_at: Callable[[Tensor], Marginal], X: Tensor, box: Tensor) -> None:
        self.unit = (box[1] - box[0]).where(box[1] > box[0], 1.0)
        X = X.detach().flatten(end_dim=-2)[:8]
        inward = self.unit.copysign(box.mean(0) - X)
        steps = _PROBE * inward * X.new_tensor([0, 1, 2])[:, None, None]
        with torch.no_grad():
            marginal = marginal_at((X + steps).unsqueeze(-2))
            mean, stddev = marginal.mean, marginal.stddev
        spread = (mean[1] - mean[1, -1]).abs().amax(0) + stddev[1].amax(0)
        sizes = (mean.diff(2, 0) / spread, stddev.diff(2, 0) / stddev[1])
        harmful = [(s.abs() > limit).flatten(0, -2).any(0) for s, limit in zip(sizes, _HARMLESS)]
        #: Which of the ``m`` means, and then of the standard deviations, have harmful rounding.
        self.rounded = torch.cat(harmful).nonzero()[:, 0].tolist()
        self.known: list[Tensor] = []

    def __call__(self, X: Tensor, marginal: Marginal) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the ``marginal`` at ``X``, with their own graphs."""
        mean, variance = marginal.mean, marginal.variance
        if not self.rounded or X.shape[:-1].numel() > _REMEMBERED:
            return mean, variance
        stddev, m = variance.sqrt(), mean.shape[-1] // X.shape[-2]
        columns = [(stddev if j >= m else mean)[..., j % m :: m] for j in self.rounded]
        found = [torch.autograd.grad(own.sum(), X, retain_graph=True)[0] for own in columns]
        limit = (ROUNDING_FLOOR * marginal.prior_variance).sqrt().minimum(stddev / 4)
        with torch.no_grad():
            values, slopes = torch.stack(columns, -1), torch.stack(found, -2) * self.unit
            limit = limit.reshape(-1, m).repeat(1, 2)
            offsets = torch.zeros_like(limit)
            offsets[:, self.rounded] = self._offsets(
                X.flatten(0, -2),
                values.flatten(0, -2),
                slopes.flatten(0, -3),
                limit[:, self.rounded],
            )
            shift, change = (part.reshape(mean.shape) for part in offsets.chunk(2, -1))
            factor = (1 + change / stddev.clamp_min(TINY)).square().nan_to_num(1)
        return mean + shift, variance * factor

    def _offsets(self, X: Tensor, values: Tensor, slopes: Tensor, limit: Tensor) -> Tensor:
        """What to add to ``t x k`` values with ``t x k x d`` slopes, which are then remembered."""
        Z, offsets = X / self.unit, torch.zeros_like(values)
        if self.known:
            points, earlier, before = self.known
            gaps, rows = torch.cdist(Z, points, torch.inf).min(-1)
            change = ((slopes + before[rows]) @ (Z - points[rows]).unsqueeze(-1))[..., 0] / 2
            offsets = earlier[rows] + change - values
            offsets = offsets.where((offsets.abs() <= limit) & (gaps < _REACH).unsqueeze(-1), 0.0)
        new = [Z, values + offsets, slopes]
        self.known = [torch.cat(pair)[:_REMEMBERED] for pair in zip(new, self.known)] or new
        return offsets
