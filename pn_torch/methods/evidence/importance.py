"""Weighted points that stand for a measure and crowd where a cheap function is large.

Every measure is the image of a standard normal vector under ``from_unit``. The points come from
a Gaussian mixture in that space, so they need no density and always lie on the support.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky
from pn_torch.measures.base import BATCHES, Measure, batch_error, unit_points
from pn_torch.measures.bijected import Bijected
from pn_torch.measures.composite import Product
from pn_torch.measures.empirical import Empirical, choose, resampled
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.scores import normal_inputs, scored, tail_mass
from pn_torch.tensors import EPS

_STAGE_SIZE, _ELITE, _MAX_STAGES, _COMPONENTS, _COARSE = 1024, 64, 40, 8, 2048

# Clipping loses under this many nats once the mixture fits, and over this many if it never does.
_SETTLED, _ADRIFT = 0.7, 5.0

# Quantiles are too coarse beyond this normal score. Past this share there, an integral is unknown.
_FARTHEST, _MOST_LOST = 7.8, 0.02


class Particles(NamedTuple):
    """A quadrature rule: the integral of f is about sum_i w_i f(x_i).

    Attributes:
        X: ``N x d`` points, in ``BATCHES`` independent parts unless the rule is exact.
        log_weights: The ``N`` logarithms of the weights.
        beyond: Flags the points that stand for a tail farther out than float64 quantiles or the
            search reach. ``None`` if the points are those of an empirical measure.
        exact: Whether the rule is the measure itself.
    """

    X: Tensor
    log_weights: Tensor
    beyond: Tensor | None = None
    exact: bool = False

    def error(self, shares: Tensor) -> Tensor:
        """The variance of an integral's relative error, from the points' ``N`` shares of it."""
        if self.exact:
            return shares.new_zeros(())
        parts = torch.stack([part.sum() for part in shares.tensor_split(BATCHES)])
        lost = shares.new_zeros(()) if self.beyond is None else shares[self.beyond].sum()
        spread = 2 * batch_error(BATCHES * parts, 0).square().sum()  # twice, as weights are skewed
        return spread + torch.where(lost < _MOST_LOST, lost.square(), torch.inf)

    def coarse(self, weights: Tensor) -> Empirical:
        """A rule with few enough points for double sums, which stands for ``N`` signed weights."""
        if len(weights) <= _COARSE:
            return weighted(self.X, weights)
        if self.beyond is None:
            rows, weights = resampled(weights, _COARSE)
            return weighted(self.X[rows], weights)
        # The start of a Sobol sequence is far more even than a resample.
        return weighted(self.X[:_COARSE], weights[:_COARSE] * len(weights) / _COARSE)


class _Proposal(NamedTuple):
    """A mixture of ``K`` Gaussians, by ``K`` shares, ``K x k`` means and ``K x k x k`` roots."""

    shares: Tensor
    means: Tensor
    roots: Tensor

    def log_joint(self, G: Tensor) -> Tensor:
        """``K x N`` logarithms of share times density, less the constant of a standard normal."""
        whitened = self.roots.inverse() @ (G.mT - self.means.unsqueeze(-1))
        constants = self.shares.log() - self.roots.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return constants.unsqueeze(-1) - whitened.square().sum(-2) / 2

    def draw(self, U: Tensor) -> tuple[Tensor, Tensor]:
        """Draws from ``N x (k + 1)`` uniform points, and their log weights as standard normals."""
        chosen, noise = choose(self.shares, U[:, 0]), torch.special.ndtri(U[:, 1:])
        G = self.means[chosen] + (self.roots[chosen] * noise.unsqueeze(-2)).sum(-1)
        return G, -G.square().sum(-1) / 2 - self.log_joint(G).logsumexp(0) - math.log(len(G))


def concentrate(
    measure: Measure,
    log_f: Callable[[Tensor], Tensor],
    size: int = 4096,
    seed: int = 0,
    near: Tensor | None = None,
    stages: int = _MAX_STAGES,
) -> Particles:
    """A rule of ``size`` points that suits the integrals of exp(``log_f``), however peaked.

    Each stage fits a mixture to the last stage's points. Clipping their largest weights makes
    the stages close in on a peak gradually.

    Args:
        measure: What is integrated against. A ``Bijected`` part stands for its distribution.
        log_f: Maps ``N x d`` points to ``N x F`` logarithms. The ``F`` functions share the points.
        size: A multiple of ``BATCHES``.
        seed: Fixes the points.
        near: Points around which to start, such as the best nodes.
        stages: The most stages, if it can start there.
    """
    if isinstance(measure, Empirical):
        return Particles(measure.points, measure.weights.log(), None, not measure.sampling_error)

    def uniform(count: int, index: int) -> Tensor:
        return unit_points(count, k + 1, seed * (BATCHES + 1) + index, "sobol").to(measure.device)

    k, settled = measure.unit_dim, 0
    U = uniform(_STAGE_SIZE, BATCHES)
    start = _around(measure, near)
    if start is None:
        start = _Proposal(U.new_ones(1), U.new_zeros(1, k), torch.eye(k).to(U)[None])
        stages = _MAX_STAGES
    center, proposal = start.means[0], _defended(start)
    for _ in range(stages):
        G, log_weights = proposal.draw(U)
        X, _, ratios = _from_normal(measure, G)
        logs = ((log_weights + ratios).unsqueeze(-1) + log_f(X)).clamp_min(-1e300)
        clipped = logs.minimum(logs.topk(_ELITE, dim=0).values[-1])
        weights, lost = clipped.softmax(0).mean(-1), logs.logsumexp(0) - clipped.logsumexp(0)
        step, center = weights @ G - center, weights @ G
        settled += bool(lost.max() < _SETTLED)
        # On a slope the mixture would shrink before it arrives, unless it is stretched along it.
        proposal = _defended(_fitted(G, weights, step * (not settled)))
        if settled == 2:
            break
    G, log_weights = proposal.draw(torch.cat([uniform(size // BATCHES, i) for i in range(BATCHES)]))
    X, beyond, ratios = _from_normal(measure, G)
    log_weights = log_weights + ratios + (G.new_ones(()) * measure.mass).log()
    return Particles(X, log_weights, beyond | (lost > _ADRIFT).any())


def _around(measure: Measure, near: Tensor | None) -> _Proposal | None:
    """A Gaussian around the points, if they are enough and have normal scores."""
    chart = scored(measure.normalized())
    normal = normal_inputs(chart)
    if near is None or len(near) <= measure.unit_dim or normal.sum() != measure.unit_dim:
        return None
    G = chart.standardize(near)[:, normal]
    root = cholesky(torch.atleast_2d(G.mT.cov()), tries=MAX_TRIES, noise=1e-24)
    return _Proposal(G.new_ones(1), G.mean(0, keepdim=True), root[None])


def weighted(X: Tensor, weights: Tensor) -> Empirical:
    """The measure sum_i w_i delta(x_i), for weights of any sign and sum."""
    return Empirical(X).reweighted(slice(None), weights)


def _from_normal(measure: Measure, G: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draws from standard normal ones, flags for any that fall short, and their log weights."""
    zeros = torch.zeros_like(G[:, 0])
    if isinstance(measure, Gaussian):
        return measure.unstandardize(G), zeros.bool(), zeros
    if isinstance(measure, Bijected):
        return measure.unstandardize(G), zeros.bool(), measure.log_ratio(G)
    if isinstance(measure, Product):
        columns = G.split([factor.unit_dim for factor in measure.factors], dim=-1)
        X, beyond, ratios = zip(*map(_from_normal, measure.factors, columns))
        return torch.cat(X, dim=-1), torch.stack(beyond).any(0), torch.stack(ratios).sum(0)
    U = tail_mass(-G).clamp(EPS, 1 - EPS)
    return measure.from_unit(U), (G.abs() > _FARTHEST).any(-1), zeros


