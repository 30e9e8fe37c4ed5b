"""Pictures of results: the posterior, convergence and calibration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

from pn_torch.inference import Result
from pn_torch.measures import Measure, MeasureLike, UniformSphere, as_measure
from pn_torch.measures.base import unit_points
from pn_torch.measures.labels import label_text
from pn_torch.measures.substitution import Substitution, has_region, landmarks
from pn_torch.tensors import ArrayLike, as_tensor

# The share of the box next to a face at infinity that a picture leaves out.
_UNSHOWN = 0.2

_FAILED: dict[str, Any] = {"marker": "x", "ls": "", "color": "C3", "ms": 5, "label": "failed runs"}


def _numpy(values: ArrayLike) -> np.ndarray:
    return as_tensor(values, "values").detach().cpu().numpy()


def posterior(
    result: Result,
    measure: MeasureLike,
    f: Callable[[Tensor], ArrayLike] | None = None,
    truth: float | None = None,
    output: int = 0,
    axes: Sequence[Axes] | None = None,
) -> Figure:
    """The integrand's posterior beside the integral's.

    The left panel shows the mean and a 95% band in 1-D, and a map of the mean in 2-D or on the
    sphere. With more inputs it shows the first, with the others held at their medians
    or their likeliest labels.

    Args:
        result: The result of one model, not of a batch.
        measure: What it was integrated against.
        f: The true integrand, to draw beside a band.
        truth: The true integral.
        output: Which of several outputs to draw.
        axes: Two axes to draw on.
    """
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(9, 3.2), width_ratios=(2, 1), layout="constrained")[1]
    (left, right), measure, result = axes, as_measure(measure), result.source or result
    if measure.dim == 2 or (isinstance(measure, UniformSphere) and measure.dim == 3):
        _map(left, result, measure, output)
    else:
        _band(left, result, measure, output, f)
    _density(right, result, output, truth)
    return left.figure  # type: ignore[return-value]


@torch.no_grad()
def _predict(result: Result, X: Tensor, output: int) -> list[np.ndarray]:
    """The mean, and the two ends of the 95% band."""
    band = result.predict(X)
    return [_numpy(values[:, output]) for values in (band.mean, *band.interval(0.95))]


def _window(result: Result, measure: Measure) -> Tensor:
    """The ``2 x d`` box that holds nearly all of the measure, and the nodes."""
    if has_region(measure) and result.X is not None and result.Y is not None:
        # The farthest nodes would squeeze an integrand that decays into a corner.
        change = Substitution(measure).fitted(result.X[:, : measure.dim], result.Y)
        Z, margins = change.plain.sample(1024, seed=0, method="sobol"), _UNSHOWN * change.open
        lower, upper = change.plain.bounds.where(change.open, Z.new_tensor([[-np.inf], [np.inf]]))
        return torch.stack(
            change.points(Z.clamp(lower + margins[0], upper - margins[1])).aminmax(dim=0)
        )
    points = measure.sample(1024, seed=0, method="sobol").detach()
    if result.X is not None and result.X.shape[-1] == measure.dim:
        failed = result.diagnostics.get("failed", points[:0])
        points = torch.cat([points, result.X.detach(), failed])
    return torch.stack([points.amin(0), points.amax(0)])


def _ticks(
    axis: Axis, measure: Measure, i: int, lower: float, upper: float, count: int
) -> tuple[Tensor, np.ndarray]:
    """Values of input ``i`` and their places on its axis, which shows any labels."""
    if not (labels := measure.categories.get(i)):
        values = torch.linspace(lower, upper, count, dtype=torch.float64)
        return values, _numpy(values)
    axis.set_ticks(range(len(labels)), list(map(label_text, labels.values())), parse_math=False)
    return torch.tensor(list(labels), dtype=torch.float64), np.arange(len(labels))


def _places(measure: Measure, X: Tensor) -> np.ndarray:
    """The ``d x n`` places of points on such axes."""
    places = _numpy(X).T.copy()
    for i, labels in measure.categories.items():
        places[i] = [list(labels).index(code) for code in places[i]]
    return places


def _band(ax: Axes, result: Result, measure: Measure, output: int, f: Callable | None) -> None:
    U = unit_points(255, measure.unit_dim, 0, "sobol").to(measure.device)
    points = landmarks(measure, U) if has_region(measure) else measure.sample(255, 0, "sobol")
    X = points.detach().median(0, keepdim=True).values
    for i in measure.categories:
        X[:, i] = points[:, i].mode().values
    lower, upper = _window(result, measure)[:, 0].tolist()
    ticks, x = _ticks(ax.xaxis, measure, 0, lower, upper, 400)
    X = torch.cat([ticks.to(X).unsqueeze(-1), X[:, 1:].expand(len(x), -1)], -1)
    (mean, low, high), labelled = _predict(result, X, output), 0 in measure.categories
    ax.plot(x, mean, "s" if labelled else "-", color="C0", label="mean")
    if labelled:
        ax.vlines(x, low, high, color="C0", alpha=0.3, linewidth=8, label="95% band")
    else:
        ax.fill_between(x, low, high, color="C0", alpha=0.2, linewidth=0, label="95% band")
    if f is not None:
        y = _numpy(f(X)).reshape(len(X), -1)[:, output]
        ax.plot(x, y, "kx" if labelled else "k--", lw=1, label="true")
    if result.X is not None and result.Y is not None and result.X.shape[-1] == 1:
        x = _places(measure, result.X)[0]
        ax.plot(x, _numpy(result.Y[:, output]), "ko", ms=4, label="evaluations")
    if measure.dim == 1:
        mark_failed(ax, result, lambda X: _places(measure, X)[0])
    if has_region(measure):
        ax.set_xlim(lower, upper)
    first = measure.names[0] if measure.names else "x" if measure.dim == 1 else "x₀"
    where = first + ", with the other inputs at their medians" * (measure.dim > 1)
    where += " or modes" * any(measure.categories)
    _label(ax, where, result.outputs[output] if result.outputs else "f(x)", "Integrand")
    ax.legend(fontsize="small", frameon=False)


def _map(ax: Axes, result: Result, measure: Measure, output: int) -> None:
    flat, window = measure.dim == 2, _window(result, measure)
    limits = window.mT.tolist() if flat else [(-np.pi, np.pi), (-1, 1)]
    axes = enumerate(zip((ax.xaxis, ax.yaxis), limits))
    ticks, places = zip(*(_ticks(axis, measure, i, a, b, 80) for i, (axis, (a, b)) in axes))
    a, b = torch.meshgrid(*(own.to(window) for own in ticks), indexing="xy")
    radius = (1 - b**2).sqrt()
    X = torch.stack([a, b] if flat else [radius * a.cos(), radius * a.sin(), b], -1)
    mean = _predict(result, X.flatten(0, 1), output)[0].reshape(a.shape)
    # Nothing lies between two labels.
    drawn = ax.pcolormesh(*places, mean) if measure.categories else ax.contourf(*places, mean, 20)
    plt.colorbar(drawn, ax=ax)

    def placed(X: Tensor) -> tuple[np.ndarray, np.ndarray]:
        x, y, *z = _places(measure, X)
        return (x, y) if flat else (np.arctan2(y, x), z[0])

    if result.X is not None:
        ax.scatter(*placed(result.X), 12, "white", edgecolors="k")
    if "failed" in result.diagnostics:
        ax.plot(*placed(result.diagnostics["failed"]), **_FAILED)
        ax.legend(fontsize="small")
    if has_region(measure):
        ax.set(xlim=limits[0], ylim=limits[1])
    labels = (measure.names or ("x₀", "x₁")) if flat else ("azimuth", "height")
    _label(ax, labels[0], labels[1], "Integrand (posterior mean)")


def mark_failed(ax: Axes, result: Result, place: Callable[[Tensor], ArrayLike]) -> None:
    """Crosses along the bottom for the nodes that failed, each at its ``place``."""
    if (X := result.diagnostics.get("failed")) is not None:
        x = _numpy(place(X))
        ax.plot(x, 0.03 + 0 * x, transform=ax.get_xaxis_transform(), **_FAILED)


def _label(ax: Axes, x: str, y: str, title: str) -> None:
    """A user's names are text, even with dollar signs in them."""
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.set_title(title)


