"""Pictures of an output or a curve: its distribution, and which inputs matter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from pn_torch.inference import Result
from pn_torch.inference.result import index_of_output
from pn_torch.quantities import Mean, Quantile, Quantity, SobolIndices
from pn_torch.quantities.base import checked_inputs, estimate, integral_behind, output_label
from pn_torch.quantities.output import FULL, Output
from pn_torch.tensors import ArrayLike, as_count, as_tensor

# The mass that the picture of a distribution leaves out on each side.
_OUTSIDE = 0.002

# With fewer points, the noise of the sums would show in a histogram.
_FINE = FULL._replace(size=2**16)

# The most inputs that get a line along a curve.
_LINES = 8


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
    integral, j = integral_behind(result), index_of_output(result, output)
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
    result: Result,
    output: int | str = 0,
    level: float = 0.95,
    ax: Axes | None = None,
    *,
    groups: Any = None,
    pairs: int = 0,
) -> Axes:
    """Each input's first-order and total Sobol index with its interval, the largest at the top.

    ``groups`` take the place of the inputs, as in :class:`~pn_torch.quantities.SobolIndices`. The
    second-order indices of so many ``pairs``, the largest, follow below. The other arguments are
    those of :func:`distribution`.
    """
    integral, j = integral_behind(result), index_of_output(result, output)
    kinds = ("first", "total", "second")[: 2 + bool(as_count(pairs, "pairs"))]
    quantities = [SobolIndices(kind, groups) for kind in kinds]
    inputs = checked_inputs(integral.measure, quantities)
    names = [name for quantity in quantities for name in quantity.subjects(inputs)]
    center, lower, upper = _columns(estimate(result, quantities, outputs=[j]), level)
    count = len(quantities[0].subjects(inputs))
    order = center[count : 2 * count].argsort()
    largest = 2 * count + np.argsort(-center[2 * count :])[:pairs][::-1]
    labels, places = [names[i] for i in (*largest, *order)], len(largest) + np.arange(count)

    ax = ax or plt.subplots(figsize=(5, 1.2 + 0.36 * len(labels)), layout="constrained")[1]
    bars = [
        ("alone (first-order)", order, places + 0.2),
        ("in total", count + order, places - 0.2),
        ("a pair's interaction", largest, np.arange(len(largest))),
    ]
    for i, (name, rows, heights) in enumerate(bars[: len(kinds)]):
        ax.barh(heights, center[rows], 0.38, color=f"C{i}", label=name)
        ax.hlines(heights, lower[rows], upper[rows], color="k", linewidth=1)
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    shown = f"share of the variance of {output_label(integral, j)}, with {100 * level:g}% intervals"
    ax.set_xlabel(shown, parse_math=False)
    ax.set_xlim(left=0)
    ax.legend(fontsize="small", frameon=False, loc="lower right")
    return ax


def _along(
    result: Result, x: ArrayLike, outputs: slice | Sequence[int | str] | None, ax: Axes | None
) -> tuple[list[int], np.ndarray, Axes]:
    """The indices of a curve's outputs, their places, and axes for them."""
    integral = integral_behind(result)
    rows = list(range(len(integral.mean)))
    if outputs is not None:
        given = rows[outputs] if isinstance(outputs, slice) else outputs
        rows = [index_of_output(result, output) for output in given]
    if len(rows) < 2:
        raise ValueError(
            f"A curve needs several outputs, but has {len(rows)}. For one, use "
            "pn.plotting.distribution and pn.plotting.sensitivity."
        )
    places = np.array(rows) if x is None else as_tensor(x, "x").detach().cpu().numpy()
    if places.shape != (len(rows),):
        raise ValueError(
            f"x must have one place for each of the {len(rows)} outputs, but has shape "
            f"{places.shape}."
        )
    ax = ax or plt.subplots(figsize=(6, 3.4), layout="constrained")[1]
    if x is None and integral.outputs:
        ticks = rows[:: -(-len(rows) // _LINES)]
        ax.set_xticks(ticks, [integral.outputs[j] for j in ticks], parse_math=False)
    ax.set_xlabel("output" * (x is None))
    return rows, places, ax


def curve(
    result: Result,
    x: ArrayLike = None,
    outputs: slice | Sequence[int | str] | None = None,
    mass: float = 0.9,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The outputs as a curve: their mean, and the range in which they vary with the inputs.

    Each of the three lines has a band for what the evaluations leave in doubt.

    Args:
        result: The result of ``integrate``, ``integrate_data``, ``propagate`` or a study.
        x: The place of each output that is drawn, such as its time. By default, its index.
        outputs: Those that make up the curve, by their indices or names. By default, all.
        mass: The probability between the two quantiles that bound the range.
        level: The probability of each band, at each place by itself.
        ax: The axes to draw on.
    """
    if not 0 < mass < 1:
        raise ValueError(f"mass must lie between 0 and 1, as 0.9 does, but is {mass}.")
    rows, places, ax = _along(result, x, outputs, ax)
    quantities = [Mean(), Quantile((1 - mass) / 2), Quantile((1 + mass) / 2)]
    found = estimate(result, quantities, outputs=rows)
    center, lower, upper = (column.reshape(3, -1) for column in _columns(found, level))
    label = f"{100 * mass:g}% of the outcomes"
    ax.fill_between(places, *center[1:], color="0.9", linewidth=0, label=label)
    for i, color in enumerate(("C0", "0.35", "0.35")):
        ax.plot(
            places, center[i], color=color, linewidth=0.7 + 0.6 * (not i), label="mean" * (not i)
        )
        label = f"{100 * level:g}% bands of the estimates" * (not i)
        ax.fill_between(
            places, lower[i], upper[i], color=color, alpha=0.3, linewidth=0, label=label
        )
    ax.legend(fontsize="small", frameon=False)
    return ax


def sensitivities(
    result: Result,
    x: ArrayLike = None,
    outputs: slice | Sequence[int | str] | None = None,
    kind: str = "total",
    level: float = 0.95,
    ax: Axes | None = None,
    *,
    groups: Any = None,
) -> Axes:
    """Each input's Sobol index along a curve, with its band, for the eight that matter most.

    ``kind`` and ``groups`` are those of :class:`~pn_torch.quantities.SobolIndices`. The other
    arguments are those of :func:`curve`.
    """
    quantity = SobolIndices(kind, groups)
    labels = quantity.subjects(checked_inputs(integral_behind(result).measure, [quantity]))
    rows, places, ax = _along(result, x, outputs, ax)
    found = estimate(result, [quantity], outputs=rows)
    # An output that never varied has no shares.
    known = found.stddev.isfinite().view(len(labels), -1).cpu().numpy()
    center, lower, upper = (
        np.where(known, column.reshape(known.shape), np.nan) for column in _columns(found, level)
    )
    lines, order = [], np.argsort(-np.nan_to_num(center).max(-1))[:_LINES]
    for color, i in enumerate(order):
        lines += ax.plot(places, center[i], color=f"C{color}", linewidth=1.2)
        ax.fill_between(places, lower[i], upper[i], color=f"C{color}", alpha=0.25, linewidth=0)
    ax.set(ylabel=f"{quantity.name.lower()}, with {100 * level:g}% bands", ylim=(0, 1.02))
    names = [labels[i] for i in order]
    legend = ax.legend(
        lines, names, fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax
