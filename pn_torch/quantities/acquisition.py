"""The Bayes risk and BPN of a quantity, as a BoTorch acquisition function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.acquisition.greedy import rank_one_greedy
from pn_torch.design.criteria.forecast import Forecast
from pn_torch.functionals import Evaluation
from pn_torch.inference.calibrated import Calibrated
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.result import Result
from pn_torch.kernels.matern import decay
from pn_torch.models.base import FrozenModel
from pn_torch.models.names import read_points
from pn_torch.quantities.base import (
    Quantity,
    Target,
    as_quantities,
    checked_inputs,
    integral_behind,
)
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.output import DESIGN, Output
from pn_torch.quantities.transformed import Transformed
from pn_torch.tensors import EPS, TINY, ArrayLike

CRITERIA = ("bayes_risk", "bpn")

# A Gauss rule on (0, 1) for Owen's T function.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)

# A point further from the level than this many standard deviations counts as only so far, less
# steeply, so that a search still has a slope where nothing is in doubt.
_SURE = 6.0


def wrong_side(scores: Tensor, explained: Tensor, bpn: bool) -> Tensor:
    """The chance that a normal value will be put on the wrong side of a level.

    With u = ``scores`` standard deviations to the level, of whose variance the share r =
    ``explained`` will be learnt, it is 2 T(u, tan arccos sqrt(r)) for the future mean, and
    4 T(u, tan(arccos(r) / 2)) for a future draw. Owen's T(u, tan a) is the integral of
    exp(-u^2 / (2 cos^2 t)) / (2 pi) over t in (0, a).
    """
    explained = explained.clamp(EPS, 1 - 8 * EPS)
    angle = explained.acos() / 2 if bpn else explained.sqrt().acos()
    squares = scores.square()
    total = sum(
        w * decay(squares / (angle * ((x + 1) / 2)).cos().square(), 0.5)
        for x, w in zip(_NODES, _WEIGHTS)
    )
    return total * angle * ((2 if bpn else 1) / (2 * math.pi))


class Sources(dict[tuple[Any, int], Output]):
    """What nodes may aim at, by a transform or ``None`` and an output, made on first use."""

    def __init__(self, posterior: Posterior, X: Tensor, Y: Tensor, inputs: Inputs) -> None:
        self.posterior, self.X, self.Y, self.inputs = posterior, X, Y, inputs

    def __missing__(self, key: tuple[Any, int]) -> Output:
        transform, j = key
        whole = Transformed(self.posterior, transform, self.Y) if transform else self.posterior
        self[key] = Output(whole, self.X, self.inputs, j, DESIGN)
        return self[key]


class TargetRisk(DesignAcquisition):
    """The criterion for one quantity of one output.

    Attributes:
        points: The ``N x d`` points on which the quantity turns, which are good candidates too.
    """

    def __init__(self, target: Target, bpn: bool, X_pending: ArrayLike = None) -> None:
        output, self.bpn, self.weights = target.output, bpn, target.weights
        self.scores, self.is_trace = target.scores, target.scores is None
        if self.scores is not None:
            self.scores = self.scores.minimum(_SURE + (self.scores / _SURE).log1p())
        self.points = output.inputs.points(target.points)
        process = Calibrated(output.posterior, 0, output.X, output.noise)
        super().__init__(FrozenModel(process), Evaluation(self.points), X_pending=X_pending)

    def _root(self) -> Tensor | None:
        return self.weights.mT if self.is_trace else None

    def _draws_held(self) -> int:
        return 32  # the posterior's parts, and the Gauss rule

    def suggestions(self, count: int, seed: int) -> Tensor:
        return self.points[np.random.default_rng(seed).integers(len(self.points), size=count)]

    def _misplaced(self, variances: Tensor) -> Tensor:
        """The mass on the wrong side of the level, once ``... x N`` variances are left."""
        assert self.scores is not None
        explained = 1 - variances / self._present.variances.clamp_min(TINY)
        return wrong_side(self.scores, explained, self.bpn) @ self.weights + TINY

    def _log_criterion(self, forecast: Forecast) -> Tensor:
        if self.is_trace:
            return ((1 + self.bpn) * forecast.variances.sum(-1)).log().unsqueeze(0)
        return self._misplaced(forecast.variances).log().unsqueeze(0)

    def greedy(self, pool: Tensor, n: int) -> Tensor:
        """The best ``n`` of ``N x d`` candidates, one at a time."""
        worth = None if self.is_trace else lambda left: 1 / self._misplaced(left)
        return rank_one_greedy(self, pool, n, worth)


class qQuantityRisk(AcquisitionFunction):
    """The expected loss in a quantity after observing the function at ``X``.

    For a probability or a quantile, the loss is the mass of the inputs that are put on the wrong
    side of the level, which bounds the error of either. For any other quantity it is the squared
    error, to first order in the function; BPN is then twice the Bayes risk.

    ``acqf(X)`` is -log(criterion after ``X`` and ``X_pending``). For several quantities or outputs
    the criterion is the geometric mean of theirs, so their units play no part.

    Args:
        result: The result so far, from ``integrate``, ``integrate_data``, ``propagate`` or a study.
        quantity: One of :mod:`pn_torch.quantities`, or a list of them.
        criterion: ``"bayes_risk"`` judges the best answer, and ``"bpn"`` a draw from the posterior.
        X_pending: ``n x d`` points whose values are on their way.

    Example:
        >>> X = torch.tensor([-2.0, -1.0, 0.0, 0.3, 0.7, 2.5], dtype=torch.float64)
        >>> result = pn.integrate_data(X, X + (2 * X).sin() / 4, pn.Gaussian(0, 1))
        >>> acqf = pn.qQuantityRisk(result, pn.quantities.Probability(above=1.5))
        >>> acqf([[[-1.5]], [[0.1]], [[1.5]]]).argmax().item()
        2
    """

    _log = True

    @any_grad_mode
    def __init__(
        self,
        result: Result,
        quantity: Quantity | Sequence[Quantity],
        criterion: str = "bayes_risk",
        X_pending: ArrayLike = None,
    ) -> None:
        if criterion not in CRITERIA:
            raise ValueError(f"criterion must be one of {CRITERIA}, but is {criterion!r}.")
        integral, quantities = integral_behind(result), as_quantities(quantity)
        inputs = checked_inputs(integral.measure, quantities)
        super().__init__(integral.model)
        self.measure = integral.measure
        with torch.no_grad():
            outputs = Sources(integral.posterior, integral.X, integral.Y, inputs)
            for i, own in enumerate(quantities):
                if own.of_runs:
                    raise ValueError("qQuantityRisk cannot aim at Failure(), but propagate can.")
                for j in range(1 if own.transform else len(integral.posterior.signed)):
                    if (output := outputs[own.transform, j]).varies:
                        risk = TargetRisk(own.target(output), criterion == "bpn")
                        self.add_module(f"quantity_{i}_of_{j}", risk)
        if not self._terms:
            raise ValueError("The values so far are too few or all equal, so no node is better.")
        self.X_pending = X_pending

    @property
    def _terms(self) -> list[Any]:
        return [child for child in self.children() if isinstance(child, TargetRisk)]

    @property
    def X_pending(self) -> Tensor | None:
        """``n x d`` points that count as observed, though their values are not yet known."""
        return self._terms[0].X_pending

    @X_pending.setter
    def X_pending(self, X: ArrayLike) -> None:
        X = None if X is None else self.measure.check_points(X, "X_pending")
        for term in self._terms:
            term.X_pending = X

    def set_X_pending(self, X_pending: ArrayLike = None) -> None:
        """Set :attr:`X_pending`."""
        self.X_pending = X_pending

    def forward(self, X: ArrayLike) -> Tensor:
        """The ``batch`` values of ``batch x q x d`` candidates. Larger is better."""
        X = read_points(self.model, X)
        return torch.stack([term(X) for term in self._terms]).mean(0)

    def criterion(self, X: ArrayLike) -> Tensor:
        """The ``[batch]`` criterion after ``[batch] x q x d`` points. Smaller is better."""
        X = read_points(self.model, X)
        return torch.stack([term.criterion(X).log() for term in self._terms]).mean(0).exp()