def _fitted(G: Tensor, weights: Tensor, stretch: Tensor) -> _Proposal:
    """A few steps of expectation-maximisation, with covariances shrunk towards their average."""
    rows, weights = resampled(weights, 512)
    G, identity = G[rows], torch.eye(G.shape[-1]).to(G)
    seeds = G[choose(weights, (torch.arange(_COMPONENTS).to(G) + 0.5) / _COMPONENTS)]
    belonging = torch.eye(_COMPONENTS).to(G)[:, (G - seeds[:, None]).norm(dim=-1).argmin(0)]
    pull = (G.shape[-1] + 1) * weights.square().sum()
    for _ in range(4):
        joint = belonging * weights + 1e-12 * weights
        shares = joint.sum(-1)
        means = joint @ G / shares.unsqueeze(-1)
        deviations = G - means.unsqueeze(-2)
        scatter = (deviations * joint.unsqueeze(-1)).mT @ deviations
        average = scatter.sum(0) + (1e-10 * scatter.sum(0).trace() + 1e-26) * identity
        covariances = (scatter + pull * average) / (shares + pull)[:, None, None]
        proposal = _Proposal(shares, means, torch.linalg.cholesky(covariances))
        belonging = proposal.log_joint(G).softmax(0)
    return proposal._replace(roots=torch.linalg.cholesky(covariances + stretch.outer(stretch)))


def _defended(core: _Proposal) -> _Proposal:
    """``core`` with wider copies and the standard normal, which keep the weights bounded."""
    shares, means, roots = core
    return _Proposal(
        torch.cat([0.7 * shares, 0.25 * shares, shares.new_tensor([0.05])]),
        torch.cat([means, means, torch.zeros_like(means[:1])]),
        torch.cat([1.1 * roots, 2 * roots, torch.eye(means.shape[-1]).to(roots)[None]]),
    )
