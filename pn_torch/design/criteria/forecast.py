"""What an experiment will leave unknown about a Gaussian target, before its values are seen."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Conditioned, Observation
from pn_torch.gp.process import ROUNDING_FLOOR, Marginal, Process
from pn_torch.gp.solvers.cholesky import MAX_TRIES, check_size, cholesky, solve_triangular
from pn_torch.gp.solvers.dense import Projection
from pn_torch.losses import weigh
from pn_torch.tensors import EPS, TINY, join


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

    @cached_property
    def log_det(self) -> Tensor:
        """``[batch]``, the log determinant of the covariance."""
        values = (self.principal[0].square() / self.scale.unsqueeze(-2)).sum(-1)
        return (values.log() + self.scale.log()).sum(-1)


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

    @cached_property
    def _whitened(self) -> tuple[Tensor, Tensor]:
        """W, what is explained of the whitened target, and the Cholesky factor of I - W W^T."""
        share = self.projection.explained @ self.belief.principal[1]
        eye = torch.eye(share.shape[-2]).to(share)
        return share, cholesky(eye - share @ share.mT, eye.diagonal(), tries=MAX_TRIES)

    def log_det(self) -> Tensor:
        """``[batch]``, the log determinant of :attr:`covariance`.

        The determinant lemma gives the change. It costs O(t^2 q), and stays smooth where the
        present covariance is singular to rounding, as that of a grid of values often is.
        """
        if self.belief.scale.shape[-1] == 1:
            return self.variances[..., 0].log()
        share, rest = self._whitened
        total = self.belief.log_det + 2 * rest.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        if self.projection.unknown.shape[-2]:
            added = self.projection.unknown @ self.belief.principal[1]
            both = join([added.mT, solve_triangular(rest, share @ added.mT)], dim=-2)
            eye = torch.eye(both.shape[-1]).to(both)
            total = total + torch.linalg.slogdet(eye + both.mT @ both).logabsdet
        return total

    @property
    def error_dim(self) -> int:
        """The number of standard normal variables that :meth:`errors` takes."""
        return sum(self.projection.unknown.shape[-2:])

    def errors(self, normal: Tensor) -> Tensor:
        """``[batch] x S x t`` draws of the target less its future mean, from ``S x error_dim``.

        Draws from the present covariance get a low-rank correction (the square-root update of
        Kalman filtering). That costs O(S t q) for ``q`` observations, and is smooth in the nodes.
        """
        (share, rest), (explained, unknown) = self._whitened, self.projection
        extra, own = normal.split(list(unknown.shape[-2:]), dim=-1)
        eye = torch.eye(share.shape[-2]).to(share)
        correction = own @ share.mT @ solve_triangular(eye + rest, explained, transposed=True)
        errors = own @ self.belief.principal[0] - correction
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
        root = join([forecast.projection.explained for forecast in forecasts], dim=-2)
        # Fewer variables make quasi-random draws more even.
        tall = root.shape[-2] > root.shape[-1]
        return cholesky(root.mT @ root, self.belief.scale).mT if tall else root
