"""Coordinates for a distribution of several inputs that has a density, such as a Dirichlet."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor

from pn_torch.measures.base import Measure
from pn_torch.measures.composite import product
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.scores import factors_of
from pn_torch.measures.torch_law import draws

# The density's integral is checked with so many points, of a normal that is so much wider.
_CHECKED, _WIDER = 4096, 1.3


class Bijected(Measure):
    """The law of T(y), for the bijection T onto a distribution's support and a normal y.

    That normal has the mean and the covariance of the distribution's own y. The distribution is
    this measure times exp(:meth:`log_ratio`). The standard coordinates are the whitened y, and
    then a zero for each constraint.

    Args:
        distribution: A float64 distribution with an event shape, which takes any point.
        points: ``N x d`` draws from it.
    """

    def __init__(self, distribution: Any, points: Tensor) -> None:
        self.distribution, self.dim = distribution, points.shape[-1]
        self._bounds = torch.stack([points.amin(0), points.amax(0)])
        Y = self._free(points)
        Y = Y[Y.isfinite().all(-1)]
        self.mean, self.root = Y.mean(0), torch.linalg.cholesky(torch.atleast_2d(Y.mT.cov()))

    @property
    def bounds(self) -> Tensor:
        return self._bounds

    @property
    def unit_dim(self) -> int:
        return len(self.mean)

    @property
    def _transform(self) -> Any:
        support = self.distribution.support
        if isinstance(support, type(td.constraints.positive_definite)):
            return _Covariance(self.distribution.event_shape[-1])
        return td.biject_to(support)

    def _events(self, X: Tensor) -> Tensor:
        return X.unflatten(-1, self.distribution.event_shape)

    def _free(self, X: Tensor) -> Tensor:
        return self._transform.inv(self._events(X)).flatten(X.ndim - 1)

    def _shaped(self, Z: Tensor) -> Tensor:
        shape = self._transform.inverse_shape(self.distribution.event_shape)
        return (self.mean + Z[..., : self.unit_dim] @ self.root.mT).unflatten(-1, shape)

    def standard(self) -> Measure:
        return Gaussian.centered((torch.arange(self.dim) < self.unit_dim).to(self.mean))

    def standardize(self, X: Tensor) -> Tensor:
        Z = (self._free(X).nan_to_num(0, 700, -700) - self.mean) @ self.root.inverse().mT
        return torch.nn.functional.pad(Z, (0, self.dim - self.unit_dim))

    def unstandardize(self, Z: Tensor) -> Tensor:
        return self._transform(self._shaped(Z)).reshape(*Z.shape[:-1], self.dim)

    def from_unit(self, U: Tensor) -> Tensor:
        return self.unstandardize(torch.special.ndtri(U))

    def log_density(self, X: Tensor) -> Tensor:
        """That of the distribution at ``n x d`` points, which is -inf off its support."""
        inside = self.distribution.support.check(self._events(X)).unsqueeze(-1).flatten(1).all(-1)
        safe = X.where(inside.unsqueeze(-1), self.unstandardize(torch.zeros_like(X[:1])))
        logs = self.distribution.log_prob(self._events(safe))
        return logs.where(inside & (logs < math.inf), -math.inf)

    def log_ratio(self, Z: Tensor) -> Tensor:
        """The log of the distribution's density over this measure's, at ``n`` coordinates."""
        transform, Y, k = self._transform, self._shaped(Z), self.unit_dim
        events = transform(Y)
        slope = transform.log_abs_det_jacobian(Y, events).unsqueeze(-1).flatten(1).sum(-1)
        normal = -(Z[:, :k].square().sum(-1) + k * math.log(2 * math.pi)) / 2
        logs = self.log_density(events.flatten(1)) + slope - normal
        return logs.nan_to_num(-math.inf, -math.inf, -math.inf) + self.root.diagonal().log().sum()


class _Covariance(td.Transform):
    """L L^T, from the lower triangle of L with the logarithm of its diagonal. Torch has none."""

    domain, codomain = td.constraints.real_vector, td.constraints.positive_definite
    bijective = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, (self.rows, self.columns) = size, torch.tril_indices(size, size).tolist()
        self.diagonal = [i * (i + 3) // 2 for i in range(size)]

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], len(self.rows))

    def _call(self, y: Tensor) -> Tensor:
        L = y.new_zeros(*y.shape[:-1], self.size, self.size)
        L[..., self.rows, self.columns] = y
        L = L.tril(-1) + y[..., self.diagonal].exp().diag_embed()
        return (L @ L.mT + (L @ L.mT).mT) / 2

    def _inverse(self, x: Tensor) -> Tensor:
        L = torch.linalg.cholesky_ex(x)[0]
        logs = L.diagonal(dim1=-2, dim2=-1).log().diag_embed()
        return (L.tril(-1) + logs)[..., self.rows, self.columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        powers = self.size + 1 - torch.arange(self.size).to(x)
        return x[..., self.diagonal] @ powers + self.size * math.log(2)


def law_behind(measure: Measure) -> Any:
    """The torch distribution whose fixed draws ``measure`` is, if it has not been changed since."""
    law = vars(measure).get("law") if type(measure) is Empirical else None
    if law is None or not isinstance(measure, Empirical) or not measure.sampling_error:
        return None
    own, weights = draws(law).to(measure.device), measure.weights
    same = own.shape == measure.points.shape and (weights == weights[0]).all()
    return law if same and own.allclose(measure.points) else None


def with_coordinates(measure: Measure) -> Measure:
    """``measure`` with a :class:`Bijected` for each factor that is draws from a known density."""
    factors = factors_of(measure)
    parts = [_bijected(factor) or factor for factor in factors]
    return measure if parts == factors else product(parts).named(measure.names)


@torch.no_grad()
def _bijected(measure: Any) -> Measure | None:
    if (law := law_behind(measure)) is None:
        return None
    try:
        new = Bijected(law, measure.points.detach())
        Z = _WIDER * new.standard().sample(_CHECKED, 0, "sobol")
        logs = new.log_ratio(Z) - (1 - _WIDER**-2) * Z.square().sum(-1) / 2
    except (NotImplementedError, RuntimeError, ValueError):  # as for counts, or with no log_prob
        return None
    # A density may lack its constant, or be that of other coordinates. Its draws then serve.
    masses = logs.exp() * _WIDER**new.unit_dim
    gap = (masses.mean() - 1).abs()
    return new if gap < min(0.02 + 5 * masses.std() / _CHECKED**0.5, 0.7) else None
