"""The strategy behind ``propagate``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from pn_torch.design.acquisition import qBayesRisk, qBPN
from pn_torch.design.acquisition.space import nearest
from pn_torch.families import Directions, Taylor, default
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.result import Result
from pn_torch.inference.stages import (
    EXPLORING,
)
from pn_torch.inference.strategy import RISK, History, Nodes
from pn_torch.measures.scores import normal_inputs
from pn_torch.methods.dense import Integration, TableFit
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.dense.reach import within_reach
from pn_torch.methods.failures import admitted, at_edge
from pn_torch.methods.propagation.far import far_scores
from pn_torch.quantities import Mean, Quantity
from pn_torch.quantities.acquisition import Sources, TargetRisk
from pn_torch.quantities.base import checked_inputs
from pn_torch.quantities.success import condition
from pn_torch.tensors import TINY

# Such nodes stay within this many normal scores of the radius at which most of the mass lies.
_FARTHEST = 4.0

# Those that look for a way of failing go this far past the quantities' radius in any one input.
_PAST = 0.4

# A level moves as nodes come, so a stage that aims at one adds this many, or this share, at most.
_STAGE, _GROWTH = 8, 1 / 6

# A candidate that is out of reach is moved towards the centre, to these shares of its scores.
_NEARER = (0.85, 0.7, 0.5)


@dataclass(frozen=True, eq=False)
class Propagation(Integration):
    """The stages of :class:`Integration`, with nodes that minimise the risk of some quantities.

    Attributes:
        quantities: What is wanted. They, and the outputs, take turns at each stage's nodes.
    """

    quantities: tuple[Quantity, ...] = field(kw_only=True)
    edge_share = 0.0

    def __post_init__(self) -> None:
        checked_inputs(self.measure, self.quantities)
        if self.acquisition not in (None, qBayesRisk, qBPN):
            raise ValueError(
                "For a quantity, acquisition must be pn.qBayesRisk, which is the default, or "
                f"pn.qBPN, but is {self.acquisition!r}."
            )
        # These suit the far nodes' large values, and misplace a level with several branches.
        if self._radius and self.inference.families == tuple(default()):
            kept = [family for family in default() if family not in (Directions, Taylor)]
            object.__setattr__(self, "inference", replace(self.inference, families=kept))

    @property
    def _radius(self) -> float:
        return max(quantity.radius for quantity in self.quantities)

    @property
    def tolerated_risk(self) -> float:
        """The chance of failure is learnt from nodes on both sides of the edge."""
        return 1 - RISK if any(quantity.of_runs for quantity in self.quantities) else RISK

    def _wants_noise(self, history: History) -> bool:
        """Whether the law of large noise is wanted, which only representative nodes show."""
        asked = any(quantity.with_noise for quantity in self.quantities)
        return asked and self._is_scattered(history, None)

    def _guide(self, history: History, total: int | None) -> TableFit:
        # Aimed nodes need the fit of all values anyway.
        aims = any(not quantity.is_linear or quantity.transform for quantity in self.quantities)
        return self._fit(history) if aims else super()._guide(history, total)

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        means = [Mean()] if history.failures else [Mean(), Mean(given_success=True)]
        if all(quantity in means for quantity in self.quantities) or self._wants_noise(history):
            return super().propose(history, least, remaining)
        taken = history.taken.X
        n, most = len(taken), None if remaining is None else int(remaining)
        check_size(n + (most or 0))
        count = self._stage_end(n, None if most is None else n + most) - n
        aims = self.adapts and len(history.Y) > 2
        if aims and self._radius and count > 1.5 * (step := max(_STAGE, int(_GROWTH * n))):
            count = step
        count = max(least, count) if most is None else min(max(least, count), most)
        X = self._aimed(history, count - int(EXPLORING * count)) if aims else taken[:0]
        X = torch.cat([X, self._far(torch.cat([taken, X]), int(EXPLORING * count))])
        return Nodes.of(
            torch.cat([X, self._exploring(torch.cat([taken, X]), count - len(X), not aims)])
        )

    def _far(self, taken: Tensor, count: int) -> Tensor:
        """At most ``count`` nodes that look for what lies far out in a direction not yet seen."""
        normal, reach = normal_inputs(self.measure), self._radius + _PAST
        if not (count and self._radius and normal.any()):
            return taken[:0]
        radius = min(int(normal.sum()) ** 0.5 + _FARTHEST, reach * float(normal.sum()) ** 0.25)
        scores = far_scores(
            self.measure.standardize(taken)[:, normal], count, reach, radius, self.seed
        )
        Z = self.measure.standard().sample(count, self.seed + len(taken), "sobol")[: len(scores)]
        Z[:, normal] = scores
        X = nearest(self.measure, self.measure.unstandardize(Z)) if len(Z) else Z
        return X[is_new(X, taken)]

    def _moved(self, X: Tensor, radius: Callable[[Tensor], Tensor]) -> Tensor:
        """``X``, moved along its rays in the normal scores to the ``radius`` of its own."""
        if not (normal := normal_inputs(self.measure)).any():
            return X
        Z = self.measure.standardize(X)
        own = Z[:, normal].norm(dim=-1, keepdim=True).clamp_min(TINY)
        Z = torch.where(normal, Z * (radius(own) / own), Z)
        return nearest(self.measure, self.measure.unstandardize(Z))

    def _exploring(self, taken: Tensor, count: int, polish: bool) -> Tensor:
        """The default nodes, spread as far out as the quantities may lie."""
        dim = int(normal_inputs(self.measure).sum())
        spread, limit = self._radius / (dim + 0.5) ** 0.5, dim**0.5 + _FARTHEST
        if not count or spread <= 1:
            return default_nodes(self.measure, taken, count, self.seed, polish=polish)
        inner = self._moved(taken, lambda r: limit / spread * (r / limit).clamp_max(0.95).atanh())
        X = default_nodes(self.measure, inner, count, self.seed, polish=polish)
        X = self._moved(X, lambda r: limit * (spread * r / limit).tanh())
        return X[is_new(X, taken)]

    @torch.no_grad()
    def _aimed(self, history: History, count: int) -> Tensor:
        """At most ``count`` nodes, each the best for one quantity of one output."""
        inputs, taken = checked_inputs(self.measure, self.quantities), history.taken.X
        X, asked = taken[:0], [quantity for quantity in self.quantities if not quantity.of_runs]
        if history.failures and history.failures.region:
            # A quantity that needs no values in the region turns on its edge as much as on them.
            share = sum(q.of_runs + bool(condition(q)) / 2 for q in self.quantities)
            share = int(count * share / len(self.quantities))
            X = at_edge(history.failures, inputs.measure, taken, share)
        if not asked:
            return X
        fit = self._fit(history)
        varying = [j for span in fit.spans for j in span.outputs.tolist()]
        turns = [(j, q) for j in varying for q in asked if q.transform is None]
        turns += [(0, q) for q in asked if q.transform is not None and varying]
        # With more turns than nodes, each stage goes on through the list, by even steps.
        step = max(len(turns) / count, 1)
        turns = [turns[int(len(taken) + i * step) % len(turns)] for i in range(len(turns))][:count]
        outputs = Sources(fit.posterior, fit.X, fit.Y, inputs)
        for i, (j, quantity) in enumerate(turns):
            known = torch.cat([taken, X])
            target = quantity.target(output := outputs[quantity.transform, j])
            risk = TargetRisk(target, self.acquisition is qBPN, known[len(history.Y) :])
            y = output.posterior.values if quantity.transform else fit.Y[:, j]
            pool = self._reachable(fit, y, nearest(self.measure, risk.points))
            pool = pool[is_new(pool, known)]
            if share := min((count - len(X)) // (len(turns) - i), len(pool)):
                X = torch.cat([X, risk.greedy(pool, share)])
        return X

    def _reachable(self, fit: TableFit, y: Tensor, X: Tensor) -> Tensor:
        """The points at which the next stage may evaluate, and steps towards the others."""
        kept = []
        for factor in (1.0, *_NEARER):
            moved = X if factor == 1 else self._moved(X, partial(torch.mul, other=factor))
            near = within_reach(fit.probability, fit.X, y, moved)
            kept.append(moved[near])
            if not len(X := X[~near]):
                break
        return torch.cat(kept)

    def estimate(self, history: History) -> Result:
        integral = admitted(super().estimate(history), history.failures)
        return replace(integral, outputs=history.outputs).estimate(self.quantities, progress=False)
