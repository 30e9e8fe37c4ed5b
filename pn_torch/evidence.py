"""The marginal likelihood of a model, from few evaluations of its log-likelihood."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from pn_torch.inference.result import Result
from pn_torch.measures import MeasureLike
from pn_torch.methods.evidence.strategy import Evidence
from pn_torch.study import Study

__all__ = ["Evidence", "log_evidence"]


def log_evidence(
    log_likelihood: Callable[..., Any],
    prior: MeasureLike,
    budget: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    *,
    start: Any = None,
    atol: float | None = None,
    path: str | os.PathLike[str] | None = None,
    resume: Result | None = None,
    warp: str = "log",
    learn_noise: bool = False,
    Yvar: float = 0.0,
    asynchronous: bool | None = None,
    **options: Any,
) -> Result:
    r"""The log evidence :math:`\log Z = \log \int e^{\ell(x)} \, d\pi(x)`, with its uncertainty.

    The result describes log Z, so the difference of two results' ``rsample`` is a log Bayes
    factor. Adding a constant to the log-likelihood adds it to log Z and changes nothing else.
    ``result.parameters`` is the posterior, ``result.summary()`` is a table of it, and
    ``result.predict`` describes the log-likelihood.

    Args:
        log_likelihood: Maps an ``n x d`` float64 tensor to ``n`` values, which may be -inf.
        prior: A measure or a distribution.
        budget: The most evaluations to make, up to 2,000, counting those of a resumed run.
            The default is 25 for each parameter, and at least 64.
        seed: Fixes the nodes, and so the result.
        executor: A ``concurrent.futures.Executor`` that runs the evaluations in parallel.
        start: One point near the highest peak, or ``k x d`` points near several; a dict or a table
            is matched by name. They count towards the budget. The result then takes the highest
            peak to be near one of them or a mirror image, unless a node shows a higher one.
        atol: Stop once the 95% interval's half-width is at most this many nats.
        path: A journal that saves each value as it comes. The same call resumes from it.
        resume: The result of an earlier call with the same likelihood, whose values are used again.
        warp: ``"log"``, or ``"square root"`` for WSABI-L; see :class:`Evidence`.
        learn_noise: Whether the log-likelihood has noise of an unknown variance.
        Yvar: The variance of its noise, if that is known.
        asynchronous: Whether free workers go on without waiting for a stage to end. The result
            then depends on their timing, so by default they wait.
        **options: ``keywords``, ``pointwise``, ``numpy``, ``batch_size``, ``workers``, ``catch``,
            ``progress``, ``version`` and ``recheck``, as in :func:`integrate`.

    Example:
        >>> result = pn.log_evidence(lambda X: -1000 - 4 * X**2, pn.Gaussian(0, 1), budget=16)
        >>> round(result.mean.item(), 2)  # -1000 - log 3
        -1001.1
    """
    strategy = Evidence(prior, seed, warp, learn_noise, Yvar, start=start)
    study = Study(strategy, strategy.default_budget if budget is None else budget, path, atol=atol)
    return study.run(log_likelihood, executor, resume=resume, asynchronous=asynchronous, **options)
