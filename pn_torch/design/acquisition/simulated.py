"""A criterion of a simulated problem as an acquisition function."""

from __future__ import annotations

import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from pn_torch.design.acquisition.base import LOG_INFINITY
from pn_torch.design.criteria.estimate import Estimate
from pn_torch.design.criteria.problem import Utility
from pn_torch.design.criteria.simulated import SimulatedProblem
from pn_torch.tensors import TINY, ArrayLike, as_points, join


class qSimulated(AcquisitionFunction):
    """A criterion of a :class:`~pn_torch.SimulatedProblem` whose experiments are ``q x d`` points.

    ``acqf(X)`` is -log(criterion). A negative criterion, such as minus the information gain, gives
    its log magnitude plus a constant instead, so that larger is always better.

    Args:
        problem: The problem. Its likelihood gets ``X`` followed by ``X_pending``, for any q.
        criterion: ``"bpn"``, ``"bayes_risk"``, ``"information_gain"`` or a utility u(e, x, y).
        X_pending: ``n x d`` points that are part of every experiment.

    Example:
        >>> def decay(rate, times):
        ...     return torch.distributions.Normal((-rate * times.T).exp(), 0.1)
        >>> acqf = pn.qSimulated(pn.SimulatedProblem(pn.Uniform(0.5, 1.5), decay))
        >>> acqf([[[0.1]], [[1.0]], [[5.0]]]).argmax().item()
        1
    """

    _log = True
    is_analytic = False

    def __init__(
        self,
        problem: SimulatedProblem,
        criterion: str | Utility = "bpn",
        X_pending: ArrayLike = None,
    ) -> None:
        super().__init__(model=None)
        self.problem, self._which = problem, criterion
        self.set_X_pending(X_pending)

    def set_X_pending(self, X_pending: ArrayLike = None) -> None:
        """Add ``n x d`` points to every experiment."""
        self.X_pending = None if X_pending is None else as_points(X_pending).detach()

    def estimate(self, X: ArrayLike) -> Estimate:
        """:meth:`criterion` with its Monte Carlo standard error."""
        X = as_points(X)
        X = X if self.X_pending is None else join([X, self.X_pending.to(X)], dim=-2)
        experiments = X.unsqueeze(0).flatten(end_dim=-3)
        values = [self.problem.criterion(e, self._which).replicates for e in experiments]
        return Estimate(torch.stack(values, dim=-1).reshape(-1, *X.shape[:-2]))

    def criterion(self, X: ArrayLike) -> Tensor:
        """The ``[batch]`` criterion of ``[batch] x q x d`` points. Smaller is better."""
        return self.estimate(X).mean

    def forward(self, X: ArrayLike) -> Tensor:
        """The ``batch`` values of ``batch x q x d`` candidates. Larger is better."""
        X = as_points(X)
        X = X if X.ndim > 2 else X.unsqueeze(0)
        criterion = self.criterion(X)
        size = criterion.abs().clamp_min(TINY).log()
        return torch.where(criterion < 0, LOG_INFINITY + size, -size) + 0 * X.sum((-2, -1))
