"""The nodes of a run as its search sees them: folded by any symmetry, and at the best scale."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.strategy import History
from pn_torch.methods.evidence.depth import FLOOR, bulk_depth, depths
from pn_torch.methods.evidence.scales import Profiles, Scale, find_scales
from pn_torch.methods.evidence.search import around, climb
from pn_torch.methods.evidence.space import Scores
from pn_torch.methods.evidence.symmetry import Symmetry
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import distances

# Two nodes are the same within this distance in the prior's coordinates.
_SAME = 1e-7

# Mirror images have the same value to this share of it, plus so many of the values' roundings.
_EQUAL, _ROUNDINGS = 1e-9, 8


class Landscape:
    """What is known of the log-likelihood. It depends on the history alone.

    Args:
        plain: The prior's coordinates.
        history: The run, with at least one finite value.
        noise: The ``n`` values' noise variances, or a guess at them.
        folds: Whether the model can use a symmetry.

    Attributes:
        scores: The coordinates after folding, in which the ``n`` nodes are ``Z``.
        taken: The nodes, and then those that have no value.
        raw: Their coordinates before folding.
        depth: The nodes' ``n`` depths under the posterior.
        blur: The most that noise may move a value.
        scales: The parameters that are scales of normal noise.
    """

    def __init__(self, plain: Scores, history: History, noise: Tensor, folds: bool) -> None:
        self.plain, self.X, self.Y, self.noise = plain, history.done.X, history.Y[:, 0], noise
        self.taken, self._pending = history.taken.X, len(history.pending.X)
        self.raw = plain(self.taken)
        self.dim, self.bulk, self.mirrors = plain.dim, bulk_depth(plain.dim), plain.mirrors
        self.blur = TUNING.modes.noise * noise.median().sqrt().item()
        exact, n = not noise.any(), len(self.X)
        slack = _EQUAL + _ROUNDINGS * history.precision
        found = exact and folds and Symmetry.of(plain.measure, self.mirrors, self.X, self.Y, slack)
        self.scores = plain.folded(found or None)
        self.Z = self.scores(self.X) if found else self.raw[:n]
        self.depth = self.scores.posterior_depths(self.Z, self.Y)
        self.scales = find_scales(self.X, self.raw[:n], self.Y) if exact else []

    def find(self, Z: Tensor) -> Tensor:
        """For each point's raw coordinates, its row, or -1. Rows from ``n`` on have no value."""
        least, rows = distances(Z, self.raw).min(-1)
        return rows.where(least < _SAME, -1)

    def values_at(self, Z: Tensor) -> tuple[Tensor | None, Tensor]:
        """The rows of the points that gave values, unless any is awaited; and those not asked."""
        rows, n = self.find(Z), len(self.X)
        awaited = (rows < 0) | ((rows >= n) & (rows < n + self._pending))
        return None if awaited.any() else rows[rows < n], Z[rows < 0]

    @cached_property
    def scale_check(self) -> Tensor:
        """Two points that show whether a lone scale multiplies all that varies."""
        if len(self.scales) != 1 or self.dim < 2:
            return self.Z[:0]
        step = self.Z.new_tensor(np.random.default_rng(0).uniform(0.3, 0.7, self.dim)).repeat(2, 1)
        step[1, self.scales[0].axis] *= -1
        return self.raw[self.scales[0].row] + TUNING.search.first_radius * step

    @cached_property
    def scale(self) -> Scale | None:
        """That scale, if it does."""
        rows = self.values_at(self.scale_check)[0]
        if rows is None or len(rows) < 2 or not self.scales[0].predicts(self.X[rows], self.Y[rows]):
            return None
        misfits = self.scales[0].misfits(self.X, self.Y)
        return self.scales[0] if (misfits[self.Y > -FLOOR] > 0).all() else None

    @cached_property
    def _profiles(self) -> Profiles:
        assert self.scale is not None
        return Profiles(self.scale, self.scores, self.X, self.Z, self.Y)

    def likelihoods(self, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The log-likelihoods and log priors, at any scale that suits the best of ``rows``."""
        if self.scale is None:
            values, prior = self.Y[rows], self.scores.log_density(self.Z[rows])
        else:
            values, prior, *_ = self._profiles(rows)
        # Rounded among themselves, so that no later node changes a step that they led to.
        top = values.max().clamp_min(-FLOOR)
        return -depths(values, top) - depths(top, self.Y.max()), prior

    def heights(self, rows: Tensor | slice) -> Tensor:
        """Their sum."""
        return torch.add(*self.likelihoods(rows))

    @cached_property
    def search_depth(self) -> Tensor:
        """The ``n`` depths that the search goes by."""
        heights = self.heights(slice(None))
        return heights.max() - heights

    def around(self, row: int) -> Tensor:
        """The raw coordinates that start a climb from a node."""
        Z = around(self.raw[row])
        return (
            Z if self.scale is None else Z[Z[:, self.scale.axis] == self.raw[row, self.scale.axis]]
        )

    def step(self, Z: Tensor, rows: Tensor, count: int, seed: int) -> Tensor:
        """``count`` points that lead up from the best of ``rows`` of the coordinates ``Z``."""
        heights, noise, Z = self.heights(rows), self.noise[rows], Z[rows]
        depth = (heights.max() - heights).nan_to_num(math.inf)
        if self.scale is None:
            return climb(Z, depth, noise, int(depth.argmin()), count, seed)
        axis, others = self.scale.axis, [i for i in range(self.dim) if i != self.scale.axis]
        found = self._profiles(rows)
        points = Z.new_zeros(count, self.dim)
        points[:, others] = climb(Z[:, others], depth, noise, int(depth.argmin()), count, seed)
        # The scale follows its posterior, so that the model can use these nodes too.
        normal = Z.new_tensor(np.random.default_rng([seed, 1]).standard_normal(count))
        points[:, axis] = found.score + 1.3 * found.width * normal
        return points
