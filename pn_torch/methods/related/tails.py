"""What a row's integral may miss beyond the last nodes near that row.

The nodes of all rows together reach further into a tail than those of any few. So a fit may be
held at one end of the rows, and let go of a trend at the other.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.inference.posterior import Fitted
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs, tail_mass
from pn_torch.methods.related.rows import anchors, nearest_row, scaled
from pn_torch.tensors import root_sum_of_squares

# So many rows stand for all, each with this share of the nodes.
_ANCHORS, _NEAR = 32, 0.25

# In normal scores: the step of the differences, and the ends of the panels that follow. They start
# a step before the last node but one, where the fit still holds.
_STEP, _PANELS = 0.5, (0.0, 0.3, 0.6, 0.9, 1.2, 1.6, 2.1, 3.5)

# The fit errs by no more than so many of its own standard deviations.
_MOST = 4.0


def tail_errors(fitted: Fitted, measure: Measure, columns: Tensor) -> Tensor:
    """``k x D`` integrals of the distance from the fit to its nearest continuation in each tail.

    A continuation is the constant, the line or the parabola through the last steps, in the latent
    values. ``measure`` is a probability, and only its unbounded inputs have tails.
    """
    (X, T), warp = fitted.data.X.tensor_split([measure.dim], -1), fitted.warp
    if not len(inputs := normal_inputs(measure).nonzero()[:, 0].repeat_interleave(2)):
        return X.new_zeros(len(fitted.signed), len(columns))
    sides = (2 * (torch.arange(len(inputs), device=X.device) % 2) - 1).to(X)
    rows, Z, edges = anchors(columns, _ANCHORS, 0)[0], measure.standardize(X), X.new_tensor(_PANELS)
    distances = torch.cdist(scaled(rows, columns), scaled(T, columns))
    near = distances.argsort(stable=True)[:, : max(int(_NEAR * len(X)), 2)]
    last, places = (each[:, 1] for each in (sides * Z[near][..., inputs]).topk(2, dim=1))
    s = (edges[1:] + 2 * edges[:-1]).unsqueeze(-1) / 3 / _STEP
    steps = _STEP * (torch.cat([X.new_tensor([[0], [-1], [-2]]), s]) - 1)
    axes = sides.unsqueeze(-1) * torch.eye(measure.dim).to(X)[inputs]
    rays = Z[near.gather(1, places)].unsqueeze(-2) + steps * axes.unsqueeze(-2)
    held = rows.repeat_interleave(len(inputs) * len(steps), 0)
    band = fitted.predict(torch.cat([measure.unstandardize(rays.flatten(0, 2)), held], -1))
    values, stddev = (each.view(*rays.shape[:-1], -1) for each in (band.center, band.scale))

    a, b, c = warp.latent(values[..., :3, None, :]).unbind(-3)
    line, bend = a + (a - b) * s, (a - 2 * b + c) * s * (s + 1) / 2
    gaps = warp.values(torch.stack([a + 0 * s, line, line + bend])) - values[..., 3:, :]
    # An exponential that has run away far out says nothing of the function's size.
    largest = (fitted.data.Y.abs().amax(0) * _MOST).where(fitted.signed, torch.inf)
    gaps = gaps.abs().minimum(_MOST * stddev[..., 3:, :]).minimum(largest)
    masses = -tail_mass(last.unsqueeze(-1) - _STEP + edges).diff().unsqueeze(-1)
    each = (gaps * masses).sum(-2).amin(0).nan_to_num(0, 0)
    return root_sum_of_squares(each, 1)[nearest_row(columns, rows)].mT
