"""The decision that a fit recommends, and what is known of the outputs there."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode, refusing
from pn_torch.design.acquisition.space import nearest
from pn_torch.discrepancy.posterior import result_dof
from pn_torch.inference.result import Result, rounded
from pn_torch.inference.sliced import Slice
from pn_torch.inference.strategy import History
from pn_torch.measures.labels import output_index
from pn_torch.methods.decisions.failing import FAILING
from pn_torch.methods.decisions.problem import Goal, Problem
from pn_torch.methods.decisions.score import Score
from pn_torch.methods.decisions.shortlist import Shortlist, scores_of
from pn_torch.methods.dense import TableFit, integral_of
from pn_torch.methods.failures import admitted
from pn_torch.quantities import Quantity
from pn_torch.quantities.base import estimate
from pn_torch.quantities.draws import Sampled
from pn_torch.quantities.summary import summarize
from pn_torch.tensors import ArrayLike

# The points and the evaluations of the last search for the best decision.
_POINTS, _EVALUATIONS = 1024, 6

# The objective counts less so many standard deviations, so that no wild guess is recommended.
_CAUTION = 0.5

# The most times that limits are tightened, and by how many times what their intervals pass them.
_RETRIES, _TIGHTER = 3, 1.3

# The challengers and the draws from which the optimism of a choice is found.
_CHALLENGERS, _DRAWS = 24, 512

_NO_GRADIENT = "A decision has no gradient."


@dataclass(frozen=True, eq=False, repr=False)
class Decision(Result):
    """What :func:`~pn_torch.maximize` returns: the quantity at the ``best`` decision.

    :meth:`~Result.estimate` and :meth:`~Result.summary` describe the outputs at that decision too.
    ``X``, ``model``, :meth:`~Result.predict` and :meth:`~Result.paths` are in all inputs of f.

    Attributes:
        best: The decision x, a vector.
        constraints: The result for each constraint's quantity at ``best``, in their order.
        feasible: Whether each of their 95% intervals lies within its limits.
        problem: What was decided.
    """

    best: Tensor = field(kw_only=True)
    problem: Problem = field(kw_only=True)
    constraints: tuple[Result, ...] = field(default=(), kw_only=True)
    feasible: bool = field(default=True, kw_only=True)

    @property
    def decision(self) -> Any:
        """``best`` as a dict by the inputs' names, or as a list if they have none."""
        return self.problem.choices.by_name(self.best.tolist())

    @any_grad_mode
    @torch.no_grad()
    def at(self, x: ArrayLike) -> Result:
        """The objective at ``n x len(x)`` decisions, with intervals to first order in f.

        They include the error of the sum over w, which has fewer points than that at ``best``.

        Returns:
            A result whose ``mean`` and ``interval()`` each have length ``n``.
        """
        problem = replace(self.problem, constraints=())
        x = problem.choices.check_points(x, "x").to(self.best.device).reshape(-1, len(self.best))
        assert self.posterior is not None and self.X is not None and self.Y is not None
        (score,) = scores_of(problem, self.posterior, self.X, self.Y, self.outputs, 0)
        parts = x.split(64)
        mean, error = map(torch.cat, zip(*(score.replicated(part, _POINTS) for part in parts)))
        variances = [score.variances(score.lines(part, _POINTS // 4, 48)) for part in parts]
        stddev = torch.cat(variances).sqrt().hypot(error)
        normal = torch.special.ndtri((torch.arange(_DRAWS).to(x) + 0.5) / _DRAWS)
        order = np.random.default_rng(0).permuted(np.tile(np.arange(_DRAWS), (len(x), 1)), axis=1)
        draws = score.quantity(mean + normal[order.T] * stddev)
        bounds = x.new_tensor(problem.objective.quantity.bounds)[:, None].expand(2, len(x))
        known = self.diagnostics["bounded"].expand(len(x))
        band = Sampled.of(draws, bounds, known)
        name = problem.objective.quantity.name
        return Result(band, self.model, None, None, band.variance(), "prediction", name=name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Refused: the run's journal is what keeps a decision."""
        _refuse(self, path)

    def estimate(self, quantity: Any, *, progress: bool = True) -> Result:
        assert self.source is not None
        source = replace(self.source, flags=self.flags, outputs=self.outputs)
        return _in_all_inputs(source.estimate(quantity, progress=progress), self)

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            return f"{value:.5g}" if isinstance(value, float) else repr(value)

        found = self.decision
        if isinstance(found, dict):
            head = ", ".join(f"{name} = {shown(value)}" for name, value in found.items())
        else:
            head = f"[{', '.join(map(shown, found))}]"
        own, *rest = super().__repr__().split("\n")
        limits = []
        for constraint, result in zip(self.problem.constraints, self.constraints):
            mean, lower, upper = rounded(*(t.item() for t in (result.mean, *result.interval())))
            limits.append(f"{constraint}: {mean}, 95% interval [{lower}, {upper}]")
        title = "Best decision" if self.feasible else "Least infeasible decision"
        return "\n".join([f"{title}: {head}", own, *limits, *rest])


def _refuse(result: Result, path: str | os.PathLike[str]) -> None:
    raise ValueError(
        "The result of pn.maximize or pn.minimize cannot be saved. Pass path= to keep the run in a "
        "journal: the same call then returns this result without spending the budget again."
    )


def _in_all_inputs(result: Result, whole: Result) -> Any:
    """A result at one decision, with the nodes and the function of the ``whole`` run."""
    keys, failures = ("X", "Y", "posterior", "measure", "origin"), result.failures
    if failures and whole.failures:  # the region is in all inputs, and its mass is the decision's
        failures = replace(failures, region=whole.failures.region)
    found = {key: getattr(whole, key) for key in keys}
    return replace(result, saver=_refuse, failures=failures, **found)


@torch.no_grad()
def decided(problem: Problem, fit: TableFit, history: History, seed: int) -> Decision:
    """The best decision whose constraints' own intervals lie within their limits, if any."""
    if not len(fit.Y):
        raise ValueError("A decision needs at least one value of f.")
    whole: Any = admitted(replace(integral_of(fit), outputs=history.outputs), history.failures)
    scores = scores_of(problem, whole.posterior, fit.X, fit.Y, whole.outputs, seed, history)
    shortlist = Shortlist(scores, fit.X, seed, _CAUTION)
    best, source, found, broken = _verified(shortlist, partial(_source, problem, fit, whole))
    keys = [(each.quantity, each.output) for each in problem.constraints]
    shortlist.best = best
    objective = _chosen(_estimated(source, *problem.objective[:2]), shortlist)
    flags = [*objective.flags, *(flag for own in found.values() for flag in own.flags)]
    if broken:
        flags.append(
            "No decision was found that surely keeps every constraint. This one is the most likely "
            f"to, but the interval of {' and of '.join(g.name for g in broken)} passes its limit. "
            "Raise the budget, widen the bounds or relax the limit. If f clips that output or "
            "makes it a flag, return the signed margin instead."
        )
    if any(default.mean(best, _POINTS) < -FAILING for default in scores[len(problem.goals) :]):
        flags.append(
            f"No decision was found that keeps {1 - FAILING:.0%} of the runs from failing, so this "
            "one was chosen for the fewest failures, whatever its objective. To allow more, pass "
            "pn.Constraint(Q.Failure(), at_most=...)."
        )
    center = refusing(objective.distribution.center, [whole.mean], _NO_GRADIENT)
    objective = replace(
        _in_all_inputs(objective, whole),
        distribution=replace(objective.distribution, center=center),
        flags=tuple(dict.fromkeys(flags)),
        diagnostics={**objective.diagnostics, "bounded": objective.stddev.isfinite()},
        source=source,
    )
    return Decision(
        **{own.name: getattr(objective, own.name) for own in fields(Result)},
        best=best[0],
        problem=problem,
        constraints=tuple(_in_all_inputs(found[key], whole) for key in keys),
        feasible=not broken,
    )


class _Attempt(NamedTuple):
    """A ``1 x d`` decision, its outputs, its constraints' results, and the limits they pass."""

    best: Tensor
    source: Result
    found: dict[Any, Result]
    broken: list[Goal]


def _verified(shortlist: Shortlist, source_at: Callable[[Tensor], Result]) -> _Attempt:
    """The best decision, with its limits tightened until their full estimates keep them.

    Failing that, the one that is the most likely to keep them.
    """
    scores, limits = shortlist.scores, list[Any](shortlist.scores[0].problem.goals[1:])

    def attempt(x: Tensor) -> tuple[_Attempt, list[float]]:
        source, keys = source_at(x[0]), dict.fromkeys(goal[:2] for goal in limits)
        found = {key: _estimated(source, *key) for key in keys}
        ends = [found[goal[:2]].interval()[goal.sign < 0].item() for goal in limits]
        broken = [g for g, end in zip(limits, ends) if not g.sign * (end - g.limit) >= 0]
        return _Attempt(x, source, found, broken), ends

    last, ends = attempt(shortlist.improved(shortlist.best, _POINTS, _EVALUATIONS))
    for _ in range(_RETRIES):
        if not last.broken or not all(map(math.isfinite, ends)):
            break
        tightened = map(_tightened, shortlist.scores[1:], limits, ends)
        shortlist.scores = [scores[0], *tightened, *scores[1 + len(limits) :]]
        if (moved := shortlist.improved(last.best, _POINTS, _EVALUATIONS)).equal(last.best):
            break
        last, ends = attempt(moved)
    shortlist.scores = scores
    if last.broken and not (safest := shortlist.safest(last.best)).equal(last.best):
        return attempt(safest)[0]
    return last


def _source(problem: Problem, fit: TableFit, whole: Any, x: Tensor) -> Result:
    """The result for the outputs' means at a decision, of which any quantity can be asked."""
    maps = partial(problem.points, x), partial(problem.law_at, x)
    sliced = Slice(whole.posterior, problem.measure.dim, *maps).on
    posterior, X, Y = sliced(whole.posterior), *(t.detach() for t in fit.table[:2])
    belief: Any = posterior.integral(problem.measure)
    distribution = belief.distribution(result_dof(fit.dof, fit.noisy))
    w = X - x if problem.dims is None else X[:, list(problem.dims)]
    if (failures := whole.failures) and failures.region:
        region: Any = sliced(failures.region)
        extent = region.integral(problem.measure).distribution(distribution.dof)
        failures = replace(failures, region=region, extent=extent, scope=" at this decision")
    return Result(
        distribution,
        whole.model,
        nearest(problem.measure, w),
        Y,
        distribution.variance(),
        whole.method,
        flags=whole.flags,
        # The runs were at other decisions, so they do not show the law of the noise at this one.
        diagnostics={**whole.diagnostics, "errors": belief.shares()}
        | ({"scatter": None} if "scatter" in whole.diagnostics else {}),
        posterior=posterior,
        measure=problem.measure,
        outputs=whole.outputs,
        summarize=summarize,
        moments=whole.moments,
        fits=whole.fits,
        failures=failures,
    )


def _estimated(source: Result, quantity: Quantity, output: int | str) -> Result:
    index = output_index(output, source.outputs, len(source.mean))
    return estimate(source, [quantity], outputs=[index], progress=False)


def _tightened(score: Score, goal: Goal, end: float) -> Score:
    """The score with a limit that makes up for an interval whose ``end`` passes the goal's."""
    limit, own = float(goal.limit or 0), float(score.goal.limit or 0)
    if goal.sign * (end - limit) >= 0:
        return score
    lower, upper = goal.quantity.bounds
    wall = lower if goal.sign < 0 else upper
    if math.isfinite(wall):  # the distance to it shrinks by a factor
        own = wall + (own - wall) * max((limit - wall) / (end - wall), 0.1) ** _TIGHTER
    else:
        own += _TIGHTER * (limit - end)
    tighter = score.goal._replace(limit=own)
    return Score(tighter, score.posterior, score.problem, score.seed, score.atoms)


def _chosen(result: Result, shortlist: Shortlist) -> Result:
    """The objective's result, with an allowance on its worse side for having been chosen.

    Were the means true, errors e would make the choice x* = argmax(mean + e). The interval's worse
    end moves out by E[e(x*) / s(x*)] standard deviations s: a parametric bootstrap of the optimism.
    """
    own: Any = result.distribution
    challengers, objective = (
        shortlist.screen(shortlist.challengers(_CHALLENGERS)),
        shortlist.scores[0],
    )
    rows = (
        (challengers.mean[1:] > 0).all(0) | (challengers.x == shortlist.best).all(-1)
    ).nonzero()[:, 0]
    lines, stddev = challengers.lines[0].rows(rows), challengers.stddev[0, rows]
    values, vectors = torch.linalg.eigh(
        objective.covariance(lines, lines) / stddev / stddev[:, None]
    )
    normal = stddev.new_tensor(np.random.default_rng(0).standard_normal((_DRAWS // 2, len(rows))))
    errors = torch.cat([normal, -normal]) * values.relu().sqrt() @ vectors.mT
    choices = (lines.mean + (errors - _CAUTION) * stddev).argmax(-1, keepdim=True)
    optimism = errors.gather(-1, choices).mean().relu()
    gaps, sign = own.draws - own.draws.median(0).values, objective.goal.sign
    draws = own.draws + gaps * (sign * gaps < 0) * optimism / 1.96
    distribution = Sampled.of(draws.clamp(*own.bounds), own.bounds, own.spread.isfinite())
    diagnostics = {**result.diagnostics, "optimism": optimism}
    return replace(result, distribution=distribution, diagnostics=diagnostics)
