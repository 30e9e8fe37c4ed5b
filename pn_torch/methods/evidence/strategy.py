"""The strategy behind ``log_evidence``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from pn_torch.design.acquisition.space import candidates
from pn_torch.functionals import Integral
from pn_torch.gp.conditioned import Conditioned
from pn_torch.gp.repeats import is_new
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.measures import Measure, as_measure
from pn_torch.methods.evidence import LogGP, SquareRootGP, WarpedGP
from pn_torch.methods.evidence.depth import bulk_depth, depths
from pn_torch.methods.evidence.design import peak_design
from pn_torch.methods.evidence.logarithm import MAX_NODES
from pn_torch.methods.evidence.posterior import LogLikelihood
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.warped import Tangent, latent_at
from pn_torch.tensors import as_count


@dataclass(frozen=True, eq=False)
class Evidence(Strategy):
    """The method of :func:`~pn_torch.log_evidence`, for a :class:`~pn_torch.Study`.

    A run starts with Sobol points from the prior. Each later stage fits the model and adds an
    eighth more nodes.

    Attributes:
        measure: The prior: a measure or a distribution.
        seed: Fixes the nodes.
        warp: ``"log"`` for :class:`~pn_torch.LogGP`, or ``"square root"`` for
            :class:`~pn_torch.SquareRootGP` on the likelihood divided by its best value.

    Example:
        >>> study = pn.Study(pn.Evidence(pn.Gaussian(0, 1)), budget=12)
        >>> while trials := study.ask(4):
        ...     for trial in trials:
        ...         study.tell(trial.id, -4 * trial.x**2)
        >>> round(study.result().mean.exp().item(), 2)
        0.33
    """

    measure: Measure
    seed: int = 0
    warp: str = "log"
    costs = (1.0,)
    kind: ClassVar[str] = "log evidence"
    log_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.warp not in ("log", "square root"):
            raise ValueError(f"warp must be 'log' or 'square root', but is {self.warp!r}.")
        vars(self).update(measure=as_measure(self.measure), seed=as_count(self.seed, "seed"))

    @torch.no_grad()
    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        waiting = taken[len(history.done.X) :]
        n, d = taken.shape
        total = n + (least if remaining is None else int(remaining))
        if total > MAX_NODES:
            raise ValueError(f"An evidence takes at most {MAX_NODES:,} evaluations, not {total:,}.")
        start = 3 * d + 4 if remaining is None else max(min(3 * d + 4, total // 2), total // 6)
        count = max(least, start - n if n < start else max(4, n // 8))
        count = count if remaining is None else min(count, total - n)
        X = taken[:0]
        if n >= start and len(history.Y) > d and _varies(history.Y):
            model = self._model(history, TUNING.quick)
            X = peak_design(model, self.measure, count, waiting, self.seed * MAX_NODES + n)
        if len(X) < count:
            sobol = self.measure.sample(8 * (n + count), self.seed, "sobol")
            pool = torch.cat([X, sobol, candidates(self.measure, count, self.seed)])
            X = pool[is_new(pool, taken)][:count]
        return Nodes.of(X)

    @torch.no_grad()
    def estimate(self, history: History) -> Result:
        X, Y = history.done.X, history.Y.reshape(-1, 1)
        result = partial(
            Result, X=X, Y=Y, name="Log evidence", method=f"{self.warp} warp", measure=self.measure
        )
        if len(X) <= self.measure.dim + 1 or not _varies(Y):
            mean = (Y.logsumexp(0) - math.log(max(len(Y), 1))) + math.log(self.measure.mass)
            infinite = torch.full_like(mean, math.inf)
            flag = "The values are too few or all equal, so the likelihood's scale is unknown."
            return result(_Unknown(mean, infinite), None, model_variance=infinite, flags=(flag,))
        model = self._model(history, TUNING.thorough)
        tangent = model.tangent(self.measure, self.seed)
        parts = error_budget(model, tangent, depths(Y[:, 0]))
        variance = torch.stack(list(parts.values())).square().sum(0, keepdim=True)
        distribution = Distribution(
            Y.amax(0) + tangent.value, variance * (1 - 2 / TUNING.dof), dof=TUNING.dof
        )
        return result(
            distribution,
            model,
            model_variance=parts["model"].square().reshape(1),
            flags=_flags(parts),
            posterior=LogLikelihood(model, Y.max()),
            diagnostics={"errors": {name: part.item() for name, part in parts.items()}},
        )

    def _model(self, history: History, steps: int) -> WarpedGP:
        X, Y, Yvar = history.done.X, history.Y, history.Yvar
        if self.warp == "log":
            return LogGP(X, Y, Yvar, measure=self.measure, steps=steps)
        ratios = (-depths(Y)).exp()
        return SquareRootGP(X, ratios, None if Yvar is None else Yvar * ratios.square())


def error_budget(model: WarpedGP, tangent: Tangent, depth: Tensor) -> dict[str, Tensor]:
    """The standard deviations of independent errors in a log evidence, from nodes at ``depth``.

    Only the first trusts the GP. The second is the change in the estimate when each node is left
    out in turn. The third allows for a bias that the GP would expect to average away.
    """
    process, rule, d = model.base.process(), tangent.rule, model.base.dim
    assert isinstance(process, Conditioned)
    marginal = process(Integral(rule))
    residuals = process.leave_one_out().values
    # A peak is found once d + 1 nodes lie in its bulk, and little of it above the best of them.
    reach = depth[depth.isfinite()].sort().values[: d + 1][-1] - bulk_depth(d)
    return {
        "model": marginal.stddev[0],
        "leave-one-out": (marginal.weights[0] * residuals).norm(),
        "common bias": TUNING.common * rule.weights.abs() @ latent_at(model.base, rule.points)[1],
        "peak not reached": reach.relu() + tangent.level.relu(),
        "summation": tangent.error.sqrt(),
    }


def _flags(parts: dict[str, Tensor]) -> tuple[str, ...]:
    flags = []
    if parts["peak not reached"] > 0.5:
        flags.append("The nodes have not reached the likelihood's peak; raise the budget.")
    if parts["summation"].isinf():
        flags.append("The likelihood's peak is too thin, or too far in the prior's tail.")
    return tuple(flags)


def _varies(Y: Tensor) -> bool:
    return bool((Y[:1] != Y).any())


class _Unknown(Distribution):
    """No knowledge at all, around a centre that may be minus infinity."""

    def quantile(self, p: float) -> Tensor:
        return self.center if p == 0.5 else self.spread * (p - 0.5)
