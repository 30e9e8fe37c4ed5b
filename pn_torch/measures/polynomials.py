"""The orthonormal polynomials of a measure with independent inputs.

Each input's follow b_{k+1} p_{k+1} = (x - a_k) p_k - b_k p_{k-1}, whose coefficients are known or
come from Stieltjes' procedure. Source: Gautschi (2004), *Orthogonal Polynomials*, Section 2.2.3.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

from pn_torch.measures.base import Measure, NoExactRule, panel_rule
from pn_torch.measures.box import Uniform
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.empirical import Empirical
from pn_torch.measures.gaussian import Gaussian
from pn_torch.tensors import Array, on_host

#: The largest degree in one input.
MAX_DEGREE = 100

# A density's rule ends at this normal score.
_FARTHEST = 13

# A degree counts while the rule holds less than so much of its moment past this share of its end.
_NEGLIGIBLE, _OUTER = 1e-10, 0.95

# Once b is less than this share of a finite support's width, rounding rules the next polynomial.
_RESOLVED = 1e-3


@cache
def _gauss(normal: bool) -> tuple[Array, Array]:
    return (special.roots_hermitenorm if normal else special.roots_legendre)(MAX_DEGREE)


def fine_rule(line: Measure) -> tuple[Array, Array]:
    """Points and weights that integrate polynomials against a measure of one input."""
    if isinstance(line, Uniform):
        (lower, upper), (x, weights) = line.bounds[:, 0].tolist(), _gauss(False)
        x = (lower + upper) / 2 + (upper - lower) / 2 * x
    elif isinstance(line, Gaussian):
        x, weights = _gauss(True)
        x = line.mean.item() + line.covariance.item() ** 0.5 * x
    elif isinstance(line, Empirical):
        x, weights = on_host(line.points[:, 0]), on_host(line.weights)
    elif isinstance(line, Continuous):
        x, weights = map(on_host, _with_tails(line))
    else:
        raise NoExactRule(f"{type(line).__name__} has no rule for polynomials.")
    return x, weights / weights.sum()


def _with_tails(line: Continuous) -> tuple[Tensor, Tensor]:
    """A density's own rule, whose end panels go on in normal scores wherever its support does."""
    knots = line.knots()
    panels = [part.view(len(knots) - 1, -1) for part in line.rule(knots[:0])]
    pairs = list(zip(*panels))
    for end, inner, side in ((0, knots[1], -1), (-1, knots[-2], 1)):
        if math.isinf(line.support[end]):
            first = side * line.standardize(inner.reshape(1, 1)).item()
            z, widths = panel_rule(torch.linspace(first, _FARTHEST, 7, dtype=knots.dtype).to(knots))
            density = (-z * z / 2).exp() / math.sqrt(2 * math.pi)
            pairs[end] = line.unstandardize(side * z.unsqueeze(-1))[:, 0], widths * density
    x, weights = map(torch.cat, zip(*pairs))
    return x, weights


