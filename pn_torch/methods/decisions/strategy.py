"""The strategy behind ``maximize`` and ``minimize``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pn_torch.design.criteria.draws import Normals
from pn_torch.families import Average, Growth, Taylor, default
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.combined import Constant, SideBySide
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes
from pn_torch.measures.labels import output_index
from pn_torch.methods.decisions.knowledge import Knowledge
from pn_torch.methods.decisions.problem import Problem
from pn_torch.methods.decisions.result import decided
from pn_torch.methods.decisions.shortlist import Shortlist, scores_of
from pn_torch.methods.dense import Integration, TableFit
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.dense.options import check_inputs

# Of the later nodes, one in so many ignores the values, and so finds what they hide.
_BLIND = 6

# The first stage has this share of the budget, or so many nodes for each input, but at most half.
_FIRST_SHARE, _FIRST_PER_INPUT = 1 / 3, 3

# A later stage adds this share of the nodes, and at least so many.
_GROWTH, _FEWEST = 0.1, 4

# The decisions among which a stage's criterion chooses.
_DECISIONS = 40


@dataclass(frozen=True, eq=False)
class Deciding(Integration):
    """A first design, and then stages that maximise the knowledge gradient of a decision.

    Attributes:
        problem: What is to be decided. The ``measure`` is its ``space``.
        q: The number of nodes in a later stage, if the user has fixed it.
    """

    problem: Problem = field(kw_only=True)
    q: int | None = field(default=None, kw_only=True)
    _normal: Normals = field(default_factory=lambda: Normals(None, 64), init=False, repr=False)
    edge_share = 0.0

    def __post_init__(self) -> None:
        check_inputs(self.measure)
        object.__setattr__(self, "kind", f"search for {self.problem}")
        # The plain average prefers no decision, and a bound is no pole and no tail.
        if self.inference.families == tuple(default()):
            kept = [family for family in default() if family not in (Average, Growth, Taylor)]
            object.__setattr__(self, "inference", replace(self.inference, families=kept))

    def _stage_end(self, n: int, total: int | None) -> int:
        if not self.adapts and total is not None:
            return total
        first: float = max(_FIRST_PER_INPUT * self.measure.dim, 2 * _FEWEST)
        first = first if total is None else min(max(first, _FIRST_SHARE * total), total / 2)
        step = self.q or max(_FEWEST, int(_GROWTH * n))
        end = n + step if n >= first else step * math.ceil(first / step)
        return end if total is None or end + step / 2 <= total or self.q else total

    def _is_guided(self, history: History) -> bool:
        """While most values are pending, the few that have come are no guide."""
        return self.adapts and len(history.Y) >= max(len(history.pending.X), _FEWEST)

    def _guide(self, history: History, total: int | None) -> TableFit:
        return self._fit(history)

    @torch.no_grad()
    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = X = history.taken.X
        n, most = len(taken), None if remaining is None else int(remaining)
        check_size(n + (most or 0))
        total = None if most is None else n + most
        count = max(least, self._stage_end(n, total) - n)
        count = count if most is None else min(count, most)
        if len(history.Y):  # an output that does not exist shows at once
            for goal in self.problem.goals:
                output_index(goal.output, history.outputs, history.Y.shape[-1])
        if self._is_guided(history):
            blind = (n + count) // _BLIND - n // _BLIND
            X = torch.cat([X, self._aimed(history, count - blind)])
        rest = default_nodes(self.measure, X, n + count - len(X), self.seed, polish=not n)
        return Nodes.of(torch.cat([X[n:], rest]))

    def _aimed(self, history: History, count: int) -> Tensor:
        """At most ``count`` nodes that depend on the values."""
        taken = history.taken.X
        if not count or not (fit := self._fit(history)).groups:
            return taken[:0]
        seed = self.seed * 2**16 + len(taken)
        scores = scores_of(self.problem, _plain(fit), fit.X, fit.Y, history.outputs, seed, history)
        noise = [score.posterior.noise[0] for score in scores]
        knowledge = Knowledge(Shortlist(scores, fit.X, seed), _DECISIONS, self._normal, noise)
        return knowledge.greedy(taken, taken[len(history.Y) :], count)

    def estimate(self, history: History) -> Result:
        return decided(self.problem, self._fit(history), history, self.seed)


def _plain(fit: TableFit) -> Posterior:
    """The fit without the errors that only show under its measure, which no decision has."""
    if fit.atoms.matter.any():  # plateaus and limits are only in the whole belief
        return fit.posterior
    fitted = (group.fitted for group in fit.groups)
    parts = [(span.outputs, span.posterior(fitted)) for span in fit.spans]
    if len(fit.constant):
        parts.append((fit.constant, Constant(fit.Y[0, fit.constant], 0.0, 0.0, fit.measure.dim)))
    return parts[0][1] if len(parts) == 1 else SideBySide(parts)
