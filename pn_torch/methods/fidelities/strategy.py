"""The strategy behind ``integrate_multi_fidelity``, and behind ``propagate`` with costs."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pn_torch.discrepancy.regimes import FAR, NEAR_ENOUGH, are_outer
from pn_torch.gp.repeats import is_new
from pn_torch.inference.atoms import check_range
from pn_torch.inference.combined import Sum
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import RISK, History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs
from pn_torch.methods.dense import Inference, Integration
from pn_torch.methods.dense.probes import changes_regime, tail_probes
from pn_torch.methods.dense.repeats import may_repeat, repeats, with_repeats
from pn_torch.methods.failures import admitted
from pn_torch.methods.fidelities.allocation import FEWEST, grown, pilot
from pn_torch.methods.fidelities.autoregression import Best
from pn_torch.methods.fidelities.limit import Limit, as_steps
from pn_torch.methods.fidelities.nodes import LevelIntegration, LevelPropagation
from pn_torch.methods.propagation import Propagation
from pn_torch.quantities import Mean, Quantity
from pn_torch.tensors import as_tensor

# A level's fit chooses nodes for an integral from so many values on, and probes from the second.
_GUIDING, _PROBING = 8, 4

# The share of the budget for the pilot, and that of the cost so far which a stage adds. A quantity
# turns on places that move as values come, so it needs more stages.
_FOR_INTEGRAL, _FOR_QUANTITIES = (1.0, 1 / 2), (1 / 2, 1 / 4)

# The levels' errors in a quantity are compared at so many points.
_COMPARED = 6

# With no budget, a run ends once further runs could only take this share off the variance.
_FUTILE = 1e-4


def fit_levels(
    tables: list[Table], measure: Measure, inference: Inference, step_sizes: Any = None
) -> Best | Limit:
    """The fit of the best level, or with ``step_sizes`` of the limit."""
    for table in tables:
        check_range(inference.output_range, table.X, table.Y, table.precision)
    if step_sizes is None:
        return Best(tables, measure, inference)
    return Limit(tables, step_sizes, measure, inference)


@dataclass(frozen=True, eq=False)
class MultiFidelity(Strategy):
    """Nested nodes for several simulators, in stages that go where the interval shrinks most.

    Attributes:
        measure: What is integrated against.
        costs: The cost of one evaluation of each simulator. The last is the one to integrate.
        seed: Fixes the nodes.
        inference: The options of each level's fit.
        acquisition: A class such as ``qBPN``, to choose each level's adaptive nodes.
        adapts: Whether a level's nodes depend on its values. Their number always does.
        step_sizes: Those of the simulators, if their limit is wanted.
        quantities: What is wanted in place of the integral.
    """

    measure: Measure
    costs: tuple[float, ...]
    seed: int = 0
    inference: Inference = field(default_factory=Inference)
    acquisition: type | None = None
    adapts: bool = True
    step_sizes: tuple[float, ...] | None = None
    quantities: tuple[Quantity, ...] = ()
    _fits: list[tuple[Tensor, Best | Limit]] = field(default_factory=list, init=False, repr=False)
    kind: ClassVar[str] = "multi-fidelity integral"

    def __post_init__(self) -> None:
        costs = as_tensor(self.costs, "costs")
        if costs.ndim != 1 or not len(costs) or not ((costs > 0) & costs.isfinite()).all():
            raise ValueError(f"costs must be one positive number per simulator: {self.costs}.")
        if (costs.diff() < 0).any():
            raise ValueError(
                "List the simulators from the cheapest to the best, which is the one that is "
                f"integrated. The costs are {costs.tolist()}."
            )
        object.__setattr__(self, "costs", tuple(costs.tolist()))
        object.__setattr__(self, "step_sizes", as_steps(self.step_sizes, len(costs)))
        object.__setattr__(self, "adapts", self._alone.adaptive)

    @cached_property
    def _alone(self) -> Integration:
        """The strategy for a level that has none below it, while no other has been run."""
        options = self.measure, self.seed, False, self.inference, self.acquisition, self.adapts
        if self.quantities:
            return Propagation(*options, quantities=self.quantities)
        return Integration(*options)

    @property
    def noisy(self) -> bool:
        return self.inference.learn_noise

    @property
    def tolerated_risk(self) -> float:
        return RISK

    @property
    def _aims(self) -> bool:
        return any(not (q == Mean() or q.of_runs) for q in self.quantities)

    @property
    def _tails(self) -> int:
        """The number to probe. A design for a rare event reaches into them by itself."""
        probed = self.adapts and not any(quantity.radius for quantity in self.quantities)
        return 2 * int(normal_inputs(self.measure).sum()) * probed

    def _fit(self, history: History) -> Best | Limit:
        if not (self._fits and self._fits[0][0] is history.Y):
            tables = [_of_level(history, level).table for level in range(len(self.costs))]
            options, tables = with_repeats(self.inference, *tables)
            self._fits[:] = [
                (history.Y, fit_levels(tables, self.measure, options, self.step_sizes))
            ]
        return self._fits[0][1]

    @torch.no_grad()
    def repeats(self, history: History, remaining: float | None) -> Tensor:
        """Those of the cheapest level that looks rough. Noise in one is looked for in all."""
        levels = history.done.fidelity
        for level in range(len(self.costs)) if not self.noisy and levels.any() else ():
            own, rows = _of_level(history, level), (levels == level).nonzero()[:, 0]
            if len(rows) < _GUIDING or not may_repeat(own):
                continue
            if len(found := repeats(self._fit(history).fits[level].fit, own.failed.X)):
                return rows[found]
        return super().repeats(history, remaining)

    def estimate(self, history: History) -> Result:
        result = admitted(self._fit(history).result(), history.failures)
        cost = float(np.dot(result.diagnostics["evaluations"], self.costs))
        result = replace(result, diagnostics={**result.diagnostics, "cost": cost})
        if not self.quantities:
            return result
        return replace(result, outputs=history.outputs).estimate(self.quantities, progress=False)

    @torch.no_grad()
    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        costs, top = np.array(self.costs), len(self.costs) - 1
        counts = history.taken.fidelity.bincount(minlength=top + 1).cpu().numpy()
        # Costs such as 0.1 do not add up exactly.
        least, left = max(least, 1), math.inf if remaining is None else remaining * (1 + 1e-9)
        budget = counts @ costs + left
        if budget < 2 * costs.sum() and self.step_sizes:
            raise ValueError(
                f"With step_sizes, budget must pay for two runs of each simulator, which cost "
                f"{2 * costs.sum():g}. Raise it, or leave out the finest."
            )
        if budget < costs[top]:
            raise ValueError(f"budget must pay for the best simulator, which costs {costs[top]:g}.")
        if budget < 2 * costs.sum():
            return self._by_itself(history, top, least, int(left // costs[top]))
        added = self._pilot(counts, least, left)
        first = added[0] >= least and not (added + counts)[1:].any()
        first &= added[0] + counts[0] > FEWEST
        if first and len((nodes := self._by_itself(history, 0, least, int(added[0]))).X):
            return nodes
        fitted, probes = self._fit(history), history.done.X[:0]
        if not added.any():
            probes = self._probes(history, fitted, left / costs.sum())
            added += len(probes)
        if added.sum() < least:
            errors, spent = self._errors(history, fitted), counts @ costs
            if remaining is None and errors.sum() < _FUTILE and self.step_sizes:
                return Nodes.of(probes[:0])
            # Each squared error is taken to fall as n^-rate. Later stages correct for that.
            rate = 1 + 2 / self.measure.dim
            errors = errors * np.array([max(len(fit.level.X), 1) for fit in fitted.fits]) ** rate
            goal = spent * (_FOR_QUANTITIES if self._aims else _FOR_INTEGRAL)[1]
            goal = left if left < 1.5 * goal else goal
            added = grown(added, counts, costs, errors, rate, goal, least, left)
        nodes = self._stage(history, fitted, added, probes)
        if not len(nodes.X) and added.sum() >= least and not added[top]:
            # The lower levels have used up a finite support.
            return self.propose(history, 2 * int(added.sum()), remaining)
        return nodes

    def _by_itself(self, history: History, level: int, least: int, most: int) -> Nodes:
        """The next stage of ``most`` more nodes, as if ``level`` were the only simulator."""
        own = _of_level(history, level)
        X = self._alone.propose(own, least, most).X if most else own.done.X[:0]
        return Nodes(X, Nodes.of(X).fidelity + level)

    def _pilot(self, counts: np.ndarray, least: int, left: float) -> np.ndarray:
        """The runs to add to each level before any fit is trusted, from the lowest level up."""
        costs, added = np.array(self.costs), np.zeros_like(counts)
        budget, share = counts @ costs + left, (_FOR_QUANTITIES if self._aims else _FOR_INTEGRAL)[0]
        # It takes three values to learn rho, and one more to check it.
        budget = min(budget, max(share * budget, 6 * costs.sum()))
        own = pilot(costs, budget, self.measure.dim, self._tails)
        for level, price in enumerate(costs.cumsum()):
            if added.sum() < least:
                affordable = (left - added @ costs) / price
                added[: level + 1] += int(max(min(own[level] - counts[level], affordable), 0))
        return added

    def _probes(self, history: History, fitted: Best | Limit, affordable: float) -> Tensor:
        """Those of the best level, whose stages are too small to hold their usual share of them."""
        fit, taken = fitted.fits[-1].fit, _of_level(history, len(self.costs) - 1).taken.X
        if not self._tails or len(fit.X) < max(_PROBING, len(taken) / 2):
            return taken[:0]
        far = int(are_outer(self.measure, taken, FAR - NEAR_ENOUGH).sum())
        room = max((len(taken) - far) // 2 - far, 2 * changes_regime(fit))
        return tail_probes(fit, taken, int(min(room, affordable)), self.seed + len(taken))

    def _errors(self, history: History, fitted: Best | Limit) -> np.ndarray:
        """Each level's shares of the variance, added up over the outputs."""
        X, top = history.done.X[:0], len(self.costs) - 1
        if self._aims and (strategy := self._strategy(fitted, top)).adaptive:
            X = strategy.aimed(_of_level(history, top), _COMPARED)

        def stddev(posterior: Posterior) -> Tensor:
            probability = fitted.fits[0].fit.probability
            belief: Any = posterior.at(X) if len(X) else posterior.integral(probability)
            return belief.stddev()

        factors, whole = fitted.fitted.errors.unsqueeze(-1), stddev(fitted.posterior)
        sizes = factors.abs() * torch.stack([stddev(fit.own) for fit in fitted.fits])
        sizes = sizes.where(factors != 0, 0.0)
        known = sizes.nan_to_num(0, posinf=0)
        # A level whose error is unknown counts as much as the worst of the others.
        shares = (known / known.amax(0)).nan_to_num(0).where(sizes.isfinite(), 1.0).square()
        reducible = (sizes.amax(0) / whole).nan_to_num(1).max().square()
        return (reducible.clamp_min(_FUTILE**2) * shares.mean(-1).sum(-1)).cpu().numpy()

    def _strategy(self, fitted: Best | Limit, level: int) -> Any:
        """That which places the next nodes of ``level``."""
        own, whole = fitted.fits[level], fitted.fitted
        options = self.measure, self.seed, True, self.inference, self.acquisition
        if not self._aims:
            adapts = self.adapts and len(own.level.X) >= _GUIDING
            return LevelIntegration(*options, adapts, fit=own.fit, below=own.below)
        # The quantities are those of the whole, but a node only lessens the errors up to its level.
        errors, fit = whole.errors.clone(), copy.copy(own.fit)
        errors[level + 1 :] = 0
        fit.posterior = Sum(whole.parts, whole.means, errors, whole.offset)
        fit.Y = whole.mean(fit.X) if len(fit.X) else fit.Y
        belief: Any = fit.posterior.integral(fit.probability)
        adapts = self.adapts and bool(fit.groups and belief.stddev().isfinite().any())
        return LevelPropagation(
            *options, adapts, fit=fit, below=own.below, quantities=self.quantities
        )

    def _stage(
        self, history: History, fitted: Best | Limit, added: np.ndarray, probes: Tensor
    ) -> Nodes:
        """``added`` runs of each level: at the nodes of those above it, and then at its own."""
        stage = [probes]
        for level in reversed(range(len(self.costs))):
            own = _of_level(history, level)
            new = stage[0][is_new(stage[0], own.taken.X)][: added[level]]
            if missing := int(added[level]) - len(new):
                own = replace(own, pending=Nodes.of(torch.cat([own.pending.X, new])))
                more = self._strategy(fitted, level).propose(own, missing, missing).X
                new = torch.cat([new, more[:missing]])
            stage.insert(0, new)
        labels = [Nodes.of(new).fidelity + level for level, new in enumerate(stage[:-1])]
        return Nodes(torch.cat(stage[:-1]), torch.cat(labels))


def _of_level(history: History, level: int) -> History:
    """The run of one simulator."""
    done, pending, failed = (
        Nodes.of(nodes.X[nodes.fidelity == level])
        for nodes in (history.done, history.pending, history.failed)
    )
    rows = history.done.fidelity == level
    Yvar = None if history.Yvar is None else history.Yvar[rows]
    return History(done, history.Y[rows], Yvar, pending, failed, history.precision)
