"""The best decision under uncertainty: of a function, or by ask and tell."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from pn_torch.autograd import any_grad_mode
from pn_torch.families import check_families
from pn_torch.measures import MeasureLike
from pn_torch.methods.decisions import Constraint, Deciding, Decision, Problem
from pn_torch.methods.decisions.problem import Goal
from pn_torch.methods.dense import Inference
from pn_torch.quantities import Quantity
from pn_torch.study import Study
from pn_torch.study.header import seed_of
from pn_torch.study.strategies import planning
from pn_torch.tensors import as_count

__all__ = ["Constraint", "Decision", "DecisionStudy", "maximize", "minimize"]

_PLANNING = ("output", "constraints", "perturb", "q", "path")

# The keywords of other entry points that a decision has no use for, and why.
_REFUSED = {
    "rtol": "a narrow interval at one decision does not show that no other is better",
    "atol": "a narrow interval at one decision does not show that no other is better",
    "acquisition": "its nodes maximise qQuantityKnowledgeGradient",
    "costs": "it runs one simulator; qIntegratedKnowledgeGradient takes several, with a cost model",
    "step_sizes": "it runs one simulator",
}


class DecisionStudy(Study):
    """A :class:`Study` of a decision, for evaluations that run elsewhere.

    A trial's ``x`` holds the inputs of f: the decision and then w, or with ``perturb`` their sum.
    The arguments are those of :func:`maximize`, and ``maximize=False`` stands for :func:`minimize`.

    Example:
        >>> study = pn.DecisionStudy([[0], [1]], pn.Uniform(0, 1), budget=12, maximize=False)
        >>> while trials := study.ask(6):
        ...     for trial in trials:
        ...         x, w = trial.x
        ...         study.tell(trial.id, (x - w) ** 2)
        >>> round(study.result().best.item(), 1)
        0.5
    """

    @any_grad_mode
    def __init__(
        self,
        bounds: Any,
        measure: MeasureLike,
        quantity: Quantity | None = None,
        budget: int | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        *,
        maximize: bool = True,
        output: int | str = 0,
        constraints: Constraint | Sequence[Constraint] = (),
        perturb: bool = False,
        q: int | None = None,
        adaptive: bool = True,
        **inference: Any,
    ) -> None:
        for name in _REFUSED.keys() & inference.keys():
            raise ValueError(f"pn.maximize and pn.minimize take no {name}: {_REFUSED[name]}.")
        objective = Goal(quantity, output, 1 if maximize else -1)  # type: ignore[arg-type]
        problem, options = (
            Problem.of(bounds, measure, objective, constraints, perturb),
            Inference(**inference),
        )
        check_families(options.families, problem.dim)
        strategy = Deciding(
            problem.space,
            seed_of(seed, path),
            inference=options,
            adapts=adaptive,
            problem=problem,
            q=None if q is None else as_count(q, "q", least=1),
        )
        super().__init__(strategy, budget, path)

    def result(self) -> Decision:
        """The best decision from the values so far."""
        return super().result()  # type: ignore[return-value]


def maximize(
    f: Callable[..., Any],
    bounds: Any,
    measure: MeasureLike,
    quantity: Quantity | None = None,
    budget: int = 64,
    seed: int = 0,
    executor: Executor | None = None,
    **options: Any,
) -> Decision:
    """The decision x with the largest quantity of f(x, w), for w from ``measure``.

    Each stage picks x and w together, by :class:`qQuantityKnowledgeGradient` on the default fit.
    For ask and tell, use :class:`DecisionStudy`.

    Args:
        f: Maps ``n x (len(x) + len(w))`` points, with x first, to ``n`` or ``n x m`` values.
        bounds: ``2 x len(x)`` lower and upper bounds; or a dict from names to pairs, fixed numbers
            and lists of options such as :class:`Categorical`; or ``pn.Empirical(decisions)``.
        measure: The distribution of w, or a dict of them that names its inputs.
        quantity: One of :mod:`pn_torch.quantities`; the mean by default.
        budget: The most evaluations to make, counting those of a run that is resumed.
        seed: Fixes the nodes, and so the result.
        executor: A ``concurrent.futures.Executor`` that runs the evaluations in parallel.
        **options: ``output`` is the index or the name of the output that the quantity is of, by
            default the first. ``constraints`` lists any :class:`Constraint`. With ``perturb=True``
            w is noise in x itself, and f takes x + w, which may lie outside the bounds. ``q`` is
            the number of evaluations in a stage, which may run at once; by default a tenth of
            those so far, and at least 4. Any other is a keyword of :func:`integrate`, such as
            ``path``, ``resume``, ``catch`` or ``learn_noise``.

    Returns:
        The quantity at the ``best`` decision. If no decision surely keeps the constraints, that is
        the one most likely to, ``feasible`` is false, and a caution says so.

    Example:
        >>> def profit(X):
        ...     stock, demand = X.unbind(-1)
        ...     return 4 * stock.minimum(demand) - stock
        >>> result = pn.maximize(profit, [[0], [1]], pn.Uniform(0, 1), budget=20)
        >>> abs(result.best.item() - 0.75) < 0.1
        True
    """
    return _run(f, bounds, measure, quantity, budget, seed, executor, True, options)


def minimize(
    f: Callable[..., Any],
    bounds: Any,
    measure: MeasureLike,
    quantity: Quantity | None = None,
    budget: int = 64,
    seed: int = 0,
    executor: Executor | None = None,
    **options: Any,
) -> Decision:
    """As :func:`maximize`, for the least quantity."""
    return _run(f, bounds, measure, quantity, budget, seed, executor, False, options)


def _run(
    f: Callable[..., Any],
    bounds: Any,
    measure: MeasureLike,
    quantity: Quantity | None,
    budget: int,
    seed: int,
    executor: Executor | None,
    maximize: bool,
    options: dict[str, Any],
) -> Any:
    own = planning(options, *_PLANNING, *_REFUSED)
    study = DecisionStudy(bounds, measure, quantity, budget, seed=seed, maximize=maximize, **own)
    return study.run(f, executor, **options)
