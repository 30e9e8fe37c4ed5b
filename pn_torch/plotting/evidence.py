"""A picture of the posterior that comes with an evidence."""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from pn_torch.inference import Result
from pn_torch.measures import MeasureLike, as_measure

_DRAWS, _BINS = 2**15, 40


def corner(result: Result | MeasureLike, inputs: Sequence[int | str] | None = None) -> Figure:
    """Each parameter's density, and for each pair the regions that hold 50% and 95% of the mass.

    Args:
        result: The result of ``log_evidence``, whose evaluations are drawn as dots, or any measure.
        inputs: The names or the places of the parameters to show. By default, all of them.
    """
    if isinstance(result, Result) and result.parameters is None:
        raise ValueError(f"This result ({result.method}) has no posterior over parameters.")
    measure = as_measure(result.parameters if isinstance(result, Result) else result)
    labels = [measure.label(i) for i in range(measure.dim)]
    chosen = [labels[i] if isinstance(i, int) else i for i in inputs or labels]
    if unknown := [name for name in chosen if name not in labels]:
        raise ValueError(f"There is no parameter {unknown[0]!r}; the names are {labels}.")
    columns = [labels.index(name) for name in chosen]
    draws = measure.sample(_DRAWS, 0, "sobol")[:, columns].detach().cpu().numpy().T
    nodes = getattr(result, "X", None)
    nodes = draws[:, :0] if nodes is None else nodes[:, columns].detach().cpu().numpy().T
    edges = [np.histogram_bin_edges(np.quantile(x, [5e-4, 1 - 5e-4]), _BINS) for x in draws]

    d, size = len(columns), max(1.6 * len(columns), 3.5)
    figure, axes = plt.subplots(
        d, d, figsize=(size, size), sharex="col", squeeze=False, layout="constrained"
    )
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.set_axis_off()
        elif j == i:
            ax.hist(draws[i], edges[i], density=True, histtype="stepfilled", color="C0", alpha=0.6)
            ax.set(xlim=edges[i][[0, -1]], yticks=[])
        else:
            _regions(ax, draws[j], draws[i], edges[j], edges[i])
            ax.plot(nodes[j], nodes[i], "k.", markersize=2, scalex=False, scaley=False)
            ax.tick_params(labelleft=not j)
        ax.set(xlabel=chosen[j] if i == d - 1 else "", ylabel=chosen[i] if i and not j else "")
        ax.locator_params(axis="both" if j < i else "x", nbins=3)
    return figure


def _regions(ax: Axes, x: np.ndarray, y: np.ndarray, across: np.ndarray, up: np.ndarray) -> None:
    """Fill the smallest regions with 95% and 50% of the draws."""
    counts = gaussian_filter(np.histogram2d(y, x, [up, across])[0], 1.0)
    heights = np.sort(counts, axis=None)
    levels = heights[np.searchsorted(heights.cumsum() / heights.sum(), [0.05, 0.5])]
    extent = across[0], across[-1], up[0], up[-1]
    for level in levels:
        ax.contourf(counts, [level, np.inf], colors="C0", alpha=0.35, origin="lower", extent=extent)
    ax.set_ylim(extent[2:])
