"""One level's next nodes: those of the default's own strategies, given that level's fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pn_torch.functionals import Atom
from pn_torch.gp.means import UnknownMean
from pn_torch.inference.strategy import History
from pn_torch.measures.scores import normal_inputs
from pn_torch.methods.dense import Integration, TableFit
from pn_torch.methods.dense.nodes import default_nodes
from pn_torch.methods.fidelities.autoregression import Fidelity
from pn_torch.methods.propagation import Propagation

# Beyond this many nodes, rho is known well wherever they lie.
_FEW = 32


@dataclass(frozen=True, eq=False)
class LevelIntegration(Integration):
    """A stage of one level, whose error is that of its difference from the level below.

    Attributes:
        fit: The level's fit.
        below: The level that is its control variate.
    """

    fit: TableFit = field(kw_only=True)
    below: Fidelity | None = field(kw_only=True)

    def _fit(self, history: History, rows: int | None = None) -> TableFit:
        return self.fit

    def _together(self, taken: Tensor, end: int, total: int | None) -> Tensor:
        """A few nodes are placed where the uncertainty about rho does least harm."""
        # Without bounds they would run far out, where the level below has most leverage.
        below = None if normal_inputs(self.measure).any() else self.below
        if not (below and len(below.rho) + 2 <= end <= _FEW and below.is_informative().all()):
            return super()._together(taken, end, total)
        unit, back = below.level.Y.detach().std(0), self.measure.unstandardize
        mean = _ControlMean(lambda Z: below.variation(back(Z)) / unit, len(unit))
        new = default_nodes(self.measure, taken, end - len(taken), self.seed, mean)
        return torch.cat([taken, new])


@dataclass(frozen=True, eq=False)
class LevelPropagation(LevelIntegration, Propagation):
    """The same for quantities, which are those of the ``posterior`` of the ``fit``."""

    def aimed(self, history: History, count: int) -> Tensor:
        """At most ``count`` points at which values would tell most about the quantities."""
        return self._aimed(history, count)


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
