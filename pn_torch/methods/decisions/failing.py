"""Runs that fail, as a limit on a decision."""

from __future__ import annotations

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor

from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.failures import Failures
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.strategy import History
from pn_torch.methods.decisions.problem import Goal, Problem
from pn_torch.quantities import Failure
from pn_torch.tensors import Array, on_host

#: The chance of a failed run that a decision may have, unless a constraint says otherwise.
FAILING = 0.02

# A separation counts if none of so many shuffles has one, which is a test at the level 5%.
_SHUFFLES = 19


class Failing(Posterior):
    """The flag of the region where runs fail, taken as known. A fit's ripples count for nothing."""

    def __init__(self, failures: Failures | None, like: Tensor) -> None:
        self.failures, self.dim, self.size = failures or Failures(like), like.shape[-1], len(like)
        self.signed = like.new_zeros(1, dtype=torch.bool)

    def at(self, X: Tensor) -> Belief:
        mean = (2 * self.failures.chance(X) - 0.5).clamp(0, 1).unsqueeze(-2)
        return Belief(mean, [Error(torch.full_like(mean, FAILING / 100))])


def default_limits(problem: Problem, history: History) -> list[Goal]:
    """The limit on failed runs, if the user has set none and a decision may be able to keep it.

    Where w alone tells which runs fail, no decision avoids them. A limit would then choose by the
    errors of the region's fit, whatever the objective.
    """
    failures = history.failures
    if not (failures and failures.region) or any(g.quantity.of_runs for g in problem.goals):
        return []
    if problem.dims is not None:
        failed = history.failed.X[failures.chance(history.failed.X) > 0.5]
        w = torch.cat([failures.succeeded, failed])[:, list(problem.dims)]
        Z, random = on_host(problem.measure.standardize(w)), np.random.default_rng(0)
        signs = np.where(np.arange(len(Z)) < len(failures.succeeded), 1.0, -1.0)
        shuffles = (_separable(Z, random.permutation(signs)) for _ in range(_SHUFFLES))
        if _separable(Z, signs) and not any(shuffles):
            return []
    return [Goal(Failure(), 0, -1, FAILING)]


def _separable(Z: Array, signs: Array) -> bool:
    """Whether a sum of parabolas, one in each input, has these ``n`` signs at ``n x d`` points."""
    basis = np.column_stack([np.ones(len(Z)), Z, Z**2])
    costs, margins = np.zeros(basis.shape[1]), np.ones(len(Z))
    return bool(linprog(costs, -signs[:, None] * basis, -margins, bounds=(None, None)).success)
