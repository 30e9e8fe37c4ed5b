"""Pictures of an output: its distribution, and which inputs matter."""

from __future__ import annotations

from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from pn_torch.inference import Result
from pn_torch.quantities import Quantity, SobolIndices
from pn_torch.quantities.base import checked_inputs, estimate, integral_behind, output_label
from pn_torch.quantities.output import FULL, Output

# The mass that the picture of a distribution leaves out on each side.
_OUTSIDE = 0.002

# With fewer points, the noise of the sums would show in a histogram.
_FINE = FULL._replace(size=2**16)


@dataclass(frozen=True, eq=False)
class _Below(Quantity):
    """The probabilities below each of some ``edges``, or with ``between``, between them."""

    edges: Tensor
    between: bool
    bounds = (0.0, 1.0)
    moments = 0

    def of(self, values: Tensor, weights: Tensor) -> Tensor:
        bins = torch.bucketize(values.contiguous(), self.edges)
        mass = values.new_zeros(*values.shape[:-1], len(self.edges) + 1)
        mass.scatter_add_(-1, bins, weights.expand_as(values))
        return mass[..., 1:-1] if self.between else mass.cumsum(-1)[..., :-1]


def output_index(result: Result, output: int | str) -> int:
    """The index of an output that is given by its index or its name."""
    names, count = result.outputs or (), (result.source or result).mean.shape[-1]
    if output not in (*names, *range(count)):
        raise ValueError(f"output must be one of {[*names] or [*range(count)]}, but is {output!r}.")
    return names.index(output) if isinstance(output, str) else output


def _columns(result: Result, level: float) -> list[np.ndarray]:
    return [t.detach().cpu().numpy() for t in (result.mean, *result.interval(level))]


@torch.no_grad()
def distribution(
    result: Result,
    output: int | str = 0,
    cumulative: bool = True,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The distribution of an output, with a band for what the evaluations leave in doubt.

    Args:
        result: The result of ``integrate``, ``integrate_data``, ``propagate`` or a study.
        output: Which of several outputs to draw, by its index or its name.
        cumulative: Whether to draw the probability below each value, or else a histogram.
        level: The probability of the band, at each value by itself.
        ax: The axes to draw on.
    """
    integral, j = integral_behind(result), output_index(result, output)
    inputs = checked_inputs(integral.measure, ())
    values = Output(integral.posterior, integral.X, inputs, j).mean(inputs.even(2048).points)
    lower, upper = values.quantile(values.new_tensor([_OUTSIDE, 1 - _OUTSIDE])).tolist()
    margin = 0.05 * (upper - lower) or 0.05 * abs(lower) or 1.0
    x = np.linspace(lower - margin, upper + margin, 161 if cumulative else 33)
    found = estimate(result, [_Below(values.new_tensor(x), not cumulative)], _FINE, [j])
    center, *band = (
        column if cumulative else column / np.diff(x) for column in _columns(found, level)
    )

    ax = ax or plt.subplots(figsize=(5, 3.2), layout="constrained")[1]
    shade = {"color": "C0", "alpha": 0.3, "linewidth": 0, "label": f"{100 * level:g}% band"}
    if cumulative:
        ax.plot(x, center, color="C0", linewidth=1.2, label="estimate")
        ax.fill_between(x, *band, **shade)  # type: ignore[arg-type]
    else:
        ax.stairs(center, x, color="C0", linewidth=1.2, label="estimate")
        ax.stairs(band[1], x, baseline=band[0], fill=True, **shade)  # type: ignore[arg-type]
    ax.set_xlabel(output_label(integral, j), parse_math=False)
    ax.set(ylabel="probability below" if cumulative else "density", ylim=(0, None))
    ax.legend(fontsize="small", frameon=False)
    return ax


def sensitivity(
    result: Result, output: int | str = 0, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Each input's first-order and total Sobol index with its interval, the largest at the top.

    The arguments are those of :func:`distribution`.
    """
    integral, j = integral_behind(result), output_index(result, output)
    found = estimate(result, [SobolIndices("first"), SobolIndices("total")], outputs=[j])
    center, lower, upper = (column.reshape(2, -1) for column in _columns(found, level))
    labels, order = checked_inputs(integral.measure, ()).labels, center[1].argsort()

    ax = ax or plt.subplots(figsize=(5, 1.2 + 0.36 * len(labels)), layout="constrained")[1]
    for i, (name, shift) in enumerate((("alone (first-order)", 0.2), ("in total", -0.2))):
        places = np.arange(len(labels)) + shift
        ax.barh(places, center[i, order], 0.38, color=f"C{i}", label=name)
        ax.hlines(places, lower[i, order], upper[i, order], color="k", linewidth=1)
    ax.set_yticks(range(len(labels)), [labels[i] for i in order], parse_math=False)
    shown = f"share of the variance of {output_label(integral, j)}, with {100 * level:g}% intervals"
    ax.set_xlabel(shown, parse_math=False)
    ax.set_xlim(left=0)
    ax.legend(fontsize="small", frameon=False, loc="lower right")
    return ax
