"""A picture of the values along the directions that matter."""

from __future__ import annotations

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from pn_torch.inference import Result
from pn_torch.inference.result import index_of_output
from pn_torch.plotting.quadrature import mark_failed
from pn_torch.tensors import on_host

# The most inputs whose weights are drawn, and the draws of the fit.
_BARS, _DRAWS = 10, 1024


def directions(result: Result, output: int | str = 0, most: int = 3) -> Figure:
    """The values along each of the first ``result.directions()``, above its inputs' weights.

    The grey points are the fit at draws of the inputs. They lie on a curve if no other direction
    matters.

    Args:
        result: A result of the default fit.
        output: Which of several outputs to draw, by index or name.
        most: The most directions to draw.
    """
    found, result = result.directions(output)[:most], result.source or result
    if not found or result.X is None or result.Y is None or result.measure is None:
        raise ValueError("The fit is constant, so it has no direction to draw.")
    output = index_of_output(result, output)
    draws = result.measure.normalized().sample(_DRAWS, 0, "sobol").detach()
    fit, size = on_host(result.predict(draws).mean[:, output]), (1 + 3.2 * len(found), 5.5)
    figure, axes = plt.subplots(2, len(found), figsize=size, squeeze=False, layout="constrained")
    for i, (direction, top, bottom) in enumerate(zip(found, *axes)):
        top.plot(on_host(direction(draws)), fit, ".", color="0.75", ms=3, label="fit")
        values = on_host(result.Y[:, output])
        top.plot(on_host(direction(result.X)), values, "o", ms=3.5, label="evaluations")
        mark_failed(top, result, direction)
        top.set(title=f"Direction {i + 1}: {direction.share:.0%}", xlabel="standard deviations")
        names, weights = zip(*sorted(direction.weights.items(), key=lambda p: abs(p[1]))[-_BARS:])
        bottom.barh(range(len(names)), weights)
        bottom.set_yticks(range(len(names)), names, parse_math=False)
        bottom.set(xlabel="weight", xlim=(-1, 1), xticks=[-1, -0.5, 0, 0.5, 1])
        bottom.axvline(0, color="k", linewidth=0.8)
    axes[0, 0].set_ylabel(result.outputs[output] if result.outputs else "f(x)", parse_math=False)
    axes[0, 0].legend(fontsize="small", frameon=False)
    return figure
