"""The RBF kernel exp(-r^2 / 2) on boxes, Gaussians and the sphere."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from gpytorch.kernels import RBFKernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import rule
from pn_torch.embeddings.separable import (
    Factor,
    Stationary,
    differentiate,
    multiply,
    per_input,
    separable,
)
from pn_torch.functionals import Atom
from pn_torch.kernels.distance import coordinates, squared_distance
from pn_torch.kernels.matern import decay
from pn_torch.measures import Gaussian, Measure, NoExactRule, UniformSphere

_HALF_INTEGRAL = math.sqrt(math.pi / 2)

# A batch of lengthscales whose reach is this many of its narrowest panels gets graded ones.
_MANY_SCALES = 30


class RBFFactor(Stationary):
    """exp(-tau^2 / 2), whose derivatives are Hermite polynomials times itself."""

    smooth = True

    def __init__(self, lengthscale: Tensor) -> None:
        self.unit = lengthscale

    def scales(self) -> tuple[float, float]:
        return 3 * self.unit.min().item(), 10 * self.unit.max().item()

    def cuts(self, x: Tensor, measure: Measure) -> Tensor:
        width, reach = self.scales()
        if reach < _MANY_SCALES * width:
            return super().cuts(x, measure)
        # Panels that triple in width away from x resolve the kernel at every scale at once.
        x = x.detach()
        farthest = (x - measure.knots()[[0, -1]].detach()).abs().max().item()
        count = math.ceil(math.log(max(min(reach, farthest) / width, 1), 3)) + 1
        steps = width * 3.0 ** torch.arange(count).to(x)
        return x + torch.cat([-steps, 0 * steps[:1], steps])

    def profile(self, tau: Tensor, order: int) -> Tensor:
        value = (-0.5 * tau * tau).exp()
        return value * self.ratio(tau, order) if order else value

    def ratio(self, tau: Tensor, order: int) -> Tensor:
        before: Any = 1.0
        current = slope = -tau
        for k in range(1, order):
            before, current = current, slope * current - k * before
        return current

    def head(self, r: Tensor) -> Tensor:
        return _HALF_INTEGRAL * torch.erf(r / math.sqrt(2))

    def tail(self, r: Tensor) -> Tensor:
        return _HALF_INTEGRAL * torch.erfc(r / math.sqrt(2))

    def moment(self, r: Tensor) -> Tensor:
        return -torch.expm1(-0.5 * r * r)

    def blurred(self, tau: Tensor, stddev: Tensor, order: int) -> Tensor:
        width = (1 + stddev * stddev).sqrt()
        return self.profile(tau / width, order) / width ** (order + 1)

    @staticmethod
    def joint(factors: Sequence[RBFFactor], pair: Pair) -> Tensor:
        lengthscale = torch.cat([factor.unit for factor in factors], dim=-1)
        if all(isinstance(atom.measure, Gaussian | None) for atom in (pair.a, pair.b)):
            return _correlated_gaussians(lengthscale, pair)
        return _on_sphere(lengthscale, pair)


def _correlated_gaussians(lengthscale: Tensor, pair: Pair) -> Tensor:
    """det(S)^(-1/2) exp(-t^T S^-1 t / 2) with S = I + cov_a + cov_b, and its derivatives.

    Everything is in lengthscales, and t is the difference of the means. A point is a Gaussian
    without spread.
    """
    eye = torch.eye(pair.dim).to(lengthscale)

    def mean_and_covariance(atom: Atom) -> tuple[Tensor, Tensor]:
        if not isinstance(atom.measure, Gaussian):
            return atom.X, 0 * eye
        inputs = eye[list(atom.dims)]
        mean = atom.X * (1 - inputs.sum(0)) + atom.measure.mean @ inputs
        return mean, inputs.mT @ atom.measure.covariance @ inputs

    (mean_a, covariance_a), (mean_b, covariance_b) = map(mean_and_covariance, (pair.a, pair.b))
    root = torch.linalg.cholesky(eye + (covariance_a + covariance_b) / lengthscale / lengthscale.mT)
    whiten = torch.linalg.solve_triangular(root, eye, upper=False) / lengthscale
    origin = _origin(mean_b)
    a, b = (mean_a - origin) @ whiten.mT, (mean_b - origin) @ whiten.mT
    log_det = root.diagonal(dim1=-2, dim2=-1).log().sum(-1)[..., None, None]
    value = (-0.5 * squared_distance(a, b, 1.0, diag=False) - log_det).exp()
    precision = whiten.mT @ whiten

    @cache
    def derivative(inputs: tuple[int, ...]) -> Tensor:
        """The recurrence of the multivariate Hermite polynomials."""
        if not inputs:
            return value
        i, rest = inputs[0], inputs[1:]
        total = ((b @ whiten[..., [i]]).mT - a @ whiten[..., [i]]) * derivative(rest)
        for k, j in enumerate(rest):
            total = total - precision[..., i, j, None, None] * derivative(rest[:k] + rest[k + 1 :])
        return total

    orders = [p + q for p, q in zip(pair.a.order, pair.b.order)]
    inputs = tuple(i for i, order in enumerate(orders) for _ in range(order))
    return (-1) ** sum(pair.b.order) * derivative(inputs)


def radius_of(atom: Atom) -> Tensor:
    """``[batch] x n x 1`` distances from the origin, for points or the unit sphere in R^3."""
    if atom.is_value:
        return atom.X.norm(dim=-1, keepdim=True)
    if isinstance(atom.measure, UniformSphere) and atom.dim == atom.measure.dim == 3:
        return torch.ones_like(atom.X[..., :1])
    raise NoExactRule("The kernel has no exact rule for these coupled inputs.")


def _on_sphere(lengthscale: Tensor, pair: Pair) -> Tensor:
    """exp(-(r - s)^2 / 2 l^2) (1 - exp(-u)) / u, with u = 2 r s / l^2 for the radii r and s."""
    r, s, unit = radius_of(pair.a), radius_of(pair.b).mT, lengthscale[..., :1]
    if (lengthscale != unit).any():
        raise NoExactRule("On the sphere, only a kernel with one lengthscale has an exact rule.")
    # A symmetric function of the lengthscales gives each its share of the gradient.
    unit = lengthscale.mean(-1, keepdim=True)
    u = (2 * r * s / unit**2).clamp_min(1e-100)
    return (-0.5 * ((r - s) / unit) ** 2).exp() * -torch.expm1(-u) / u


def _origin(X: Tensor) -> Tensor | float:
    """The point nearest to 0 in the box around ``X``. Subtracting it costs none of them digits."""
    if not X.numel():
        return 0.0
    lower, upper = X.detach().flatten(end_dim=-2).aminmax(dim=0)
    return lower.relu() - (-upper).relu()


class _Gram(torch.autograd.Function):
    """exp(-|a - b|^2 / 2), whose gradient takes one n x m temporary, not several per input."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        columns = coordinates(a, b, diag=False)
        gram = torch.sub(*next(columns)).square_()
        tau = torch.empty_like(gram)
        for x, y in columns:
            gram.addcmul_(torch.sub(x, y, out=tau), tau)
        ctx.save_for_backward(a, b, gram := decay(gram, 0.5))
        return gram

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, gram = ctx.saved_tensors
        weights = gram * gradient
        sides = zip(ctx.needs_input_grad, [(weights, a, b), (weights.mT, b, a)])
        return tuple(w @ y - w.sum(-1, True) * x if needed else None for needed, (w, x, y) in sides)


def rbf(lengthscale: Tensor, pair: Pair) -> Tensor:
    """The covariance under an RBF kernel with a ``[batch] x 1 x (1 or d)`` lengthscale."""
    if pair.is_value:
        origin = _origin(pair.b.X)
        return _Gram.apply(*((atom.X - origin) / lengthscale.double() for atom in (pair.a, pair.b)))
    return multiply([RBFFactor(unit) for unit in per_input(lengthscale, pair.dim)], pair)


@separable(RBFKernel)
def _factors(kernel: RBFKernel, dim: int) -> list[Factor]:
    return [RBFFactor(unit) for unit in per_input(kernel.lengthscale, dim)]


@rule(RBFKernel)
def _rbf(kernel: RBFKernel, pair: Pair) -> Tensor:
    if pair.is_pointwise and not pair.is_value:
        return differentiate(kernel, pair)
    return rbf(kernel.lengthscale, pair)
