"""The data as the default inference fits them: distinct nodes and standardised values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.tensors import TINY

# Up to this many outputs have hyperparameters of their own.
_SEPARATE = 8

# Noise below this share of the values' variance is lost in the solver's jitter.
_NEGLIGIBLE = 1e-18

# Nodes this close, in lengthscales, say no more than one of them does.
_CLOSE = 1e-7


@dataclass(frozen=True, eq=False)
class Data:
    """``n x d`` nodes, and ``n x k`` values of unit variance that share their hyperparameters.

    Attributes:
        noise: ``n`` known variances, or ``None``.
        degree: The degree of the unknown polynomial mean.
        control: ``n x 1`` values of a function with integral 0, which joins the mean's basis.
    """

    X: Tensor
    Y: Tensor
    noise: Tensor | None
    degree: int
    control: Tensor | None = None

    def subset(self, size: int) -> Data:
        """At most ``size`` rows: the extreme values, random rows, and some nearest neighbours.

        The neighbours show the fit what happens at the spacing of the whole set.
        """
        if len(self.X) <= size:
            return self
        priority = self.Y.new_tensor(np.random.default_rng(0).random(len(self.X)))
        priority[self.Y.abs().amax(-1).topk(4).indices] = 2
        Z = self.X / self.X.std(0).clamp_min(TINY**0.5)
        distances = torch.cdist(Z[priority.topk(size // 4).indices] - Z[0], Z - Z[0])
        priority[distances.topk(2, largest=False).indices.flatten()] += 1
        rows = priority.topk(size).indices
        noise, control = (None if t is None else t[rows] for t in (self.noise, self.control))
        return replace(self, X=self.X[rows], Y=self.Y[rows], noise=noise, control=control)


def twins(X: Tensor, lengthscale: Tensor) -> Tensor:
    """For each row of ``X``, the first row at practically the same place; else its own index."""
    Z = ((X - X[:1]) / lengthscale).cpu().numpy()
    near = KDTree(Z).query_ball_point(Z, _CLOSE, p=np.inf) if len(Z) else []
    return torch.tensor([min(rows) for rows in near], dtype=torch.long, device=X.device)


def groups(
    X: Tensor, Y: Tensor, noise: Tensor, degree: int, control: Tensor | None = None
) -> Iterator[tuple[Tensor, Data]]:
    """The columns of standardised values that are fitted together, with their data.

    A few outputs are fitted one by one. Many share a fit if their noise is of a similar size.
    """
    levels = noise.mean(0).clamp_min(_NEGLIGIBLE).log2().div(2).floor()
    together = len(levels) > _SEPARATE and control is None
    labels = levels if together else torch.arange(len(levels)).to(levels)
    for label in labels.unique():
        columns = (labels == label).nonzero()[:, 0]
        shared = noise[:, columns].amax(-1)
        data = Data(X, Y[:, columns], shared if shared.max() > _NEGLIGIBLE else None, degree)
        yield columns, data if control is None else replace(data, control=control[:, columns])