class Polynomials:
    """Those of each of the ``d`` inputs of a probability measure.

    Stieltjes' procedure stops at the degree ``most``.

    Attributes:
        lines: The inputs' own measures.
        degrees: The ``d`` largest degrees that have a finite mean, and are not 0 on the support.

    Raises:
        NoExactRule: If the inputs depend on each other, or one has no rule.
    """

    def __init__(self, measure: Measure, most: int = MAX_DEGREE) -> None:
        self.lines = inputs_of(measure)
        a, b, degrees = zip(*(_recurrence(line, most) for line in self.lines))
        self._a, self._b = (measure.bounds.new_tensor(np.array(c)).mT for c in (a, b))
        self.degrees = np.array(degrees)

    def stable_degrees(self) -> Array:
        """The ``d`` degrees up to which rounding leaves them orthogonal on a finite support."""
        widths = [np.ptp(on_host(line.bounds)) * isinstance(line, Empirical) for line in self.lines]
        stable = np.cumprod(on_host(self._b[1:]) >= _RESOLVED * np.array(widths), 0).sum(0)
        return np.minimum(stable, self.degrees)

    def upwards(
        self, X: Tensor, degree: int, m: int = 0, lower: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Their ``m``-th derivatives at ``... x d`` points by degree, given the ``lower`` ones."""
        own = [zeros := torch.zeros_like(X), zeros + (m == 0)]
        for k, (a, b, next_b) in enumerate(zip(self._a[:degree], self._b, self._b[1:])):
            step = ((X - a) * own[-1]).addcmul_(b, own[-2], value=-1)
            own.append((step.add_(lower[k], alpha=m) if m else step).div_(next_b))
        return own[1:]

    def table(self, X: Tensor, degree: int, order: tuple[int, ...] = ()) -> Tensor:
        """``... x d x (degree + 1)`` values at ``... x d`` points, or derivatives of this order."""
        table = torch.stack(own := self.upwards(X, degree), -1)
        for m in range(1, max(order, default=0) + 1):
            whole = torch.stack(own := self.upwards(X, degree, m, own), -1)
            table = whole.where(X.new_tensor(order).unsqueeze(-1) == m, table)
        return table

    def means(self, i: int, line: Measure, degree: int) -> Tensor:
        """The ``degree + 1`` integrals of those of input ``i`` against a measure."""
        if line.matches(self.lines[i]):
            return torch.eye(1, degree + 1).to(self._a)[0]
        x, weights = map(self._a.new_tensor, fine_rule(line))
        return weights @ self.table(x.unsqueeze(-1).expand(-1, len(self.lines)), degree)[:, i]


def inputs_of(measure: Measure) -> list[Measure]:
    """The measure of each input, if they are independent."""
    if len(measure.blocks()) < measure.dim:
        raise NoExactRule("Inputs that depend on each other have no product of polynomials.")
    return [measure.marginal([i]) for i in range(measure.dim)]


def _recurrence(line: Measure, most: int) -> tuple[Array, Array, int]:
    """The coefficients a and b, and the largest degree for which they hold."""
    k = np.arange(MAX_DEGREE + 1.0)
    if isinstance(line, Uniform):  # Legendre's
        lower, upper = line.bounds[:, 0].tolist()
        b = (upper - lower) / 2 * k / np.abs(4 * k * k - 1) ** 0.5
        return 0 * k + (lower + upper) / 2, b + (b == 0), MAX_DEGREE * (upper > lower)
    if isinstance(line, Gaussian):  # Hermite's
        b = (k * line.covariance.item()) ** 0.5
        return 0 * k + line.mean.item(), b + (b == 0), MAX_DEGREE * bool(b.any())
    x, weights = fine_rule(line)
    a, b = np.zeros(MAX_DEGREE + 1), np.ones(MAX_DEGREE + 1)
    center, degree = weights @ x, min(most, len(np.unique(x[weights > 0])) - 1)
    if isinstance(line, Continuous):
        logs = np.log(np.abs(x - center) + 1e-300) * np.arange(1, degree + 1)[:, None] + np.log(
            weights + 1e-300
        )
        # Where the support goes on, the rule stops at the last score that can be computed.
        ends = [x.min(), x.max()]
        inner = line.unstandardize(line.standardize(line.bounds.new_tensor(ends)[:, None]) * _OUTER)
        beyond = np.isinf(line.support)[:, None] & ((x - on_host(inner)) * [[-1], [1]] >= 0)
        shares = special.softmax(logs, 1) @ beyond.any(0)
        degree = int(np.cumprod(shares < _NEGLIGIBLE).sum())
    before, p = 0 * x, weights**0.5
    for j in range(degree):
        a[j] = center + (p * p) @ (x - center)
        before, p = p, (x - a[j]) * p - b[j] * before
        b[j + 1] = np.sqrt(p @ p)
        p = p / b[j + 1]
    return a, b, degree
