"""A level's error where the level below has left its plateau.

On a plateau that both share, their difference is 0 whatever it is elsewhere. A fit to the
difference knows of no edge, and lets those nodes vouch for the other side of it. So on that side
one more error comes from its own nodes alone, each of which stands for the mass m_i nearest to it.
It has the jackknife variance sum_i (m_i r_i)^2 of their residuals, plus the square of the change
from carrying their values on with their own slope against the level below.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Posterior, Wrapped
from pn_torch.inference.rules import inner_rule
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense import TableFit
from pn_torch.methods.dense.inference import atoms_of
from pn_torch.tensors import TINY

# The points that stand for a measure.
_POINTS = 1024


@torch.no_grad()
def off_plateau(fit: TableFit, below: Table) -> Posterior:
    """The belief of a level's ``fit``, with that error if the table ``below`` it has a plateau."""
    atoms = atoms_of(below, fit.probability, None)
    if not (fit.groups and atoms.plateaus.any()):
        return fit.posterior
    on = ((below.Y == atoms.limits.unsqueeze(1)) & atoms.plateaus.unsqueeze(1)).any(0)
    return _OffPlateau(fit, below.X.detach(), ~on & on.any(0))


def _size(
    distances: Tensor,
    off: Tensor,
    residuals: Tensor,
    y: Tensor,
    below: Tensor,
    masses: Tensor,
    mean: Tensor,
    control: Tensor,
) -> Tensor:
    """One output's, from ``N x n`` distances, four fields of the nodes and three of the points."""
    if not off.any():
        return y.new_zeros(())
    nearest, residuals, y, below = distances[:, off].argmin(-1), residuals[off], y[off], below[off]
    residuals = residuals.hypot(residuals.abs().quantile(0.5))  # a lucky residual proves nothing
    jackknife = (torch.zeros_like(y).index_add(0, nearest, masses) * residuals).norm()
    centered = below - below.mean()
    slope = centered @ y / centered.square().sum().clamp_min(TINY)
    carried = y[nearest] + slope * (control - below[nearest])
    return jackknife.hypot(masses @ (carried - mean)) / masses.sum().clamp_min(TINY)


class _OffPlateau(Wrapped):
    """For the ``n x d`` nodes of the level below, and ``n x m`` flags for those ``off`` it."""

    def __init__(self, fit: TableFit, nodes: Tensor, off: Tensor) -> None:
        super().__init__(fit.posterior)
        self.chart, self.nodes, self.off = fit.charts.standard, nodes, off.to(nodes)
        points, weights, _ = inner_rule(fit.probability, nodes, _POINTS)
        residuals = torch.zeros_like(fit.Y.mT)
        for outputs, fitted, _ in fit.groups:
            residuals[outputs] = fitted.errors.residuals * fitted.warp.slope(fitted.data.Y).mT
        control = fit.control or (lambda X: X.new_zeros(len(X), len(residuals)))
        at_nodes = self._off(fit.X) > 0, residuals, fit.Y.mT, control(fit.X).mT
        at_points = self._off(points) * weights, self.mean(points).mT, control(points).mT
        distances = self._distances(points, fit.X)
        self.sizes = torch.stack([_size(distances, *own) for own in zip(*at_nodes, *at_points)])

    def _distances(self, X: Tensor, nodes: Tensor) -> Tensor:
        Z, seen = (self.chart(t.detach()) / self.chart.lengthscale for t in (X, nodes))
        return torch.cdist(Z, seen)

    def _off(self, X: Tensor) -> Tensor:
        """``[batch] x m x t`` flags, as at the nearest node below."""
        return self.off[self._distances(X, self.nodes).argmin(-1)].mT

    def _with(self, belief: Belief, shape: Tensor) -> Belief:
        error = Error(self.sizes.unsqueeze(-1) * shape, cause="plateau")
        return replace(belief, errors=[*belief.errors, error])

    def at(self, X: Tensor) -> Belief:
        return self._with(self.inner.at(X), self._off(X))

    def integral(self, measure: Measure) -> Belief | None:
        points, weights, _ = inner_rule(measure, self.nodes, _POINTS)
        found = self.inner.integral(measure)
        return found and self._with(found, self._off(points) @ weights.unsqueeze(-1))
