"""A PDE's solution and its band."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.measures import MeasureLike
from pn_torch.methods.pde.nodes import as_box
from pn_torch.models import posterior_of
from pn_torch.tensors import ArrayLike, as_tensor


@torch.no_grad()
def solution(
    model: Any,
    box: MeasureLike | ArrayLike,
    truth: Callable[[Tensor], ArrayLike] | None = None,
    axes: Sequence[Axes] | None = None,
) -> Figure:
    """The posterior mean, the half-width of its 95% band with the nodes, and the true error.

    Args:
        model: What :func:`~pn_torch.solve_pde` returns, or any model with one output.
        box: The box to draw, with one or two inputs.
        truth: The exact solution. Its panel shares the colours of the band's.
        axes: Two axes to draw on; three with ``truth`` and two inputs.
    """
    box = as_box(box)
    if box.dim > 2:
        raise ValueError(f"Only one or two inputs can be drawn, but the box has {box.dim}.")
    ticks = [np.linspace(a, b, 400 if box.dim == 1 else 56) for a, b in box.bounds.mT.tolist()]
    X = torch.cartesian_prod(*map(box.lower.new_tensor, ticks)).reshape(-1, box.dim)
    belief = posterior_of(model, Evaluation(X))
    fields = {"posterior mean": belief.mean, "95% half-width": 1.96 * belief.stddev}
    if truth is not None:
        fields["absolute error"] = (belief.mean - as_tensor(truth(X), "truth").flatten()).abs()
    maps = {name: v.cpu().numpy().reshape(list(map(len, ticks))).T for name, v in fields.items()}
    if axes is None:
        count = 2 if box.dim == 1 else len(maps)
        axes = plt.subplots(1, count, figsize=(3.6 * count, 3), layout="constrained")[1]
    nodes = [getattr(model, name, X[:0]).cpu().numpy().T for name in ("interior", "boundary")]
    (_, mean), (_, width), *_ = maps.items()
    if box.dim == 1:
        axes[0].plot(*ticks, mean)
        axes[0].fill_between(ticks[0], mean - width, mean + width, alpha=0.3)
        axes[0].set(title="posterior mean and 95% band", xlabel="$x$")
        for name in list(maps)[1:]:
            axes[1].semilogy(*ticks, maps[name], label=name)
        for (x,), marker in zip(nodes, "|s"):
            axes[1].plot(x, 0 * x + 0.02, f"k{marker}", transform=axes[1].get_xaxis_transform())
        axes[1].set(xlabel="$x$")
        axes[1].legend()
    else:
        top = max(np.quantile(values, 0.99) for values in list(maps.values())[1:])
        for i, (ax, (name, values)) in enumerate(zip(axes, maps.items())):
            style: dict[str, Any] = {"cmap": "magma", "vmin": 0, "vmax": top} if i else {}
            drawn = ax.pcolormesh(*ticks, values, shading="gouraud", **style)
            ax.figure.colorbar(drawn, ax=ax)
            ax.set(title=name, xlabel="$x_1$", ylabel="$x_2$")
        for (x, y), marker in zip(nodes, "os"):
            axes[1].scatter(x, y, s=7, c="cyan", marker=marker, linewidths=0, clip_on=False)
    return axes[0].figure  # type: ignore[return-value]
