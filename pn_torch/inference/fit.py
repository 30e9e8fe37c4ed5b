"""The one fit: search the families and their parameters, and return a calibrated posterior."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from pn_torch.inference.average import Average, Member, by_evidence
from pn_torch.inference.candidate import Candidate, Hypothesis, Score, marginal_likelihood
from pn_torch.inference.data import Data
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.likelihood import Likelihood
from pn_torch.inference.posterior import Allowance, Fitted
from pn_torch.inference.warps import Warp
from pn_torch.optimize import descend, minimize, newton
from pn_torch.tensors import TINY, Array, on_host

# A user's parameters, such as a period, may be fixed to many digits, which takes many steps.
_PATIENCE = 4

# Of the families that were searched on a part of the rows, the best take so many steps on more.
_REFINING_STEPS = 8

# The steps from each of several starts, before the best goes on alone.
_FIRST_STEPS = 10


class Effort(NamedTuple):
    """How hard a fit searches.

    Attributes:
        evaluations: About the most scores for one family.
        tolerance: The gain in the score at which a search stops.
        margin: A family that trails the best by more is not followed up.
        first_nu: The smoothness that is tried first.
        settled: No other kind is tried once the best candidate's ``doubt`` is below this.
        refined: How many families go on with their search on the rows that rank them.
    """

    evaluations: int = 40
    tolerance: float = 0.15
    margin: float = 12.0
    first_nu: float = 2.5
    settled: float = 1e-5
    refined: int = 0


class _Mode(NamedTuple):
    candidate: Candidate
    score: float
    scores: Tensor


@torch.no_grad()
def fit(
    families: Sequence[ProcessFamily],
    data: Data,
    allowance: Allowance | None = None,
    *,
    score: Score = marginal_likelihood,
    average: Average = by_evidence,
    subsets: tuple[Data, Data] | None = None,
    effort: Effort = Effort(),  # noqa: B008  (it is immutable)
) -> Fitted:
    """The belief about the ``k`` functions behind ``data``.

    Args:
        families: What to choose among. Those of one kind stand together, the roughest first.
        data: The observations.
        allowance: Gives the errors of the members' average, without trusting their scale. A
            caller that only wants the members needs none.
        score: What theta maximises, and what ranks the families.
        average: Turns the ranking into weighted members.
        subsets: For large data, a part on which to search theta and a part on which to rank.
        effort: How hard to search.
    """
    searched, ranked = subsets or (data, data)
    modes = _Search(searched, score, effort).over(families)
    if ranked is not searched:
        modes = _Search(ranked, score, effort).refined(modes)
    candidates = [mode.candidate for mode in modes]
    scores = torch.stack([mode.scores for mode in modes]).nan_to_num(-math.inf)
    members = average(candidates, scores)
    # Members are averaged as Gaussian processes, so they must share the first one's warp.
    best = members[0].candidate
    members = [
        m for m in members if type(m.candidate.hypothesis.warp) is type(best.hypothesis.warp)
    ]
    weights = torch.stack([member.share for member in members]) + TINY
    shares, fitted = weights / weights.sum(0), [_on(data, member.candidate) for member in members]
    order = scores.mean(-1).argsort(descending=True).tolist()
    ranking = [(candidates[i].family, candidates[i].theta) for i in order]
    return Fitted(list(map(Member, fitted, shares)), allowance, best, ranking)


def _on(data: Data, candidate: Candidate) -> Candidate:
    """The same family and parameters, given other data."""
    if data is candidate.hypothesis.data:
        return candidate
    return Hypothesis(candidate.family, data).like(candidate.theta)


class _Search:
    """Finds the modes of the families that could win."""

    def __init__(self, data: Data, score: Score, effort: Effort) -> None:
        self.data, self.score, self.effort = data, score, effort
        self.modes: list[_Mode] = []

    @property
    def best(self) -> _Mode | None:
        return max(self.modes, key=lambda mode: mode.score, default=None)

    @property
    def base(self) -> _Mode | None:
        """The best that is not local. Others start from it, and refine what suits it."""
        modes = [mode for mode in self.modes if not mode.candidate.family.is_local]
        return max(modes, key=lambda mode: mode.score, default=self.best)

    def over(self, families: Sequence[ProcessFamily]) -> list[_Mode]:
        for _, ladder in groupby(families, key=lambda family: family.kind):
            rungs = list(ladder)
            if self._could_win(rungs[0]) and not rungs[0].is_refuted:
                self._climb(rungs)
        return [mode for mode in self.modes if mode.score > -math.inf] or self.modes[:1]

    def refined(self, modes: list[_Mode]) -> list[_Mode]:
        """Those of a search on fewer rows, scored on these. The best take some more steps."""
        for mode in modes:
            candidate = _on(self.data, mode.candidate)
            self._add(candidate, self.score(candidate))
        ranked = sorted(self.modes, key=lambda mode: mode.score)
        kinds = {mode.candidate.family.kind: mode for mode in ranked}
        self.effort = self.effort._replace(evaluations=_REFINING_STEPS, tolerance=self.margin / 32)
        for mode in sorted(kinds.values(), key=lambda mode: -mode.score)[: self.effort.refined]:
            self.modes = [other for other in self.modes if other is not mode]
            self._mode(mode.candidate.hypothesis, None, mode.candidate.theta)
        return self.modes

    def _with(self, warp: type) -> list[_Mode]:
        return [mode for mode in self.modes if type(mode.candidate.hypothesis.warp) is warp]

    def _extended(self, family: ProcessFamily) -> _Mode | None:
        modes = (mode for mode in self.modes if mode.candidate.family.kind == family.extends)
        return max(modes, key=lambda mode: mode.score, default=None) if family.extends else None

    def _could_win(self, family: ProcessFamily) -> bool:
        if self.best is None or self.base is None:
            return True
        smaller = self._extended(family)
        if family.extends and not (smaller and smaller.score > self.best.score - self.margin / 4):
            return False
        best, warp = self.best.candidate, type(family.warp(self.data.Y))
        alike = [mode.score for mode in self._with(warp)]
        if family.refines and max(alike, default=math.inf) < self.base.score - self.margin / 2:
            return False
        # Once every value is predicted to rounding, scores compare nothing but the solver's jitter.
        settled = family.optional and not family.is_exact and best.doubt.max() < self.effort.settled
        return not settled or warp not in (Warp, type(best.hypothesis.warp))

    def _climb(self, ladder: list[ProcessFamily]) -> None:
        """Start at the smoothness of the best family so far, and go each way while that pays."""
        # A logarithm is rough at a zero, where f itself may be smooth.
        warp = type(ladder[0].warp(self.data.Y))
        smaller = self._extended(ladder[0])
        like = smaller or max(self._with(warp), key=lambda mode: mode.score, default=self.best)
        # What suits the inputs says nothing of the smoothness along coordinates that are learnt.
        learns = bool(ladder[0].flat.stop)
        nu = like.candidate.family.nu if like and (smaller or not learns) else self.effort.first_nu
        first = min(range(len(ladder)), key=lambda i: abs(1 / (1 + ladder[i].nu) - 1 / (1 + nu)))
        start = top = self._mode(Hypothesis(ladder[first], self.data), smaller or self.base)
        for rungs in (ladder[first + 1 :], ladder[:first][::-1]):
            last = start
            for family in rungs:
                assert self.base is not None
                # A first step may gain much, but never from a family that the other way beat.
                leeway = 3 if last is start and not learns else 1
                hopeless = last.score < self.base.score - leeway * self.margin
                if hopeless or last.score < top.score - 1:
                    break
                last = self._mode(last.candidate.hypothesis.of(family), last)
                top = max(top, last, key=lambda mode: mode.score)

    @property
    def margin(self) -> float:
        return self.effort.margin * max(1.0, len(self.data.Y) / 64)

    def _mode(
        self, hypothesis: Hypothesis, near: _Mode | None, start: Tensor | None = None
    ) -> _Mode:
        """The best of the family's starts, or ``start``, then a local search."""
        family, hint = hypothesis.family, near and (near.candidate.family, near.candidate.theta)
        bounds = np.full((2, len(hypothesis.root)), [[-math.inf], [math.inf]])
        for end, own in zip(bounds, family.bounds):
            end[: len(family.root)] = on_host(own) if isinstance(own, Tensor) else own
        search = self._likeliest if self.score is marginal_likelihood else self._best
        with np.errstate(all="ignore"):
            starts = family.starts(hint) if start is None else start[None, : len(family.root)]
            return self._add(*search(hypothesis, starts, list(bounds)))

    def _add(self, candidate: Candidate, scores: Tensor) -> _Mode:
        scores = scores + candidate.log_flat
        self.modes.append(_Mode(candidate, scores.mean().nan_to_num(-math.inf).item(), scores))
        return self.modes[-1]

    def _likeliest(
        self, hypothesis: Hypothesis, starts: Tensor, bounds: list[Array]
    ) -> tuple[Candidate, Tensor]:
        """Newton's method, or L-BFGS-B where the information is dear."""
        model, (evaluations, tolerance, *_) = hypothesis.model, self.effort

        def at(theta: Array) -> Likelihood | None:
            with suppress(NanError, NotPSDError):
                return Likelihood(model, theta)
            return None

        def evaluate(theta: Array) -> tuple[float, Array]:
            found = at(theta)
            return (found.loss, np.nan_to_num(found.gradient())) if found else (math.inf, 0 * theta)

        thetas = [hypothesis.start(own) for own in on_host(starts)]
        trials = sorted(filter(None, map(at, thetas)), key=lambda found: found.loss)
        if (count := hypothesis.family.restarts) > 1:
            trials = [newton(at, t, _FIRST_STEPS, bounds, tolerance) for t in trials[:count]]
        best = min(trials, key=lambda found: found.loss, default=None)
        best = best or Likelihood(model, thetas[0])  # which says what is wrong with the kernel
        if best.gram.is_closed:
            # A flat entry may be far from its optimum, however little the next step promises.
            known = -self.base.score if self.base and not model.flat.stop else math.inf
            known += float(torch.as_tensor(hypothesis.log_mean).mean())
            # The tolerance is for two steps.
            best = newton(at, best, evaluations, bounds, tolerance / 2, known)
        elif (bounds[0] < bounds[1]).any():
            patience = _PATIENCE if hypothesis.family.is_given else 1
            theta, _ = descend(
                evaluate,
                best.theta,
                patience * evaluations,
                bounds,
                0.5,
                tolerance / patience,
                5 * patience,
            )
            best = Likelihood(model, theta)
        return hypothesis(starts.new_tensor(best.theta)), starts.new_tensor(best.scores)

    def _best(
        self, hypothesis: Hypothesis, starts: Tensor, bounds: list[Array]
    ) -> tuple[Candidate, Tensor]:
        """L-BFGS-B on any score that autograd can differentiate."""

        def loss(theta: Tensor) -> Tensor:
            try:
                return -self.score(hypothesis(theta)).mean().nan_to_num(-math.inf)
            except (NanError, NotPSDError):
                return theta.new_tensor(math.inf)

        theta = min(map(hypothesis.completed, starts), key=loss)
        if len(theta):
            theta = minimize(
                loss,
                theta,
                self.effort.evaluations,
                bounds=(bounds[0], bounds[1]),
                first_step=0.5,
                tolerance=self.effort.tolerance,
                line_search=5,
            ).point
        candidate = hypothesis(theta)
        return candidate, self.score(candidate)
