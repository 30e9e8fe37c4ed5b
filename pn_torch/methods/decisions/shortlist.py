"""The best decision under a posterior, and the challengers that further values could prefer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from pn_torch.design.acquisition.decisions import by_gain, stretched
from pn_torch.design.acquisition.space import around, candidates, nearest
from pn_torch.design.criteria.knowledge import log_feasible, log_gain
from pn_torch.gp.repeats import is_new
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.strategy import History
from pn_torch.measures import Empirical
from pn_torch.measures.labels import Names, output_index
from pn_torch.methods.decisions.failing import Failing, default_limits
from pn_torch.methods.decisions.problem import Problem
from pn_torch.methods.decisions.score import Lines, Score
from pn_torch.quantities import Mean
from pn_torch.quantities.acquisition import Sources
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.levels import Level
from pn_torch.tensors import TINY, Array, on_host

# The decisions that are screened: spread over the bounds, at the latest nodes, and near the best.
_SPREAD, _KNOWN, _NEAR = 160, 96, 96

# A list of up to so many decisions is screened whole.
_WHOLE = 512

# The points for each decision and those that are kept of them: in the screen, and in the shortlist.
_COARSE, _FINE = (32, 10), (128, 24)

# A limit is taken to hold if it is so many standard deviations away.
_SURE = 2.4

# In standard coordinates: the step of a finite difference, and the width of a peak.
_STEP, _PEAK = 1e-3, 0.15
# The evaluations of the local search.
_EVALUATIONS = 5

# Where a local search has gone too far, these shares of its way are tried.
_RETREATS = 1.0, 0.97, 0.9, 0.6, 0.0


class Screened(NamedTuple):
    """``D x d`` decisions, with each score's lines and their ``G x D`` standard deviations."""

    x: Tensor
    lines: list[Lines]
    stddev: Tensor

    @property
    def mean(self) -> Tensor:
        return torch.stack([own.mean for own in self.lines])

    def join(self, other: Screened) -> Screened:
        lines = [Lines(*map(torch.cat, zip(a, b))) for a, b in zip(self.lines, other.lines)]
        return Screened(
            torch.cat([self.x, other.x]), lines, torch.cat([self.stddev, other.stddev], 1)
        )


def scores_of(
    problem: Problem,
    posterior: Posterior,
    X: Tensor,
    Y: Tensor,
    names: Names,
    seed: int,
    history: History | None = None,
) -> list[Score]:
    """That of each goal. Goals that read the same output share its posterior.

    Any default limit on the runs that fail in the ``history`` comes last.
    """
    sources, found = Sources(posterior, X, Y, Inputs(problem.space)), []
    goals, flag = problem.goals, Failing(history.failures if history else None, X)
    goals += default_limits(problem, history) if history else []
    for goal in goals:
        if goal.quantity.of_runs:
            found.append(Score(goal._replace(quantity=Mean()), flag, problem, seed))
            continue
        output = sources[goal.quantity.transform, output_index(goal.output, names, Y.shape[-1])]
        output = goal.quantity.belief(output) if isinstance(goal.quantity, Level) else output
        found.append(Score(goal, output.posterior, problem, seed, output.atoms))
    return found


