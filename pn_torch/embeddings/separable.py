"""Kernels that are products of 1-D factors, and the general 1-D rule."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pn_torch.embeddings.pair import Method, Pair, by_linearity
from pn_torch.embeddings.registry import plain_values, rule
from pn_torch.measures import Gaussian, Measure, NoExactRule, Uniform
from pn_torch.tensors import join, product_of, sum_of

# A factor that needs more panels than this is discretised.
_MAX_PANELS = 512

# The most 1-D rules that are held in memory at a time.
_RULES_AT_ONCE = 512

FactorRule = Callable[[Any, int], "list[Factor] | None"]
_FACTORS: dict[type, FactorRule] = {}


class Factor(ABC):
    """One input's factor k(x, y) of a kernel. Its parameters are ``[batch] x 1 x 1``.

    :meth:`value` and :meth:`scales` are enough for the general rule: composite Gauss-Legendre
    quadrature, split at y = x and at the measure's knots. Closed forms override the rest.
    """

    #: Whether k is smooth across y = x.
    smooth = False

    @abstractmethod
    def value(self, x: Tensor, y: Tensor) -> Tensor:
        """k(x, y), elementwise."""

    @abstractmethod
    def scales(self) -> tuple[float, float]:
        """A width that 16 Gauss nodes resolve, and the distance beyond which k is negligible."""

    def derivative(self, x: Tensor, y: Tensor, p: int, q: int) -> Tensor:
        """d^p/dx^p d^q/dy^q k(x, y), elementwise."""
        if not (p or q):
            return self.value(x, y)
        if not self.smooth:
            raise NoExactRule(f"{type(self).__name__} has no exact rule for derivatives.")
        # Autograd is exact for a smooth formula, once each entry has inputs of its own.
        plain = self.value(x, y)
        with torch.enable_grad():
            shift = torch.zeros(2, *plain.shape, dtype=x.dtype, device=x.device, requires_grad=True)
            value = self.value(x + shift[0], y + shift[1])
            for side in [0] * p + [1] * q:
                (slope,) = torch.autograd.grad(value.sum(), shift, create_graph=True)
                value = slope[side] + 0 * value  # keeps a graph where the slope is constant
        return value if plain.requires_grad else value.detach()

    def mean(self, x: Tensor, p: int, measure: Measure, pair: Pair) -> Tensor:
        """E d^p/dx^p k(x, t) over t, for ``[batch] x n x 1`` points."""
        pair.methods.add(Method.LINE_RULE)

        def rule_at(x: Tensor) -> Tensor:
            nodes, weights = measure.rule(self.cuts(x, measure))
            return (self.derivative(x, nodes, p, 0) * weights).sum(-1, keepdim=True)

        # A rule has about a thousand nodes for each point and each member of the kernel's batch.
        probe = self.value(x[..., :1, :], x[..., :1, :])
        first, *others = x.split(max(1, _RULES_AT_ONCE // max(probe.numel(), 1)), dim=-2)
        if others and probe.requires_grad:
            rule_at = partial(checkpoint, rule_at, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([rule_at(part) for part in (first, *others)], -2)

    def variance(self, first: Measure, second: Measure, pair: Pair) -> Tensor:
        """E k(s, t) over s from ``first`` and t from ``second``, ``[batch] x 1 x 1``."""
        pair.methods.add(Method.LINE_RULE)
        # The inner mean is smooth, except within the kernel's reach of the ends of the support.
        knots = second.knots().detach()
        ends = self.cuts(knots[[0, -1], None], first).flatten()
        nodes, weights = first.rule(torch.cat([knots, ends]).unique())
        keep = (weights > 0).nonzero()[: 1 if pair.probe else None, 0]
        return sum_of(
            weights[None, rows] @ self.mean(nodes[rows, None], 0, second, pair)
            for rows in keep.split(256)
        )

    def cuts(self, x: Tensor, measure: Measure) -> Tensor:
        """Where to split the rule for each of the points ``x``."""
        (width, reach), x = self.scales(), x.detach()
        lower, upper = measure.knots()[[0, -1]].tolist()
        panels = math.ceil(min(2 * reach, upper - lower) / width / 2) * 2
        if panels > _MAX_PANELS:
            raise NoExactRule("The kernel varies too fast over the measure for the 1-D rule.")
        steps = torch.linspace(-1, 1, panels + 1, dtype=x.dtype, device=x.device)
        if 2 * reach < upper - lower:
            return x + reach * steps
        grid = (lower + upper + (upper - lower) * steps) / 2
        return grid if self.smooth else torch.cat([grid.expand(*x.shape[:-1], -1), x], dim=-1)

    def __call__(self, pair: Pair) -> Tensor:
        a, b = pair.a, pair.b
        if a.measure and b.measure:
            return self.variance(a.measure, b.measure, pair)
        if a.measure:
            return self(pair.swapped()).mT
        if b.measure:
            return self.mean(a.X, a.order[0], b.measure, pair)
        return self.derivative(a.X, b.X.mT, a.order[0], b.order[0])

    @staticmethod
    def joint(factors: Sequence[Any], pair: Pair) -> Tensor:
        """The rule for several inputs that a measure couples."""
        raise NoExactRule("The measure is not a product over the kernel's factors.")


class Stationary(Factor):
    """A factor phi((x - y) / unit) with closed forms on intervals and Gaussians.

    Interval integrals come from the antiderivatives of the even function phi.
    """

    unit: Tensor

    @abstractmethod
    def profile(self, tau: Tensor, order: int) -> Tensor:
        """The derivative ``order`` of phi."""

    @abstractmethod
    def ratio(self, tau: Tensor, order: int) -> Tensor:
        """The derivative ``order`` of phi, over phi. It needs no exponential."""

    @abstractmethod
    def head(self, r: Tensor) -> Tensor:
        """The integral of phi over [0, r], for r >= 0."""

    @abstractmethod
    def tail(self, r: Tensor) -> Tensor:
        """The integral of phi over [r, inf), for r >= 0."""

    @abstractmethod
    def moment(self, r: Tensor) -> Tensor:
        """The integral of s phi(s) over [0, r], for r >= 0."""

    @abstractmethod
    def blurred(self, tau: Tensor, stddev: Tensor, order: int) -> Tensor:
        """E phi^(order)(t) for t ~ N(tau, stddev^2)."""

    def check_order(self, order: int) -> None:
        """Refuse a derivative that sample paths do not have."""

    @staticmethod
    def fuse(factors: Sequence[Any]) -> Stationary | None:
        """One factor with a unit per input, if ``factors`` differ in nothing else."""
        forms = [(type(factor), vars(factor) | {"unit": None}) for factor in factors]
        if not all(
            isinstance(f, Stationary) and form == forms[0] for f, form in zip(factors, forms)
        ):
            return None
        fused = copy.copy(factors[0])
        fused.unit = join([factor.unit for factor in factors], dim=-1)
        return fused

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return self.profile((x - y) / self.unit, 0)

    def derivative(self, x: Tensor, y: Tensor, p: int, q: int) -> Tensor:
        self.check_order(max(p, q))
        value = self.profile((x - y) / self.unit, p + q)
        return value * ((-1) ** q / self.unit ** (p + q)) if p + q else value

    def mean(self, x: Tensor, p: int, measure: Measure, pair: Pair) -> Tensor:
        self.check_order(p)
        unit = self.unit
        if isinstance(measure, Gaussian):
            return self.blurred((x - measure.mean) / unit, measure.stddev / unit, p) / unit**p
        if not isinstance(measure, Uniform):
            return super().mean(x, p, measure, pair)
        tau = torch.stack([(x - measure.lower) / unit, (x - measure.upper) / unit])
        if p:
            ends = self.profile(tau, p - 1) / unit**p
        else:
            # The sign is one-sided at 0, which keeps the gradient right at an end.
            sign = torch.where(tau < 0, -1.0, 1.0)
            r = sign * tau
            # Far outside, both heads round to their limit, and the tails keep the digits.
            far = (tau[0] < -1) | (tau[1] > 1)
            ends = sign * torch.where(far, -self.tail(r), self.head(r))
        return (ends[1] - ends[0]) * (unit / (measure.lower - measure.upper))

    def variance(self, first: Measure, second: Measure, pair: Pair) -> Tensor:
        unit = self.unit
        if isinstance(first, Gaussian) and isinstance(second, Gaussian):
            stddev = torch.hypot(first.stddev, second.stddev)
            return self.blurred((first.mean - second.mean) / unit, stddev / unit, 0)
        if not (isinstance(first, Uniform) and isinstance(second, Uniform)):
            return super().variance(first, second, pair)
        r = (first.bounds - second.bounds.mT).abs() / unit
        corners = (self.moment(r) - r * self.head(r)).diff(dim=-1).diff(dim=-2)
        return (
            corners * (unit / (first.upper - first.lower)) * (unit / (second.upper - second.lower))
        )


class FactorProduct(Factor):
    """Several factors of the same input, as in a locally periodic kernel."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.factors, self.smooth = factors, all(factor.smooth for factor in factors)

    def value(self, x: Tensor, y: Tensor) -> Tensor:
        return product_of(factor.value(x, y) for factor in self.factors)

    def derivative(self, x: Tensor, y: Tensor, p: int, q: int) -> Tensor:
        first, *others = self.factors
        rest = FactorProduct(others) if len(others) > 1 else others[0]
        return sum_of(
            math.comb(p, i)
            * math.comb(q, j)
            * first.derivative(x, y, i, j)
            * rest.derivative(x, y, p - i, q - j)
            for i in range(p + 1)
            for j in range(q + 1)
        )

    def scales(self) -> tuple[float, float]:
        widths, reaches = zip(*(factor.scales() for factor in self.factors))
        return 1 / sum(1 / width for width in widths), min(reaches)


