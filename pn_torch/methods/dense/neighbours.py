"""What a fit leaves at the rows of a long table, carried to any point from its nearest rows.

The residuals of those rows are given a few Gaussian processes, which differ in their lengthscale
and their share of noise, and take their size from the residuals themselves. Each counts by its
likelihood there, times a prior that is fitted to the whole table. So a bump that a few rows show
is followed, and noise is not. Source: Gramacy and Apley (2015), *Local Gaussian Process
Approximation for Large Computer Experiments*.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.tensors import TINY, on_host

# The rows that a point sees, and those that count in full. The others fade out, so nothing leaps.
_NEAREST, _FULL = 16, 12

# The rows at which the prior is fitted and the errors are checked, and the steps of that fit.
_PROBES, _STEPS = 1024, 30

# No process has a smaller prior, so that a few rows can speak for it.
_LEAST_PRIOR = 1e-3

# For each process: the signal's share of the residuals' mean square, its lengthscale over the
# neighbourhood's radius, and the share of noise beyond the table's own. A short lengthscale cannot
# be told from noise, so it goes with noise that is known.
_EXACT = (1, 1 / 8, 0), (1, 1 / 2, 0), (1, 2, 0), (1, 8, 0)
_NOISY = (0, 1, 0), (0.03, 2, 0), (0.3, 2, 0)
_LEARNT = (0, 1, 1), (0.9, 1, 0.1), (1, 4, 0.01)

# The correlation is exp(-(distance / lengthscale) ^ this).
_POWER = 1.5

_JITTER = 1e-12

# A value that stands out counts by this power of its row's closeness.
_SHARP = 8.0

# Rows may scatter by so many times the variance of their noise.
_NOISE = 4.0

# Points at a time, for one output.
_CHUNK = 1024


class Nearest:
    """A search among ``n x d`` points. In many inputs it is approximate, but finds an equal one.

    Attributes:
        probed: Some of the rows, at random.
        around: The nearest others of each.
        radius: That of a typical neighbourhood.
    """

    def __init__(self, Z: Tensor) -> None:
        self.Z, self.tree = Z, KDTree(on_host(Z))
        self.probed = np.random.default_rng(0).permutation(len(Z))[:_PROBES].tolist()
        self.around = self.rows(Z[self.probed], _NEAREST + 2)[:, 1:]
        self.radius = _length(Z[self.probed] - Z[self.around[:, -1]]).median()

    def rows(self, Z: Tensor, count: int) -> Tensor:
        """The ``t x count`` rows nearest to ``t x d`` points, the nearest first."""
        points = np.nan_to_num(on_host(Z)).clip(-1e100, 1e100)
        slack = max(Z.shape[-1] / 4 - 1, 0)
        found = self.tree.query(points, range(1, min(count, len(self.Z)) + 1), slack)[1]
        return torch.as_tensor(found, device=Z.device)


class Answer(NamedTuple):
    """The belief about the residuals at ``t`` points.

    Attributes:
        mean: ``t x k``.
        variance: ``t x k``.
        edge: The ``t x k`` shape of one more error, by which all values that stand out may reach
            further or less far.
        beyond: ``t x 1`` squares of the nearest row's distance over the neighbourhood's radius,
            which are 0 at a row and tend to 1 beyond all of them.
    """

    mean: Tensor
    variance: Tensor
    edge: Tensor
    beyond: Tensor


class _Local(NamedTuple):
    """``C x t x k`` numbers: for each process, each point and each output."""

    mean: Tensor
    variance: Tensor
    log_likelihood: Tensor


class Neighbours:
    """The belief about ``k`` residual functions.

    Args:
        nearest: The rows' coordinates.
        residuals: ``n x k``.
        misses: The same, but larger at rows where the fit has hidden its error by following them.
        apart: ``n x k`` flags for those that stand out. A process would shrink them towards 0
            between the rows, and lose their mass, so each holds where its row is the nearest.
        noise: The ``n`` variances of their noise.
        noisy: Whether that is more than rounding.
        learnt: Whether it was learnt, and so may be larger in places.

    Attributes:
        left_out: ``t x k``: what the other rows do not predict, at those that ``nearest`` probed.
        left: The ``k`` shares of the residuals' size that the other rows do not predict.
    """

    @torch.no_grad()
    def __init__(
        self,
        nearest: Nearest,
        residuals: Tensor,
        misses: Tensor,
        apart: Tensor,
        noise: Tensor,
        noisy: bool,
        learnt: bool,
    ) -> None:
        self.nearest, self.misses, self.noise = nearest, misses, noise
        self.residuals, self.steps = residuals * ~apart, residuals * apart
        self.shared = 2 * apart.sum(0).to(noise).clamp_min(4).rsqrt()  # as a count errs
        self.processes = (_LEARNT if learnt else _EXACT) + _NOISY * noisy
        local = self._local(nearest.Z[probed := nearest.probed], nearest.around)
        self.prior = torch.ones_like(local.mean[:, :1])
        for _ in range(_STEPS):  # expectation maximisation
            self.prior = self._shares(local).mean(1, keepdim=True).clamp_min(_LEAST_PRIOR)
        mean, variance = self._mixed(local)
        self.left_out = residuals[probed] - mean
        squares = (self.residuals[probed] - mean).square()
        self.left = (
            (squares.sum(0) / (self.residuals[probed].square().sum(0) + TINY)).sqrt().clamp_max(1)
        )
        scores = squares / (variance + noise[probed, None] + TINY)
        # Left out, 95% of the rows lie within two standard deviations.
        self.factor = 1.0 if noisy else (scores.quantile(0.95, 0) / 4).clamp_min(1)

    def __call__(self, Z: Tensor) -> Answer:
        """That at ``t x d`` points, differentiable in them."""
        rows = self.nearest.rows(Z, _NEAREST + 1)
        size = max(_CHUNK // self.residuals.shape[-1], 16)
        found = map(self._mixed, map(self._local, Z.split(size), rows.split(size)))
        mean, variance = map(torch.cat, zip(*found))
        distances, rows = _length(Z.unsqueeze(-2) - self.nearest.Z[rows]), rows[:, :-1]
        closeness = distances[:, :1] / distances[:, :-1] - distances[:, :1] / distances[:, -1:]
        logs, noise = (closeness + _JITTER).log().unsqueeze(-2), self.noise[rows, None]
        near, nearest = (2 * logs).softmax(-1), (_SHARP * logs).softmax(-1)
        # No Gaussian process is as unsure beside a jump as the rows on its two sides differ.
        own, steps = self.misses[rows], self.steps[rows]
        scatter = near @ ((own - near @ own).square() - _NOISE * noise)
        variance = variance * self.factor + (nearest.square() @ (noise * (steps != 0)))[:, 0]
        mean, variance = mean + (nearest @ steps)[:, 0], variance.maximum(scatter[:, 0])
        edge = ((near @ (steps - near @ steps).square())[:, 0] + TINY).sqrt() * self.shared
        return Answer(mean, variance, edge, (distances[:, :1] / distances[:, -1:]).square())

    def _shares(self, local: _Local) -> Tensor:
        return (local.log_likelihood + self.prior.log()).softmax(0)

    def _mixed(self, local: _Local) -> tuple[Tensor, Tensor]:
        shares = self._shares(local)
        mean = (shares * local.mean).sum(0)
        return mean, (shares * (local.variance + (local.mean - mean).square())).sum(0)

    def _local(self, Z: Tensor, rows: Tensor) -> _Local:
        """Each process given all but the last of the ``t x (K + 1)`` rows."""
        offsets = self.nearest.Z[rows] - Z.unsqueeze(-2)
        distances, rows = _length(offsets), rows[:, :-1]
        radius, inner = distances[:, -1:], distances[:, _FULL - 1, None]
        taper = ((radius - distances[:, :-1]) / (radius - inner + 1e-9 * radius)).clamp(0, 1)
        near = self.nearest.Z[rows]
        among = torch.cdist(near, near, compute_mode="donot_use_mm_for_euclid_dist")
        among = among.pow(_POWER) / radius.pow(_POWER).unsqueeze(-1)
        across = (distances[:, :-1] / radius).pow(_POWER)
        own, noise = self.residuals[rows] * taper.unsqueeze(-1), self.noise[rows]
        count = taper.square().sum(-1, keepdim=True).clamp_min(1)
        squares = (own.square().sum(-2) / count).maximum(noise.mean(-1, keepdim=True)) + TINY**0.5
        own = own / squares.sqrt().unsqueeze(-2)
        noise = noise / squares.amax(-1, keepdim=True) + _JITTER
        pairs, found = taper.unsqueeze(-1) * taper.unsqueeze(-2), []
        for signal, length, extra in self.processes:
            rate = -(length**-_POWER)
            matrix = signal * pairs * (rate * among).exp()
            diagonal = signal + noise.clamp_min(extra)
            root = torch.linalg.cholesky_ex(matrix.diagonal_scatter(diagonal, 0, -2, -1)).L
            cross = (signal * taper * (rate * across).exp()).unsqueeze(-1)
            white = torch.linalg.solve_triangular(root, torch.cat([cross, own], -1), upper=False)
            cross, white = white[..., :1], white[..., 1:]
            log_det = (root.diagonal(dim1=-2, dim2=-1).square() / diagonal).log()
            log_det = (log_det + taper.square() * diagonal.log()).sum(-1, keepdim=True)
            found.append(
                _Local(
                    (cross * white).sum(-2) * squares.sqrt(),
                    (signal - cross.square().sum(-2)).relu() * squares,
                    -(white.square().sum(-2) + log_det) / 2,
                )
            )
        return _Local(*map(torch.stack, zip(*found)))


def _length(offsets: Tensor) -> Tensor:
    """The norm of the last dimension, with a gradient at 0 too."""
    return (offsets.square().sum(-1) + TINY**0.25).sqrt()