def _density(ax: Axes, result: Result, output: int, truth: float | None) -> None:
    lower, upper = (end[output].item() for end in result.interval(0.95))
    ax.set(title=result.name, yticks=[])
    if not 0 < upper - lower < np.inf:
        ax.text(0.5, 0.5, f"[{lower:g}, {upper:g}]", ha="center", transform=ax.transAxes)
        return
    law, marks = result.distribution, [lower, upper, *([] if truth is None else [truth])]
    x = np.linspace(min(marks) - (upper - lower) / 2, max(marks) + (upper - lower) / 2, 400)
    center, scale = (_numpy(t[..., output]).reshape(-1, 1) for t in (law.center, law.scale))
    density = stats.t.pdf(x, law.dof, center, scale).mean(0)
    ax.plot(x, density, color="C0")
    inside = (lower <= x) & (x <= upper)
    ax.fill_between(x, density, where=inside, color="C0", alpha=0.2, lw=0, label="95% interval")
    if truth is not None:
        ax.axvline(truth, color="k", linestyle="--", linewidth=1, label="true")
    ax.set_ylim(0, 1.3 * density.max())
    ax.locator_params("x", nbins=4)
    ax.legend(fontsize="small", frameon=False, loc="upper left")


def convergence(
    results: Sequence[Result] | Mapping[str, Sequence[Result]],
    truth: float | None = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The 95% half-width against the number of evaluations, and the error if ``truth`` is given.

    Args:
        results: Results for one integral at several budgets, or such lists by name.
        truth: The true integral.
        output: Which of several outputs to draw.
        ax: The axes to draw on.
    """
    ax = ax or plt.subplots(figsize=(5, 3.5), layout="constrained")[1]
    for name, runs in (results if isinstance(results, Mapping) else {"": results}).items():
        counts = [0 if run.X is None else len(run.X) for run in runs]
        widths = [(run.interval()[1] - run.mean)[output].item() for run in runs]
        (line,) = ax.loglog(counts, widths, "--", label=f"{name} 95% half-width".strip())
        if truth is not None:
            errors = [abs(run.mean[output].item() - truth) for run in runs]
            ax.loglog(counts, errors, "o-", color=line.get_color(), label=f"{name} error".strip())
    ax.set_xscale("log", base=2)
    ax.set_xlabel("evaluations")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.legend(fontsize="small", frameon=False)
    return ax


def calibration(
    results: Result | Sequence[Result], truths: ArrayLike = None, ax: Axes | None = None
) -> Axes:
    """How often intervals hold, against their level. A curve under the diagonal is overconfident.

    Args:
        results: Results of ``integrate`` or ``integrate_data``.
        truths: Their true integrals. Without them, the intervals are those with which the fitted
            model predicts each value from the others.
        ax: The axes to draw on.
    """
    results = [results] if isinstance(results, Result) else results
    levels = np.linspace(0.01, 0.99, 99)
    if truths is None:
        if not all("residuals" in result.diagnostics for result in results):
            raise ValueError("These results have no leave-one-out residuals; give their truths.")
        sizes = np.concatenate([abs(_numpy(r.diagnostics["residuals"])).ravel() for r in results])
        covered = sizes <= stats.norm.ppf((1 + levels[:, None]) / 2)
    else:
        ends = [[_numpy(torch.stack(r.interval(level))) for r in results] for level in levels]
        lower, upper = np.array([np.concatenate(row, -1) for row in ends]).swapaxes(0, 1)
        covered = (lower <= _numpy(truths).ravel()) & (_numpy(truths).ravel() <= upper)
    ax = ax or plt.subplots(figsize=(3.6, 3.5), layout="constrained")[1]
    ax.plot([0, 1], [0, 1], "k--", linewidth=1)
    ax.plot(levels, covered.mean(-1))
    what = "left-out values" if truths is None else "integrals"
    ax.set(xlabel="level of the interval", ylabel=f"share of {what} inside", aspect="equal")
    return ax