class Shortlist:
    """The decision with the best objective among those that surely keep every limit.

    If none does, it is the one whose worst limit is the most likely to hold.

    Args:
        scores: The objective, and then the limits.
        nodes: The ``n x d`` inputs at which f is known.
        seed: Fixes the decisions that are tried.
        caution: The objective counts less so many of its standard deviations.

    Attributes:
        best: ``1 x d``.
    """

    @torch.no_grad()
    def __init__(
        self, scores: Sequence[Score], nodes: Tensor, seed: int, caution: float = 0
    ) -> None:
        self.scores, self.space = scores, scores[0].problem.choices
        self.factors = [caution] + [_SURE] * (len(scores) - 1)
        self.random, space = np.random.default_rng(seed), self.space
        pool = even = candidates(space, _SPREAD, seed)
        if not (whole := isinstance(space, Empirical) and len(pool) <= _WHOLE):
            even, known = space.sample(_SPREAD, seed, "sobol"), nodes[-_KNOWN:]
            pool = torch.cat([nearest(space, stretched(even)), scores[0].problem.decisions(known)])
        self.pool = self.screen(pool[is_new(pool, pool[:0])])
        self.unit = self.pool.mean.std(-1).maximum(self.pool.stddev.median(-1).values) + TINY**0.25
        best = self.improved(self._ranked()[:1], _FINE[0] // 2, _EVALUATIONS)
        if not whole and len(near := self._near(best, even[: _NEAR // 3])):
            self.pool = self.pool.join(self.screen(near))
        self.best = self.best_of(torch.cat([best, self._ranked()[: 8 if whole else 3]]), _FINE[0])

    def _ranked(self) -> Tensor:
        return self.pool.x[self.order(self.pool.mean, self.pool.stddev)]

    def _near(self, x: Tensor, others: Tensor) -> Tensor:
        """New decisions around ``x``, and ``x`` with one input from each of the ``others``.

        The latter reach another label, or another peak along that input.
        """
        columns = torch.eye(self.space.dim, dtype=torch.bool, device=x.device)
        mixed = others.where(columns[self.random.integers(self.space.dim, size=len(others))], x)
        near = around(self.space, x, _NEAR - len(mixed), self.random)
        near = nearest(self.space, torch.cat([near, mixed]))
        return near[is_new(near, self.pool.x)]

    def screen(self, x: Tensor, sizes: tuple[int, int] = _COARSE) -> Screened:
        lines = [score.lines(x, *sizes) for score in self.scores]
        variances = [score.variances(own) for score, own in zip(self.scores, lines)]
        return Screened(x, lines, torch.stack(variances).sqrt())

    def order(self, mean: Tensor, stddev: Tensor) -> Tensor:
        """The places of decisions with ``G x D`` means and standard deviations, the best first."""
        order = (mean[0] - self.factors[0] * stddev[0]).argsort(descending=True, stable=True)
        if len(mean) == 1:
            return order
        safety = (mean[1:] / stddev[1:]).amin(0).clamp_max(_SURE)
        return order[safety[order].argsort(descending=True, stable=True)]

    def _means(self, x: Tensor, size: int) -> Tensor:
        return torch.stack([score.mean(x, size) for score in self.scores])

    def _doubts(self, x: Tensor, size: int) -> Tensor:
        """The ``G x D`` standard deviations that count, with the error of the limits' sums."""
        found = []
        for score, factor in zip(self.scores, self.factors):
            own = score.variances(score.lines(x, 64, _FINE[1])).sqrt() if factor else 0 * x[:, 0]
            found.append(own if score.goal.limit is None else own.hypot(score.resolution(x, size)))
        return torch.stack(found)

    def best_of(self, x: Tensor, size: int) -> Tensor:
        """The best of ``D x d`` decisions, each summed over ``size`` points."""
        return x[self.order(self._means(x, size), self._doubts(x, size))[:1]]

    def safest(self, other: Tensor) -> Tensor:
        """The decision whose worst limit is the most likely to hold, of the pool and one more."""
        pool = self.pool
        x = torch.cat([other, pool.x[(pool.mean / pool.stddev)[1:].amin(0).argsort()[-4:]]])
        safety = (self._means(x, _FINE[0]) / self._doubts(x, _FINE[0]))[1:].amin(0)
        return x[safety.argmax()][None]

    @torch.no_grad()
    def improved(self, start: Tensor, size: int, evaluations: int) -> Tensor:
        """A ``1 x d`` decision that is no worse, by SLSQP with the doubts held fixed.

        Its gradients are finite differences, so a quantity needs none, and a label stays put.
        """
        space = self.space
        if isinstance(space, Empirical):
            return start
        origin, (lower, upper) = space.standardize(start), space.standard().bounds
        margins = 1.05 * start.new_tensor(self.factors)[:, None] * self._doubts(start, size)

        def decisions(Z: Tensor) -> Tensor:
            for end in (lower, upper):  # SLSQP stops a rounding short of a bound
                Z = Z.where((Z - end).abs() > 1e-12, end)
            return nearest(space, space.unstandardize(Z))

        seen: dict[bytes, tuple[Array, Array]] = {}
        last = [origin]

        def at(z: Array) -> tuple[Array, Array]:
            """The ``G`` scores and their ``G x d`` gradients, from one batch."""
            if (key := z.tobytes()) not in seen:
                last[0] = Z = start.new_tensor(z).nan_to_num(0.5)[None].clamp(lower, upper)
                if len(seen) == evaluations:
                    raise StopIteration
                moves = torch.where(Z + _STEP > upper, -_STEP, Z.new_tensor(_STEP))
                means = self._means(decisions(torch.cat([Z, Z + moves[0].diag()])), size)
                means = ((means - margins) / self.unit[:, None]).nan_to_num(0, 0, 0)
                seen[key] = on_host(means[:, 0]), on_host((means[:, 1:] - means[:, :1]) / moves)
            return seen[key]

        # SLSQP's first step is the gradient itself, which would leave the start's own peak.
        first = on_host(origin[0])
        scale = _PEAK / 2 / max(float(np.linalg.norm(at(first)[1][0])), _PEAK)
        limits = {"type": "ineq", "fun": lambda z: at(z)[0][1:], "jac": lambda z: at(z)[1][1:]}
        with suppress(StopIteration):
            scipy.optimize.minimize(
                lambda z: -scale * at(z)[0][0],
                first,
                jac=lambda z: -scale * at(z)[1][0],
                method="SLSQP",
                bounds=scipy.optimize.Bounds(on_host(lower), on_host(upper)),
                constraints=[limits] * (len(self.scores) > 1),
                options={"ftol": scale * 0.1 / size**1.5},
            )
        shares = start.new_tensor(_RETREATS)[:, None]
        return self.best_of(decisions(origin.lerp(last[0], shares)), size)

    @cached_property
    def floor(self) -> Tensor:
        """What a decision that breaks a limit is worth: about the least objective of any."""
        return self.pool.mean[0].quantile(0.02) - self.unit[0] / 4

    @torch.no_grad()
    def challengers(self, count: int) -> Tensor:
        """``best``, and up to ``count`` less one others that are drawn by their expected gain."""
        pool, leader, objective = self.pool, self.screen(self.best), self.scores[0]
        shared = objective.covariance(pool.lines[0], leader.lines[0])[:, 0]
        variances = pool.stddev[0] ** 2 + leader.stddev[0] ** 2 - 2 * shared
        chances, own = (log_feasible(s.mean[1:], s.stddev[1:]).sum(0) for s in (pool, leader))
        worth = self.floor + (leader.mean[0] - self.floor) * own.exp()
        spread = variances.maximum((1e-6 * self.unit[0]) ** 2).sqrt()
        gains = log_gain(pool.mean[0] - worth, spread) + chances
        new = is_new(pool.x, self.best)
        return torch.cat([self.best, by_gain(pool.x[new], gains[new], count - 1, self.random)])

    def finalists(self, count: int) -> Screened:
        """The :meth:`challengers`, with finer lines."""
        return self.screen(self.challengers(count), _FINE)
