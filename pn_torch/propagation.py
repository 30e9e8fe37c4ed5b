"""The spread, a quantile or a probability of a function's output, from few evaluations."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from pn_torch.inference.result import Result
from pn_torch.measures import MeasureLike
from pn_torch.quantities import Quantity
from pn_torch.quantities.base import as_quantities
from pn_torch.study import Study
from pn_torch.study.strategies import planning

__all__ = ["propagate"]


def propagate(
    f: Callable[..., Any] | Sequence[Callable[..., Any]],
    measure: MeasureLike,
    quantity: Quantity | Sequence[Quantity],
    budget: float = 64,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """A quantity of f(X), for X from ``measure``, from evaluations that are aimed at it.

    The nodes minimise :class:`qQuantityRisk` in stages. A quarter of them ignore the values, and
    look for what the others would miss. For ask and tell, pass ``quantity`` to :class:`Study`.

    Args:
        f: Maps an ``n x d`` float64 tensor to ``n`` values, or ``n x m`` for ``m`` outputs.
        measure: A measure, a distribution, or a dict of them that names the inputs.
        quantity: One of :mod:`pn_torch.quantities`, or a list of them.
        budget: The most evaluations to make, counting those of a run that is resumed.
        rtol: Stop once each 95% interval's half-width is at most this share of its estimate.
        atol: Or once it is at most this.
        seed: Fixes the nodes, and so the result.
        executor: A ``concurrent.futures.Executor`` that runs the evaluations in parallel.
        path: A journal that saves each value as it comes. It may be one of :func:`integrate`'s.
        **options: Any other keyword of :func:`integrate`, such as ``resume`` or ``keywords``.
            ``acquisition=pn.qBPN`` minimises BPN in place of the Bayes risk. With ``costs``, and
            perhaps ``step_sizes``, ``f`` is a list of simulators and ``budget`` their total cost,
            as in :func:`integrate_multi_fidelity`.

    Returns:
        A result as from :meth:`Result.estimate`, of which any other quantity can be asked too.

    Example:
        >>> failure = pn.quantities.Probability(below=0)
        >>> result = pn.propagate(lambda X: 4 - X, pn.Gaussian(0, 1), failure, budget=12)
        >>> f"{result.mean.item():.1e}"
        '3.2e-05'
    """
    own: dict[str, Any] = planning(options, "costs", "step_sizes") | {
        "quantity": as_quantities(quantity)
    }
    study = Study(measure, budget, path, seed, rtol=rtol, atol=atol, **own)
    return study.run(f, executor, **options)
