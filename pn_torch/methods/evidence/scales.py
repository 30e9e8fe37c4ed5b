"""Parameters that are the scale of a normal noise, which a search need not look for.

Along such a parameter s, or any power or logarithm of it, the log-likelihood is exactly

    c + (n / 2) log p - q p,    p = 1 / s^2,

for n observations. Three values give n, and it is a whole number only if that form is right. If c
is the same everywhere, one value tells q and so the whole line. The search then climbs q, which
is far nearer to a quadratic, with one parameter fewer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.methods.evidence.depth import FLOOR, STEP
from pn_torch.methods.evidence.space import Scores
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import distances

# A count is whole to this much, plus this share of the values, and at most to this. Two values
# of q are the same to the last share.
_WHOLE, _EXACT = (1e-7, 1e-12, 2e-4), 1e-6

# The scale is tabulated at so many scores, out to this one.
_GRID, _REACH = 281, 7.0


class Scale(NamedTuple):
    """Input ``column`` is a scale, with log p = ``power`` x, or ``power`` log x.

    Attributes:
        axis: Its place among the prior's coordinates.
        observations: Their number, n.
        level: c.
        row: The node at which they were found.
    """

    axis: int
    column: int
    power: float
    log: bool
    observations: float
    level: float
    row: int

    def log_precision(self, X: Tensor) -> Tensor:
        return self.power * (X[:, self.column].log() if self.log else X[:, self.column])

    def misfits(self, X: Tensor, Y: Tensor) -> Tensor:
        """The ``n`` values of q, if c is the same everywhere."""
        logs = self.log_precision(X)
        return (self.level + self.observations / 2 * logs - Y) * (-logs).exp()

    def predicts(self, X: Tensor, Y: Tensor) -> bool:
        """Whether two values that differ only in the scale have the same q."""
        first, second = self.misfits(X, Y)
        return bool((first - second).abs() < _EXACT * first)


def find_scales(X: Tensor, Z: Tensor, Y: Tensor) -> list[Scale]:
    """Those that the first node with a step each way along every axis shows."""
    d, radius = Z.shape[-1], TUNING.search.first_radius
    Z = Z[: 8 * d + 64]
    gaps = distances(Z, Z)
    centers = (((gaps - radius).abs() < 1e-7).sum(-1) >= 2 * d).nonzero()[:, 0]
    found = []
    for row in centers[:1].tolist():
        steps = Z - Z[row]
        for axis in range(d):
            along = (steps[:, axis].abs() > radius - 1e-7) & (gaps[row] < radius + 1e-7)
            rows = [row, *along.nonzero()[:2, 0].tolist()]
            moved = (X[rows] - X[row]).abs().amax(0) > 1e-9 * X.std(0)
            if len(rows) == 3 and moved.sum() == 1 and (Y[rows] > -FLOOR).all():
                column = int(moved.nonzero())
                forms = _forms(X[rows, column], Y[rows])
                found += [Scale(axis, column, *form, row) for form in forms[:1]]
    return found


def _forms(x: Tensor, Y: Tensor) -> list[tuple[float, bool, float, float]]:
    """Each power, kind, count and level that goes through three values."""
    found, slack = [], min(_WHOLE[0] + _WHOLE[1] * Y.abs().max().item(), _WHOLE[2])
    for log in (True, False) if x.min() > 0 else (False,):
        for power in (-2.0, -1.0, 1.0, 2.0):
            logs = power * (x.log() if log else x)
            rise = logs - logs[0]
            basis = torch.stack([torch.ones_like(x), rise / 2, -rise.exp()], -1)
            level, count, misfit = torch.linalg.solve_ex(basis, Y)[0].tolist()
            if 0.5 < count < 1e9 and misfit > 0 and abs(count - round(count)) < slack:
                count = round(count)
                rest = Y - count / 2 * logs
                level = rest[0] + (rest[1] - rest[0]) / -rise[1].expm1()
                found.append((power, log, float(count), level.item()))
    return found


class Profile(NamedTuple):
    """``n`` nodes as they would be at the scale that suits the best of them.

    Attributes:
        values: Their log-likelihoods.
        prior: The logarithms of their prior densities.
        score: That scale's coordinate.
        width: Its standard deviation under the posterior.
    """

    values: Tensor
    prior: Tensor
    score: float
    width: float


class Profiles:
    """Gives the :class:`Profile` of any of ``n`` nodes, which have the coordinates Z."""

    def __init__(self, scale: Scale, scores: Scores, X: Tensor, Z: Tensor, Y: Tensor) -> None:
        misfits, self.scale = scale.misfits(X, Y), scale
        self._misfits = misfits.where(Y > -FLOOR, torch.inf)
        self._prior = scores.log_density(Z) + Z[:, scale.axis].square() / 2
        line = Z[:1].repeat(_GRID, 1)
        line[:, scale.axis] = self._grid = torch.linspace(-_REACH, _REACH, _GRID).to(Z)
        self._logs = scale.log_precision(scores.points(line)).clamp(-300, 300)

    def __call__(self, rows: Tensor | slice) -> Profile:
        misfits, prior, half = self._misfits[rows], self._prior[rows], self.scale.observations / 2
        best = misfits[(prior - half * misfits.log()).argmax()].clamp_max(FLOOR)
        heights = half * self._logs - best * self._logs.exp() - self._grid.square() / 2
        top = int(heights.argmax().clamp(1, _GRID - 2))
        logs, grid = self._logs[top - 1 : top + 2].tolist(), self._grid[top - 1 : top + 2].tolist()
        # One step of Newton's method, with log p straight between the grid's points.
        spacing, fall = grid[1] - grid[0], best.item() * math.exp(logs[1])
        slope = (logs[2] - logs[0]) / (2 * spacing)
        curvature = fall * slope**2 + 1
        step = min(max(((half - fall) * slope - grid[1]) / curvature, -spacing), spacing)
        step = round(step / STEP) * STEP  # as for depths, so that a constant changes no node
        score, log = grid[1] + step, logs[1] + slope * step
        values = self.scale.level + half * log - misfits * math.exp(log)
        return Profile(values, prior - score**2 / 2, score, round(curvature**-0.5 / STEP) * STEP)
