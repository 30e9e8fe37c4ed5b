"""The integral of an expensive simulator, with the help of cheaper ones."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from pn_torch.autograd import any_grad_mode
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table, as_table, named_by, outcomes
from pn_torch.measures import Measure, MeasureLike, as_measure
from pn_torch.measures.labels import Names, output_names
from pn_torch.methods.dense import Inference
from pn_torch.methods.fidelities import as_steps
from pn_torch.saving import Recipe, of_tables
from pn_torch.study import Study
from pn_torch.study.gradients import guarded
from pn_torch.study.identity import origin
from pn_torch.study.strategies import planning
from pn_torch.tensors import ArrayLike

__all__ = ["integrate_multi_fidelity", "integrate_multi_fidelity_data", "integrate_multilevel"]


def integrate_multi_fidelity(
    simulators: Sequence[Callable[..., Any]],
    measure: MeasureLike,
    costs: Sequence[float],
    budget: float,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    *,
    step_sizes: Sequence[float] | None = None,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Result:
    """The integral of the last simulator, for a total cost of at most ``budget``.

    The model is that of :func:`integrate_multi_fidelity_data`. After a pilot, each stage goes to
    the fidelities that shrink the interval most for their cost, at the nodes where their own errors
    are largest. The arguments that are not listed are those of :func:`~pn_torch.integrate`.

    Args:
        simulators: Functions of ``n x d`` points, from the cheapest to the best.
        measure: A measure or a distribution.
        costs: The cost of one evaluation of each.
        budget: The total cost.
        step_sizes: The mesh width or time step of each, in any unit. The result is then that of
            their limit at step size 0. It takes three simulators to learn the order.
        **options: Any other keyword of :func:`~pn_torch.integrate`, such as ``resume`` or
            ``learn_noise``. A ``version`` may be a list of one for each simulator.

    Example:
        >>> low, high = pn.test_functions.forrester_pair()
        >>> result = pn.integrate_multi_fidelity([low, high], high.measure, [1, 8], budget=100)
        >>> round(result.mean.item(), 2), round(high.integral, 2)
        (0.45, 0.45)
    """
    own: dict[str, Any] = planning(options) | {"costs": costs, "step_sizes": step_sizes}
    study = Study(measure, budget, path, seed, rtol=rtol, atol=atol, **own)
    return study.run(list(simulators), executor, **options)


@any_grad_mode
def integrate_multi_fidelity_data(
    levels: Sequence[Sequence[ArrayLike]],
    measure: MeasureLike,
    *,
    step_sizes: Sequence[float] | None = None,
    **options: Any,
) -> Result:
    """The integral of the last of several fidelities, from values of each at its own nodes.

    Each is f_l = rho_l f_(l-1) + d_l, where rho_l is integrated out and d_l gets the default
    inference. It works best where the nodes of a fidelity are among those of the one below.

    Args:
        levels: ``(X, Y)`` or ``(X, Y, Yvar)`` for each fidelity, from the lowest to the best.
        measure: A measure or a distribution.
        step_sizes: The mesh width or time step of each, in any unit. The result is then that of
            their limit at step size 0, with a learnt order of convergence.
        **options: Those of :func:`~pn_torch.integrate_data`, such as ``learn_noise``.

    Returns:
        A result whose ``model`` is a :class:`MultiOutputGP` over the fidelities, and whose
        ``diagnostics`` hold ``"rho"`` and, in ``"half_widths"``, each level's part in the interval.
        With ``step_sizes``, the model is that of the limit, and ``"order"`` is among them.

    Example:
        >>> X = torch.linspace(0, 1, 21, dtype=torch.float64)
        >>> levels = [(X, (9 * X).sin()), (X[::5], 2 * (9 * X[::5]).sin() + X[::5])]
        >>> round(pn.integrate_multi_fidelity_data(levels, pn.Uniform(0, 1)).mean.item(), 2)
        0.92
    """
    failing = options.pop("nan_is_failure", False)
    checked, measure, outputs = _checked(levels, as_measure(measure), failing)
    settings = {"step_sizes": (steps := as_steps(step_sizes, len(checked)))}
    result = of_tables(Recipe("fidelities", measure, checked, Inference(**options), settings))
    checked = [outcomes(level)[0] for level in checked]
    origins = {i: origin({}, level.Yvar, level.precision) for i, level in enumerate(checked)}
    result = replace(result, outputs=outputs, origin=origins)
    # The lower levels enter as controls, through which no gradient passes. Nor does it the order.
    return guarded(result, measure, [level.Y for level in (checked if steps else checked[:-1])])


@any_grad_mode
def integrate_multilevel(
    levels: Sequence[Sequence[ArrayLike]], measure: MeasureLike, **options: Any
) -> Result:
    """The integral of f_L = f_0 + (f_1 - f_0) + ... + (f_L - f_(L-1)), one summand at a time.

    Source: Li, Giles, Karvonen, Guillas and Briol (2023), *Multilevel Bayesian Quadrature*.

    Args:
        levels: ``(X, Y)`` or ``(X, Y, Yvar)`` for each summand: values of the coarsest level, and
            then differences between two levels at the same nodes.
        measure: A measure or a distribution.
        **options: Those of :func:`~pn_torch.integrate_data`, such as ``learn_noise``.

    Returns:
        A result whose ``model`` lists the summands' models. Its ``diagnostics`` hold each one's
        own result in ``"levels"``, and its part in the interval in ``"half_widths"``.

    Example:
        >>> X = torch.linspace(0, 1, 13, dtype=torch.float64)
        >>> levels = [(X, 3 * X**2), (X[::3], X[::3] / 5)]
        >>> round(pn.integrate_multilevel(levels, pn.Uniform(0, 1)).mean.item(), 3)
        1.1
    """
    failing = options.pop("nan_is_failure", False)
    checked, measure, outputs = _checked(levels, as_measure(measure), failing)
    result = guarded(of_tables(Recipe("levels", measure, checked, Inference(**options))), measure)
    return replace(result, outputs=outputs)


def _checked(
    levels: Sequence[Any], measure: Measure, failing: bool
) -> tuple[list[Table], Measure, Names]:
    """The levels as tensors, the measure on their device, and the outputs' names.

    The best level that has labels gives the order of the columns.
    """
    if not levels:
        raise ValueError("levels is empty; give at least one (X, Y).")
    for i, level in enumerate(levels):
        if not isinstance(level, list | tuple) or len(level) not in (2, 3):
            raise ValueError(f"Level {i} must be (X, Y) or (X, Y, Yvar).")
    outputs = None
    for X, Y, *_ in reversed(levels):
        measure, outputs = named_by(measure, X), outputs or output_names(Y, X)
    # A single output is often called after its level.
    shared = outputs if outputs and len(outputs) > 1 else None
    checked: list[Table] = []
    for i, level in enumerate(levels):
        X, Y, Yvar = (*level, None)[:3]
        checked.append(
            as_table(measure, X, Y, Yvar, f" of level {i}", shared, nan_is_failure=failing)
        )
        first, own = checked[0].Y.shape[-1], checked[i].Y.shape[-1]
        if own != first:
            raise ValueError(f"Level {i} must have n x {first} values, but has {own} columns.")
    outputs = shared or output_names(levels[-1][1])
    return checked, measure.to(checked[0].X.device), outputs
