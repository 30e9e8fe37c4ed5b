"""What an experiment will leave unknown about a Gaussian target, before its values are seen."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.losses import weigh
from pn_torch.models.conditioned import Conditioned, Observation
from pn_torch.models.process import ROUNDING_FLOOR, Marginal, Process
from pn_torch.solvers.cholesky import check_size, cholesky, solve_triangular
from pn_torch.solvers.dense import Projection
from pn_torch.tensors import EPS, TINY


class Belief:
    """The present distribution of a target times ``root``, cached for many experiments.

    Args:
        process: The process.
        target: The target's marginal under it.
        root: The weights of a loss, as in :class:`~pn_torch.losses.ErrorLoss`.
        planned: The forecast of the pending observations, on which ``process`` is conditioned.
    """

    def __init__(
        self,
        process: Process,
        target: Marginal,
        root: Tensor | None,
        planned: Forecast | None = None,
    ) -> None:
        self.process, self.target, self.root, self.planned = process, target, root, planned

    def planning(self, observation: Observation) -> Belief:
        """The belief once ``observation`` is made, whatever its values."""
        forecast = Forecast(self, observation)
        return Belief(forecast.process, forecast.marginal, self.root, forecast)

    @cached_property
    def unchanged(self) -> Forecast:
        """The forecast of an experiment that observes nothing."""
        nowhere = self.scale.new_zeros(0, self.process.dim)
        return Forecast(self, Observation(Evaluation(nowhere)))

    @cached_property
    def scale(self) -> Tensor:
        """``[batch] x t`` variances before any data, to which rounding is relative."""
        squares = None if self.root is None else self.root.square()
        return weigh(self.target.prior_variance.unsqueeze(-2), squares).squeeze(-2) + TINY / EPS

    @cached_property
    def variances(self) -> Tensor:
        """``[batch] x t``."""
        if self.root is not None and self.root.ndim == 2:
            return self.covariance.diagonal(dim1=-2, dim2=-1)
        return weigh(weigh(self.target.cross(None), self.root), self.root)

    @cached_property
    def covariance(self) -> Tensor:
        """``[batch] x t x t``."""
        check_size(self.target.prior_variance.shape[-1])
        return weigh(weigh(self.target.cross(self.target), self.root).mT, self.root)

    @cached_property
    def principal(self) -> tuple[Tensor, Tensor]:
        """A root R^T R of the covariance and its inverse, the largest components first.

        Quasi-random points are most even in their first coordinates, which this order uses.
        """
        unit = self.scale.sqrt().unsqueeze(-1)
        values, vectors = torch.linalg.eigh(self.covariance / unit / unit.mT)
        rounding = ROUNDING_FLOOR * values.shape[-1] - 2 * values[..., :1].clamp_max(0)
        spread, vectors = (values + rounding).flip(-1).sqrt().unsqueeze(-2), vectors.flip(-1)
        return (unit * vectors * spread).mT, vectors / spread / unit


class Forecast:
    """A belief's covariance after an observation: a Schur complement, free of the values.

    Where an unknown mean stays undetermined, the true variance is infinite. The attributes are
    then finite stand-ins that can still rank experiments, and :attr:`improper` says so.
    """

    def __init__(self, belief: Belief, observation: Observation) -> None:
        self.belief = belief
        self.process = Conditioned(belief.process, observation)
        self.marginal = self.process.update(belief.target)

    @cached_property
    def projection(self) -> Projection:
        """What the observation explains of the weighted target."""
        return Projection(*(weigh(part, self.belief.root) for part in self.marginal.projection))

    @cached_property
    def _open(self) -> Tensor:
        """``[batch] x p x t`` loadings on the coefficients that are still unknown."""
        basis, root = self.marginal.basis.mT, self.belief.root
        if root is None:
            return basis
        loadings = weigh(basis, root)  # a contrast can cancel the unknown mean
        return loadings * (loadings.abs() > 1e-9 * weigh(basis.abs(), root.abs()))

    @property
    def improper(self) -> Tensor:
        """``[batch]`` flags for a target whose variance stays infinite."""
        return (self._open != 0).any(-1).any(-1)

    @cached_property
    def variances(self) -> Tensor:
        """``[batch] x t``, no smaller than rounding allows."""
        scale = self.belief.scale
        variances = self.belief.variances - self.projection.reduction()
        if self._open.shape[-2]:
            variances = variances + scale * self._open.square().sum(-2)
        return torch.maximum(variances, ROUNDING_FLOOR * scale)

    @cached_property
    def covariance(self) -> Tensor:
        """``[batch] x t x t``, with :attr:`variances` on its diagonal."""
        covariance = self.belief.covariance - self.projection.reduction(self.projection)
        diagonal = torch.eye(covariance.shape[-1], dtype=torch.bool, device=covariance.device)
        return torch.where(diagonal, self.variances.unsqueeze(-1), covariance)

    def log_det(self) -> Tensor:
        """``[batch]``, the log determinant of :attr:`covariance`."""
        if self.variances.shape[-1] == 1:
            return self.variances[..., 0].log()
        factor = cholesky(self.covariance, self.belief.scale, tries=18)
        return 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    @property
    def error_dim(self) -> int:
        """The number of standard normal variables that :meth:`errors` takes."""
        return sum(self.projection.unknown.shape[-2:])

    def errors(self, normal: Tensor) -> Tensor:
        """``[batch] x S x t`` draws of the target less its future mean, from ``S x error_dim``.

        Draws from the present covariance get a low-rank correction (the square-root update of
        Kalman filtering). That costs O(S t q) for ``q`` observations, and is smooth in the nodes.
        """
        (root, inverse), (explained, unknown) = self.belief.principal, self.projection
        extra, own = normal.split(list(unknown.shape[-2:]), dim=-1)
        share = explained @ inverse
        eye = torch.eye(share.shape[-2]).to(share)
        rest = cholesky(eye - share @ share.mT, eye.diagonal(), tries=18)
        correction = own @ share.mT @ solve_triangular(eye + rest, explained, transposed=True)
        errors = own @ root - correction
        return errors + extra @ unknown if unknown.shape[-2] else errors

    @cached_property
    def shifts(self) -> Tensor:
        """``[batch] x k x t``: a root of the covariance of the target's future mean."""
        forecasts = [self] if self.belief.planned is None else [self.belief.planned, self]
        if any(f.improper.any() or f.projection.unknown.any() for f in forecasts):
            raise ValueError(
                "This loss or transform needs the target's distribution, but the data do not "
                "determine the unknown mean. Add observations, or give the model a mean_module "
                "such as ZeroMean()."
            )
        batch = self.projection.explained.shape[:-2]
        return torch.cat([f.projection.explained.expand(*batch, -1, -1) for f in forecasts], -2)
