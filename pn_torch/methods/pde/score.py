"""How a prior is judged on collocation data.

The marginal likelihood alone is a poor guide here. It counts all rows alike, whatever they do to
the solution, and it is easily misled by a right-hand side or boundary values that are constant.
So a kernel is also judged by its leave-one-out residuals, weighted by their effect on the solution.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate, Hypothesis
from pn_torch.inference.family import ProcessFamily
from pn_torch.methods.pde.allowance import Leveraged, influence
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.residual import Residual
from pn_torch.methods.pde.tuning import TUNING
from pn_torch.tensors import EPS, TINY


class Criterion:
    """Scores candidates on any of the ``subsets``, with the rows weighted by the ``reference``.

    Attributes:
        weights: How much each other family counts, from 0 to 1, once :meth:`choose` has run.
    """

    def __init__(
        self, reference: ProcessFamily, subsets: Sequence[Collocation], residual: Residual
    ) -> None:
        self.residual = residual
        self.influences = {data: _influence(reference, data) for data in set(subsets)}
        self.weights: dict[ProcessFamily, Tensor] = {}

    def __call__(self, candidate: Candidate) -> Tensor:
        """The log posterior per row, less :meth:`error`."""
        data: Any = candidate.hypothesis.data
        # The residuals need the process anyway, so the likelihood comes from its factor.
        solver, prior = candidate.process.solver, candidate.hypothesis.log_prior(candidate.theta)
        posterior = prior - (solver.log_det + solver.dof * candidate.scale.log()) / 2
        score = posterior / len(data.Y) - self.error(candidate)
        if not (len(candidate.theta) and any(data.lines())):
            return score
        # On a grid, a kernel that ignores an input would count each line's values as many.
        stretch = (candidate.theta.max() - candidate.theta.min()).exp() / TUNING.anisotropy
        return score - (stretch**16).log1p()

    def error(self, candidate: Candidate) -> Tensor:
        """The log of the solution's error as the residuals suggest it, plus a steep penalty."""
        data: Any = candidate.hypothesis.data
        (importance, variance), process = self.influences[data], candidate.process
        # A kernel that is far too smooth can pass the data off as its own rounding errors.
        jitter = EPS * len(importance) * process.observed.prior_variance
        ignored = importance @ (jitter * process.fit.dual[0, :, 0]).square() / variance
        penalty = ((ignored / TUNING.interpolation**2) ** 2).log1p()
        return (importance @ candidate.left_out.values[0].square() + TINY).log() / 2 + penalty

    def choose(self, candidates: Sequence[Candidate], scores: Tensor) -> list[Member]:
        """The best candidate, then any alternatives that do nearly as well. They have no share.

        Where the check knows the whole residual, it decides alone.
        """
        if self.residual.is_complete:
            usable = [candidate for candidate in candidates if _is_determined(candidate)]
            sizes = torch.stack([self.residual(candidate).size for candidate in usable])
            return [Member(usable[sizes.nan_to_num(math.inf).argmin()], scores.new_ones(1))]
        errors = torch.stack([self.error(candidate) for candidate in candidates])
        data: Any = candidates[0].hypothesis.data
        if data.adapted:
            errors = torch.stack([self._checked_error(each, own=True) for each in candidates])
            scores = -errors.unsqueeze(-1)
        elif self.residual.check.amplified.numel():
            # The reference does not see amplification, so the independent check counts too.
            seen = torch.stack([self._checked_error(each, own=False) for each in candidates])
            worse = (seen - errors).clamp_min(0)
            errors, scores = errors + worse, scores - worse.unsqueeze(-1)
        families: list[Any] = [candidate.family for candidate in candidates]
        # Likelihoods under different unknown means do not compare, so a polynomial has no score.
        plain = scores.new_tensor([not family.mean.degree for family in families]).bool()
        scores = scores[:, 0].where(plain, -math.inf)
        best = int(scores.argmax())
        for i, candidate in enumerate(candidates):
            if not plain[i] and _is_determined(candidate) and errors[i] < errors[best]:
                best = i
        gaps = (errors - errors[best]).maximum(scores.max() - scores - TUNING.decisive)
        weights = (-gaps.clamp_min(0).square()).exp()
        others = [i for i in range(len(weights)) if i != best and weights[i] > 1e-3]
        self.weights = {families[i]: weights[i] for i in others}
        return [Member(candidates[i], scores.new_full((1,), i == best)) for i in (best, *others)]

    def _checked_error(self, candidate: Candidate, own: bool) -> Tensor:
        """The log of the error that the check finds, and the candidate's ``own`` jackknife."""
        data: Any = candidate.hypothesis.data
        probes = Evaluation(data.probes)
        squares = self.residual(candidate).shapes(probes).square().sum(-1)
        if own:
            squares = squares + Leveraged(candidate).variance(candidate(probes))
        return (squares.mean() + TINY).log().nan_to_num(math.inf) / 2


def _is_determined(candidate: Candidate) -> bool:
    """Whether the rows fix every coefficient of its mean."""
    solver = candidate.process.solver
    return bool(solver.dof == len(solver.basis) - solver.basis.shape[-1])


def _influence(family: ProcessFamily, data: Collocation) -> tuple[Tensor, Tensor]:
    """How much each row matters to the solution, and how much the solution varies."""
    reference = Hypothesis(family, data)(data.Y.new_zeros(0))
    solution = reference(Evaluation(data.probes))
    variance = solution.mean.var() + (1e6 * EPS * solution.mean.norm()).square() + TINY / EPS**2
    return influence(reference, solution).mean(0), variance