def separable(kernel_type: type) -> Callable[[FactorRule], FactorRule]:
    """Register ``function(kernel, d)``, which lists the kernel's ``d`` factors (or gives ``None``).

    The kernel then has exact embeddings against every product measure.
    """

    def register(function: FactorRule) -> FactorRule:
        _FACTORS[kernel_type] = function
        rule(kernel_type)(_product)
        return function

    return register


def _product(kernel: Kernel, pair: Pair) -> Tensor:
    factors = _FACTORS[type(kernel)](kernel, pair.dim)
    return plain_values(kernel, pair) if factors is None else multiply(factors, pair)


def factors_of(kernel: Kernel, dim: int) -> list[Factor]:
    """The 1-D factors of ``kernel.forward`` on ``dim`` inputs."""
    factors = _FACTORS[type(kernel)](kernel, dim) if type(kernel) in _FACTORS else None
    if factors is None:
        raise NoExactRule(f"{type(kernel).__name__} does not factor over its inputs.")
    return factors


def multiply(factors: Sequence[Factor], pair: Pair) -> Tensor:
    """The covariance under a product of factors, one group of independent inputs at a time."""
    if len(factors) == 1:
        return factors[0](pair)
    groups = pair.groups()
    if len(groups) == 1:
        alike = len({type(factor) for factor in factors}) == 1
        return (factors[0] if alike else Factor).joint(factors, pair)
    if pair.b.is_value and pair.a.measure:
        return multiply(factors, pair.swapped()).mT
    measure = pair.b.measure
    whole = len(groups) == pair.dim and pair.b.dims == tuple(range(pair.dim))
    elementwise = whole and pair.a.is_value and isinstance(measure, Uniform | Gaussian)
    if elementwise and measure and (fused := Stationary.fuse(factors)):
        return fused.mean(pair.a.X, 0, measure, pair).prod(-1, keepdim=True)
    parts = (
        by_linearity(partial(multiply, [factors[i] for i in group]), pair.select(group))
        for group in groups
    )
    return math.prod(parts, start=next(parts))


