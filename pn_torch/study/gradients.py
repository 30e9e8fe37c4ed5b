"""The gradient of a run's result, which is whole or else refused."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import refusing
from pn_torch.inference.result import Result
from pn_torch.measures import Measure
from pn_torch.study.ledger import Values
from pn_torch.tensors import tensors_in

_PARTIAL = "This result has no whole gradient, because {}. To treat it as a constant, detach it."
_NO_GRAPH = (
    "some of its values were stored earlier or computed in another process, and their graphs are "
    "gone. Call integrate without stored values, in this process or on threads"
)
_MEASURE = (
    "it does not follow the parameters of the measure. Move them into the integrand, as in "
    "f(mean + stddev * X) against a fixed measure, or use integrate_model"
)
_METHOD = (
    "its method is not differentiable in the values. Only a dense fit for one measure is, to "
    "values without gradients"
)
_SPREAD = "only its mean is differentiable, not its variance, interval or draws"


def guarded(result: Result, measure: Measure, missed: Iterable[Tensor] = ()) -> Result:
    """``result``, which refuses a gradient in the measure and in the tensors that it ``missed``."""
    return _refusing(_refusing(result, tensors_in(measure), _MEASURE), missed, _METHOD)


def _refusing(result: Result, inputs: Iterable[Tensor], cause: str, mean: bool = True) -> Result:
    inputs, own = [tensor for tensor in inputs if tensor.requires_grad], result.distribution
    if not inputs:
        return result
    center, spread = (refusing(t, inputs, _PARTIAL.format(cause)) for t in (own.center, own.spread))
    own = replace(own, center=center if mean else own.center, spread=spread)
    return replace(result, distribution=own)


@dataclass(eq=False)
class Graphs:
    """What autograd knows about a study's values. None of it outlives the process.

    Attributes:
        calls: The ids and the values of each call or ``tell`` that had a graph.
        constant: The ids whose values are known to have had none.
        cut: Whether a graph was left behind in another process.
        rechecked: Stored values that were computed again, whose graphs show what they depend on.
    """

    calls: list[tuple[np.ndarray, Tensor]] = field(default_factory=list)
    constant: list[np.ndarray] = field(default_factory=list)
    cut: bool = False
    rechecked: list[Tensor] = field(default_factory=list)

    def __bool__(self) -> bool:
        """Whether the values may depend on anything that requires a gradient."""
        return bool(self.calls or self.rechecked or self.cut)

    def take(self, ids: np.ndarray, values: Values) -> None:
        if isinstance(values.graph, Tensor):
            self.calls.append((ids, values.graph))
        elif values.graph == "none":
            self.constant.append(ids)
        self.cut = self.cut or (isinstance(values.graph, str) and values.graph == "cut")

    def recheck(self, values: Values) -> None:
        if isinstance(values.graph, Tensor):
            self.rechecked.append(values.graph)
        else:
            self.cut = self.cut or values.graph == "cut"

    def forget(self, id: int) -> None:
        self.calls = [(i[i != id], Y[torch.as_tensor(i != id)]) for i, Y in self.calls]
        self.constant = [ids[ids != id] for ids in self.constant]

    def attached(self, done: np.ndarray, Y: Tensor) -> Tensor:
        """The values ``Y`` of the trials ``done``, with the graphs that there are."""
        if not self.calls:
            return Y
        rows = np.searchsorted(done, np.concatenate([ids for ids, _ in self.calls]))
        live = torch.cat([values.to(Y.device) for _, values in self.calls])
        return Y.index_copy(0, torch.as_tensor(rows, device=Y.device), live)

    def guarded(self, result: Result, done: np.ndarray, Y: Tensor) -> Result:
        """``result``, from the ``attached`` values, with every gap in its gradient refused."""
        known = np.concatenate([done[:0], *self.constant, *(ids for ids, _ in self.calls)])
        if np.isin(done, known).all():
            return _refusing(result, [Y], _SPREAD, mean=False)
        unseen = [Y.new_zeros((), requires_grad=True)] if self.cut else []
        return _refusing(result, [Y, *self.rechecked, *unseen], _NO_GRAPH)
