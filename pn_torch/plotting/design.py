"""A design criterion over the space of one node."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from torch import Tensor

from pn_torch.design.acquisition.space import as_space, candidates
from pn_torch.measures import Empirical, Measure, MeasureLike, UniformSphere
from pn_torch.tensors import ArrayLike, as_count, as_points


@torch.no_grad()
def criterion(
    acqf: Any,
    space: MeasureLike | ArrayLike,
    nodes: ArrayLike = None,
    ax: Axes | None = None,
    *,
    dims: Sequence[int] = (0, 1),
    resolution: int | None = None,
) -> Axes:
    """The criterion as the last of ``nodes`` moves and the others stay. Smaller is better.

    The last node is red; the others and the pending points are white. This is Figure 3 of Oates
    et al., *Optimality Criteria for Probabilistic Numerical Methods*.

    Args:
        acqf: An acquisition function of this package.
        space: As for :func:`~pn_torch.optimal_design`. The sphere is drawn in longitude and
            latitude, and a finite set as its points.
        nodes: ``n x d`` chosen nodes. Without them, the plot is that of one more node.
        ax: The axes to draw on.
        dims: The one or two inputs to draw. The others stay at the last node's values, or else
            at the centre of the space.
        resolution: The number of points along an axis: 200 for a curve and 48 for contours.
    """
    space = as_space(space)
    nodes = space.bounds[:0] if nodes is None else as_points(nodes, "nodes", space.dim)
    fixed = torch.cat([x.to(nodes) for x in (acqf.X_pending, nodes[:-1]) if x is not None])
    acqf = copy.copy(acqf)
    acqf.set_X_pending(fixed)
    sphere = isinstance(space, UniformSphere) and space.dim == 3
    dims = [0, 1] if sphere else list(dims)[: min(space.dim, 2)]
    count = as_count(resolution or (200 if len(dims) == 1 else 48), "resolution", 2)

    def place(X: Tensor) -> np.ndarray:  # one row for each drawn axis
        if sphere:
            X = torch.stack([X[:, 1].atan2(X[:, 0]), X[:, 2].clamp(-1, 1).asin()], -1).rad2deg()
        return X[:, dims].mT.cpu().numpy()

    def value(X: Tensor) -> np.ndarray:
        return acqf.criterion(X.unsqueeze(-2)).cpu().numpy() if len(X) else np.zeros(0)

    finite = isinstance(space, Empirical)
    axes, X = (
        ([], candidates(space, 4096, 0)) if finite else _grid(space, nodes, dims, count, sphere)
    )
    values, ax = np.ma.masked_invalid(value(X)), ax or plt.subplots(layout="constrained")[1]
    if not values.count():
        raise ValueError("The criterion is infinite everywhere; one more node is not enough.")
    wide, label = values.max() > 30 * values.min() > 0, type(acqf).__name__.removeprefix("q")
    label = f"{label} criterion"
    dots: dict[str, Any] = {"edgecolors": "black", "zorder": 3, "clip_on": False}
    if len(dims) == 1:
        ax.plot(place(X)[0], values, "." if finite else "-")
        floor = np.zeros(len(fixed))
        ax.scatter(place(fixed)[0], floor, c="white", transform=ax.get_xaxis_transform(), **dots)
        ax.scatter(place(nodes[-1:])[0], value(nodes[-1:]), c="red", **dots)
        ax.set(xlabel=f"$x_{{{dims[0] + 1}}}$", ylabel=label, yscale="log" if wide else "linear")
        return ax
    norm = LogNorm() if wide else None
    if finite:
        x, y = place(X)
        drawn: Any = ax.scatter(x, y, c=values, norm=norm)
    else:
        levels = np.geomspace(values.min(), values.max(), 16) if wide else 16
        drawn = ax.contourf(*axes, values.reshape(count, count).T, levels=levels, norm=norm)
    ax.figure.colorbar(drawn, ax=ax, label=label, format="%.3g")
    for (x, y), colour in [(place(fixed), "white"), (place(nodes[-1:]), "red")]:
        ax.scatter(x, y, c=colour, **dots)
    names = ["longitude", "latitude"] if sphere else [f"$x_{{{i + 1}}}$" for i in dims]
    ax.set(xlabel=names[0], ylabel=names[1])
    return ax


def _grid(
    space: Measure, nodes: Tensor, dims: list[int], count: int, sphere: bool
) -> tuple[list[np.ndarray], Tensor]:
    """The ticks along each drawn axis, and the points of the space on their grid."""
    lower, upper = space.bounds.detach()
    edges = (
        [(-180, 180), (-90, 90)] if sphere else [(lower[i].item(), upper[i].item()) for i in dims]
    )
    ticks = [np.linspace(start, end, count) for start, end in edges]
    grid = torch.cartesian_prod(*map(lower.new_tensor, ticks)).reshape(-1, len(dims))
    if sphere:
        east, north = grid.deg2rad().unbind(-1)
        X = torch.stack([east.cos() * north.cos(), east.sin() * north.cos(), north.sin()], -1)
    else:
        X = (nodes[-1] if len(nodes) else (lower + upper) / 2).repeat(len(grid), 1)
        X[:, dims] = grid
    return ticks, X