def differentiate(kernel: Kernel, pair: Pair) -> Tensor:
    """Derivatives at points, under a kernel whose factors are :class:`Stationary`.

    Each is the kernel's value times one ratio per differentiated input. The terms of an operator
    share both, so a Laplacian or a gradient costs little more than the values.
    """
    factors, value, ratio = pair.shared(kernel, _ratios)
    for i, (p, q) in enumerate(zip(pair.a.order, pair.b.order)):
        if p or q:
            factors[i].check_order(max(p, q))
            value = value * ratio(i, p + q)
    return -value if sum(pair.b.order) % 2 else value


def _ratios(kernel: Kernel, pair: Pair) -> tuple[Any, Tensor, Callable[[int, int], Tensor]]:
    factors: Any = factors_of(kernel, pair.dim)
    x, y = pair.a.X, pair.b.X
    taus = [(x[..., i, None] - y[..., None, :, i]) / f.unit for i, f in enumerate(factors)]
    first, *rest = (factor.profile(tau, 0) for factor, tau in zip(factors, taus))

    @cache
    def ratio(i: int, order: int) -> Tensor:
        return factors[i].ratio(taus[i], order) * factors[i].unit ** -order

    return factors, math.prod(rest, start=first), ratio


def per_input(parameter: Tensor, dim: int) -> tuple[Tensor, ...]:
    """A ``[batch] x 1 x (1 or d)`` parameter as ``d`` float64 tensors ``[batch] x 1 x 1``."""
    return parameter.double().expand(*parameter.shape[:-1], dim).split(1, dim=-1)
