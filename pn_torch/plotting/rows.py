"""A picture of related integrals."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from pn_torch.measures.labels import output_index
from pn_torch.methods.related import RelatedResult
from pn_torch.tensors import ArrayLike, as_tensor, on_host

# The most labels that are written out, and the length of a tick that marks an evaluation.
_NAMED, _TICK = 40, 0.03


def related(
    result: RelatedResult,
    output: int | str = 0,
    against: ArrayLike = None,
    truth: ArrayLike = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The integrals of all rows, with their intervals.

    One feature gives a curve with a band, and a tick for each row that was evaluated. Two give a
    map of the estimates. Labels, or more features, give an error bar for each row.

    Args:
        result: That of :func:`~pn_torch.integrate_related`, or of the same from data.
        output: Which of several outputs to draw, by its index or its name.
        against: One number for each row, along which to draw the curve.
        truth: That output's true integrals, to draw beside a curve or error bars.
        level: The probability of each interval.
        ax: The axes to draw on.
    """
    if not isinstance(result, RelatedResult):
        raise TypeError("Expected the result of integrate_related or integrate_related_data.")
    rows, names = result.rows, result.outputs or ()
    each = [on_host(t).reshape(len(rows), -1) for t in (result.mean, *result.interval(level))]
    column = output_index(output, names, each[0].shape[-1])
    mean, lower, upper = (values[:, column] for values in each)
    title = f"Integral of {names[column]}" if names else "Integral"
    ax = ax or plt.subplots(figsize=(6, 3.4), layout="constrained")[1]
    T = on_host(rows.columns)
    varying = [] if rows.labels else np.flatnonzero(np.ptp(T, axis=0)).tolist()

    def label(i: int) -> str:
        return rows.names[i] if rows.names else "t" if T.shape[-1] == 1 else f"Feature {i}"

    if against is None and len(varying) == 2:
        points = ax.scatter(T[:, varying[0]], T[:, varying[1]], c=mean, marker="s")
        ax.figure.colorbar(points, ax=ax, label=title)
        seen = T[on_host(result.diagnostics["evaluations"]) > 0][:, varying]
        ax.plot(*seen.T, "k.", markersize=3, label="Evaluated")
        ax.set(xlabel=label(varying[0]), ylabel=label(varying[1]))
        return ax
    t = np.arange(len(rows)) if len(varying) != 1 else T[:, varying[0]]
    t = t if against is None else on_host(as_tensor(against, "against")).reshape(len(rows))
    order = t.argsort()
    if against is not None or len(varying) == 1:
        (line,) = ax.plot(t[order], mean[order], label="Estimate")
        band: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
        ax.fill_between(t[order], lower[order], upper[order], label=f"{level:.0%} interval", **band)
        seen = t[on_host(result.diagnostics["evaluations"]) > 0]
        ax.vlines(seen, 0, _TICK, "k", linewidth=0.5, transform=ax.get_xaxis_transform())
        if against is None:
            scale = "log" if rows.logarithmic[varying[0]] else "linear"
            ax.set(xlabel=label(varying[0]), xscale=scale)
    else:
        widths = np.nan_to_num(np.stack([mean - lower, upper - mean]), posinf=np.nan)
        ax.errorbar(t, mean, widths, fmt=".", label=f"Estimate, with its {level:.0%} interval")
        if rows.labels and len(rows) <= _NAMED:
            ax.set_xticks(t, list(map(str, rows.labels)), rotation=45, ha="right")
        else:
            ax.set_xlabel("Row")
    if truth is not None:
        values = on_host(as_tensor(truth, "truth")).reshape(len(rows))[order]
        style = "k:" if against is not None or len(varying) == 1 else "kx"
        ax.plot(t[order], values, style, label="Truth")
    ax.set_ylabel(title)
    ax.legend()
    return ax
