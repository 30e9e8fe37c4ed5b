"""The strategy behind ``integrate_multi_fidelity``."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pn_torch.functionals import Atom
from pn_torch.gp.means import UnknownMean
from pn_torch.gp.repeats import is_new
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.methods.dense import Inference
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.fidelities.autoregression import Fidelity, best_fidelity, fit_fidelities
from pn_torch.tensors import as_tensor

# Beyond this many nodes, a lower fidelity only keeps up with the ones above it.
_MOST = 4096

# Beyond this many, rho is known well wherever they lie.
_FEW = 32

# The shares of the cost that go to the best fidelity: at most at the start, and at least later.
_AT_FIRST, _ALWAYS = 3 / 4, 1 / 3


@dataclass(frozen=True, eq=False)
class MultiFidelity(Strategy):
    """Nested nodes for several simulators, in stages that go where the interval shrinks most.

    Attributes:
        measure: What is integrated against.
        costs: The cost of one evaluation of each simulator. The last is the one to integrate.
        seed: Fixes the nodes.
        inference: The options of each level's fit.
    """

    measure: Measure
    costs: tuple[float, ...]
    seed: int = 0
    inference: Inference = field(default_factory=Inference)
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

    @property
    def noisy(self) -> bool:
        return self.inference.learn_noise

    def _fit(self, history: History) -> list[Fidelity]:
        (X, fidelity), levels = history.done, []
        for rows in fidelity == torch.arange(len(self.costs), device=X.device).unsqueeze(-1):
            Yvar = None if history.Yvar is None else history.Yvar[rows]
            levels.append(Table(X[rows], history.Y[rows], Yvar, history.precision))
        return fit_fidelities(levels, self.measure, self.inference)

    def estimate(self, history: History) -> Result:
        result = best_fidelity(self._fit(history), self.measure)
        cost = float(np.dot(result.diagnostics["evaluations"], self.costs))
        return replace(result, diagnostics={**result.diagnostics, "cost": cost})

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        X, fidelity = history.taken
        counts, fits = (
            fidelity.bincount(minlength=len(self.costs)).cpu().numpy(),
            self._fit(history),
        )
        # Costs such as 0.1 do not add up exactly.
        least, remaining = max(least, 1), math.inf if remaining is None else remaining * (1 + 1e-9)
        added = self._pilot(counts, least, remaining)
        if added.sum() < least:
            added = self._allocate(fits, counts, added, least, remaining)
        stage = [X[:0]]
        for level in reversed(range(len(self.costs))):
            taken = X[fidelity == level]
            new = stage[0][is_new(stage[0], taken)][: added[level]]
            if missing := int(added[level]) - len(new):
                more = self._nodes(torch.cat([taken, new]), missing, fits[level].below)
                new = torch.cat([new, more])
            stage.insert(0, new)
        labels = [fidelity.new_full((len(new),), level) for level, new in enumerate(stage)]
        return Nodes(torch.cat(stage), torch.cat(labels))

    def _nodes(self, taken: Tensor, count: int, below: Fidelity | None) -> Tensor:
        """A few nodes are placed where the uncertainty about rho does least harm."""
        total, mean = len(taken) + count, None
        if below and len(below.rho) + 2 <= total <= _FEW and below.is_informative().all():
            unit = below.level.Y.detach().std(0)
            mean = _ControlMean(
                lambda Z: below.variation(self.measure.unstandardize(Z)) / unit, len(unit)
            )
        return default_nodes(self.measure, taken, count, self.seed, mean)

    def _pilot(self, counts: np.ndarray, least: int, remaining: float) -> np.ndarray:
        """The nodes to add to each level before any fit is trusted, from the lowest level up.

        A node is also run at every level below its own, which tells the two apart.
        """
        costs, top, added = np.array(self.costs), len(counts) - 1, np.zeros_like(counts)
        prices, budget = costs.cumsum(), counts @ costs + remaining
        if budget < costs[top]:
            raise ValueError(f"budget must pay for the best simulator, which costs {costs[top]:g}.")
        if budget < 2 * prices[top]:
            added[top] = remaining // costs[top]
            return added
        check_size(int(budget / prices[top]) if budget < math.inf else 0)
        own = np.zeros_like(counts)
        own[top] = np.clip(_AT_FIRST * budget / prices[top], 2, max(8, 4 * self.measure.dim))
        for level in reversed(range(top)):
            wanted = own.sum() * np.clip(costs[level + 1] / costs[level] / 2, 1, 8)
            own[level] = min(
                wanted, _MOST / 16, (budget - own @ prices) / (level + 1) / prices[level]
            )
        for level in range(top + 1):
            if added.sum() < least:
                affordable = (remaining - added @ costs) / prices[level]
                added[: level + 1] += int(max(min(own[level] - counts[level], affordable), 0))
        return added

    def _allocate(
        self,
        fits: list[Fidelity],
        counts: np.ndarray,
        added: np.ndarray,
        least: int,
        remaining: float,
    ) -> np.ndarray:
        """``added``, grown one node at a time where the squared half-width falls most per cost."""
        costs, added = np.array(self.costs), added.copy()
        prices, spent = costs.cumsum(), counts @ costs
        widths = best_fidelity(fits, self.measure).diagnostics["half_widths"]
        known = widths.nan_to_num(0, posinf=0)
        # A level whose error is unknown counts as much as the worst of the others.
        relative = (known / known.amax(0)).nan_to_num(0).where(widths.isfinite(), 1.0)
        errors = relative.square().sum(-1).cpu().numpy()
        # Each squared error is taken to fall as n^-rate. Later stages correct for that.
        rate, fitted = 1 + 2 / self.measure.dim, np.array([max(len(f.level.X), 1) for f in fits])
        goal = remaining if remaining < spent else spent / 2
        while added @ costs < goal or added.sum() < least:
            n = np.maximum(counts + added, 1)
            gains = (errors * ((fitted / n) ** rate - (fitted / (n + 1)) ** rate)).cumsum() / prices
            if n[-1] * prices[-1] < _ALWAYS * (n @ costs):
                gains[-1] = np.inf
            allowed = added @ costs + prices <= remaining
            allowed[:-1] &= n[:-1] < _MOST
            if not allowed.any():
                break
            added[: np.where(allowed, gains, -1).argmax() + 1] += 1
        return added


class _ControlMean(UnknownMean):
    """An unknown constant, plus unknown multiples of ``count`` functions whose integrals are 0."""

    def __init__(self, controls: Callable[[Tensor], Tensor], count: int) -> None:
        super().__init__()
        self.controls, self.count = controls, count

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        if atom.measure or not atom.X.numel():
            values = atom.X.new_zeros(*atom.X.shape[:-1], self.count)
        else:
            values = self.controls(atom.X)
        return torch.nn.functional.pad(values, (1, 0), value=1.0).unsqueeze(-2)
