"""The inputs of a GP for a peak."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from pn_torch.measures import Measure
from pn_torch.methods.evidence.depth import Frame
from pn_torch.methods.evidence.symmetry import Symmetry
from pn_torch.methods.evidence.trend import Trend, fit_trend
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.tensors import map_tensors


class _Recent:
    """The last few answers of a function. A kernel asks again and again for the same points."""

    def __init__(self) -> None:
        self._known: list[tuple[Tensor, Tensor]] = []

    def __call__(self, function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        # A comparison would wait for a GPU, and a tensor from inference mode cannot join a graph.
        if torch.is_grad_enabled() or X.device.type != "cpu":
            return function(X)
        known = self._known
        found = next((p for p in known if p[0].shape == X.shape and p[0].equal(X)), None)
        found = found or (X.clone(), function(X))
        self._known = [found, *(pair for pair in known if pair is not found)][:3]
        return found[1]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Recent, ()


class Chart:
    """Maps points to the prior's standard coordinates that vary, and then any trend's features.

    Args:
        measure: The prior. Without it, points stay as they are.
        symmetry: Folds the points first.
    """

    def __init__(self, measure: Measure | None, symmetry: Symmetry | None) -> None:
        self.measure = measure and map_tensors(measure.normalized(), Tensor.detach)
        self.symmetry, self._standard, self._whole = symmetry, _Recent(), _Recent()
        self.trend: Trend | None = None
        if self.measure is not None:
            spreads = self.measure.standardize(self.measure.sample(256, 0, "sobol")).std(0)
            self._varies = (spreads > 1e-12).nonzero()[:, 0].tolist() or [0]

    def fold(self, X: Tensor) -> Tensor:
        return X if self.symmetry is None else self.symmetry.fold(X)

    def standard(self, X: Tensor) -> Tensor:
        """The coordinates without the features."""
        if (measure := self.measure) is None:
            return X
        measure = measure if measure.device == X.device else measure.to(X.device)
        return self._standard(lambda X: measure.standardize(self.fold(X))[..., self._varies], X)

    def __call__(self, X: Tensor) -> Tensor:
        if (trend := self.trend) is None:
            return self.standard(X)
        Z = self.standard(X)
        return self._whole(lambda X: torch.cat([Z, trend(Z, self.fold(X))], -1), X)

    def fitted(self, X: Tensor, depth: Tensor, frame: Frame, steps: int) -> Chart:
        """The same with the trend of ``n`` depths, if there is a prior."""
        if self.measure is None:
            return self
        new, positive = copy.copy(self), self.measure.bounds[0] >= 0
        thorough, new._whole = steps > TUNING.one_start, _Recent()
        new.trend = fit_trend(self.standard(X), self.fold(X), positive, depth, frame, thorough)
        return new
