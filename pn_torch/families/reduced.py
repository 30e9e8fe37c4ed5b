"""What families share whose functions depend mostly on a few learnt coordinates t(z).

    k(z, z') = F(t, t') (1 + a R(z, z')) + b R(z, z') + c E(z, z'),
    F = prod_j (1 - w + w Matérn(t_j - t'_j)).

F spans sums and products of functions of one coordinate. The remainder has an RBF kernel R and an
exponential one E, both radial with a lengthscale for each input.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from scipy.special import expit
from torch import Tensor

from pn_torch.families.base import LOG_NOISE, Family
from pn_torch.families.gram import Profile
from pn_torch.families.setting import Setting
from pn_torch.functionals import Functional
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import Gram
from pn_torch.inference.rules import is_pool
from pn_torch.kernels.matern import decay, matern
from pn_torch.tensors import TINY, Array, on_host

#: The values of nu that are tried.
SMOOTHNESS = (0.5, 1.5, 2.5, math.inf)

# The prior medians of log a, log b, log c and the logit of w, and their standard deviations.
_MEDIANS, _WIDTHS = (-4.0, -3.0, -5.0, 0.0), (6.0, 6.0, 6.0, 2.0)

# The prior standard deviation of the log of the factor on each coordinate.
_RATE_WIDTH = 1.0

# That logarithm changes by about this much from one smoothness to the next.
_RATE_STEP = 0.7

# A smaller squared distance is rounding, which a square root would magnify.
_ROUNDING = 1e-12

# The least log c, and the most that a log lengthscale exceeds its median.
_LEAST_ROUGH, _LONGEST = -23.0, 3.0

# The nodes that each parameter of the coordinates needs.
_NODES_PER_PARAMETER = 1.4


def most_parameters(nodes: float) -> float:
    """The most parameters of the coordinates that so many nodes can fix."""
    return (nodes - 8) / _NODES_PER_PARAMETER


class ReducedKernel(Kernel):
    """That kernel.

    Args:
        nu: The smoothness along the coordinates.
        reduce: Maps ``... x d`` points to their ``... x r`` coordinates.
        lengthscale: The remainder's ``d``.
        sizes: a, b, c and w.
    """

    is_level = True

    def __init__(
        self, nu: float, reduce: Callable[[Tensor], Tensor], lengthscale: Tensor, sizes: Tensor
    ) -> None:
        super().__init__()
        self.nu, self.reduce, self.units, self.sizes = nu, reduce, lengthscale, sizes

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        (a, b, c, w), left, right = self.sizes, x1 / self.units, x2 / self.units
        t1, t2 = self.reduce(x1), self.reduce(x2)
        if diag or x1.shape[-2] == x2.shape[-2] == 1:
            squares = (left - right).square().sum(-1, keepdim=not diag)
        else:
            squares = (-2 * left @ right.mT).add_(left.square().sum(-1, keepdim=True))
            squares.add_(right.square().sum(-1).unsqueeze(-2))
        squares = squares.sub_(_ROUNDING).clamp_min(TINY**0.25)
        smooth = decay(squares, 0.5)
        total = (a * smooth).add_(1)
        for s, t in zip(t1.unbind(-1), t2.unbind(-1)):
            gaps = s - t if diag else s.unsqueeze(-1) - t.unsqueeze(-2)
            if math.isinf(self.nu):
                factor = decay(gaps * gaps, 0.5)
            else:
                factor = matern(self.nu, gaps.abs() * math.sqrt(2 * self.nu))
            total = total * (factor if t1.shape[-1] == 1 else (w * factor).add_(1 - w))
        return total.addcmul(b, smooth).addcmul_(c, decay(squares * squares.rsqrt()))


class Reduced(Family):
    """The extra parameters are a, b, c, w, a log factor on each coordinate, and its own ones.

    Attributes:
        rank: The number of coordinates.
        size: The parameters of each.
        span: The range of one such parameter, as a standard deviation.
    """

    optional = True
    has_embeddings = False
    optimism = 4.0  # a search over so many parameters also picks among their modes
    rank = 1
    span = math.e**0.5

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def reduce(self, own: Tensor, Z: Tensor) -> Tensor:
        """``... x rank`` coordinates of standardised points, for ``rank x size`` parameters."""

    @abstractmethod
    def jacobian(self, own: Array, Z: Array) -> tuple[Array, Array]:
        """One coordinate at ``n x d`` such points, and its ``n x size`` derivatives."""

    @staticmethod
    def may_reduce(setting: Setting, parameters: int) -> bool:
        """Whether the table can fix so many parameters."""
        enough = parameters <= most_parameters(len(setting.X))
        # On a plateau, some direction or some narrow peak passes through any few other values.
        enough &= _NODES_PER_PARAMETER * parameters <= setting.informative
        measure = setting.charts.measure
        applies = setting.may_sum and setting.only_values and measure.dim > 1
        return enough and applies and not (setting.on_sphere or is_pool(measure))

    def is_underdetermined(self, values: float) -> bool:
        return self.rank * self.size > most_parameters(values)

    def extra_root(self) -> Tensor:
        widths = [*_WIDTHS, *[_RATE_WIDTH] * self.rank, *[self.span] * (self.rank * self.size)]
        return self.lengthscale.new_tensor(widths).diag()

    @cached_property
    def flat(self) -> slice:  # type: ignore[override]
        first = len(self.lengthscale) + len(_WIDTHS) + self.rank
        return slice(first, first + self.rank * self.size)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """E stays above the solver's jitter, which would else explain errors that no band has."""
        lower, upper = (torch.zeros_like(self.root[0]) + end for end in Family.bounds)
        d = len(self.lengthscale)
        lower[d + 2], upper[:d] = _LEAST_ROUGH - _MEDIANS[2], _LONGEST
        return lower, upper

    def parts(self, theta: Any) -> tuple[Any, Any, Any, Any]:
        """Of a tensor or an array: the log lengthscales, the four sizes, the factors, the rest."""
        d, flat = len(self.lengthscale), self.flat
        rates = theta[flat.start - self.rank : flat.start]
        return theta[:d], theta[d : d + len(_WIDTHS)], rates, theta[flat].reshape(self.rank, -1)

    def coordinates(self, X: Tensor) -> Tensor:
        center, spread = self.chart.moments
        return (self.chart(X) - center) / spread

    def kernel(self, theta: Tensor) -> Kernel:
        ratios, sizes, rates, own = self.parts(theta)
        sizes = sizes + sizes.new_tensor(_MEDIANS)
        sizes = torch.cat([sizes[:3].exp(), sizes[3:].sigmoid()])
        reduce = partial(_scaled, self, own, rates.exp())
        return ReducedKernel(self.nu, reduce, self.units * ratios.exp(), sizes)

    @cached_property
    def units(self) -> Tensor:
        """The prior medians of the remainder's lengthscales, in standard deviations."""
        return self.lengthscale / self.chart.moments[1]

    def gram(self, observed: Functional) -> Callable[[Array], Gram]:
        return partial(_Gram, self, on_host(observed.blocks[0][0].atom.X), on_host(self.units))

    def assembled(self, near: tuple[ProcessFamily, Tensor] | None, guesses: Tensor) -> Tensor:
        """A theta for each of ``S`` guesses of the factors and the rest, with the noise ``near``.

        A family that extends another also starts from its remainder.
        """
        other, theta = near or (None, None)
        first = guesses.new_zeros(len(self.lengthscale) + len(_WIDTHS))
        noise = guesses.new_zeros(int(self.setting.learn_noise))
        if isinstance(other, Family) and theta is not None:
            noise = other.split(theta[: len(other.root)])[2]
            first = theta[: len(first)] if self.extends else first
        return torch.stack([torch.cat([first, guess, noise]) for guess in guesses])

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        if best is None or best[0].kind != self.kind:
            return self.assembled(best, self.guesses(best))
        start, rates = best[1][: len(self.root)].clone(), self.flat.start - self.rank
        start[rates : self.flat.start] += _RATE_STEP * (1 if self.nu > best[0].nu else -1)
        return start.unsqueeze(0)

    @abstractmethod
    def guesses(self, near: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        """``S`` rows of log factors and own parameters, given a family of another kind."""


def _scaled(family: Reduced, own: Tensor, rates: Tensor, Z: Tensor) -> Tensor:
    return family.reduce(own, Z) * rates


class _Gram(Gram):
    """No derivative is formed as a matrix, so all of them cost a few products of matrices.

    For D = dK/dt and a coordinate's derivatives J, dK = D_ij (J_i - J_j). For G = dK/d(squared
    distance), the log lengthscale of input l gives dK = -2 G_ij (z_il - z_jl)^2.
    """

    is_closed = True

    def __init__(self, family: Reduced, Z: Array, units: Array, theta: Array) -> None:
        ratios, sizes, rates, own = family.parts(theta)
        sizes, self.nu = sizes + _MEDIANS, family.nu
        self.a, self.b = np.exp(sizes[:2])
        self.w = expit(sizes[3]) if family.rank > 1 else 1.0
        self.Z = Z / (units * np.exp(ratios))
        # A new array of a few hundred rows costs as much as its arithmetic, so they are reused.
        logs = self.Z @ self.Z.T.copy()
        halves = logs.diagonal() / 2 - _ROUNDING / 4
        logs -= halves[:, None] + halves
        self.smooth = np.exp(np.minimum(logs, 0, out=logs))
        self.distances = np.sqrt(np.multiply(logs, -2, out=logs), out=logs)
        self.rough = np.exp(sizes[2] - self.distances)
        self.coordinates, factors = [], []
        scale = math.sqrt(2 * self.nu)
        for rate, parameters in zip(np.exp(rates), own):
            t, slopes = (rate * each for each in family.jacobian(parameters, Z))
            gaps = t[:, None] - t
            r, unit = (np.square(gaps), 0.5) if self.nu == math.inf else (abs(gaps), scale)
            profile = Profile(self.nu, np.multiply(r, unit, out=r))
            factor, weighted = profile.values(), None
            if family.rank > 1:
                weighted = np.multiply(factor, self.w, out=factor)
                factor = weighted + (1 - self.w + TINY)
            self.coordinates.append((t, slopes, gaps, profile, weighted, factor))
            factors.append(factor)
        self.along = math.prod(factors[1:], start=factors[0])
        self.mixed, self.remainder = self.smooth * self.along, self.b * self.smooth
        self.mixed *= self.a
        #: The part of K that changes with the coordinates.
        self.main = self.along + self.mixed
        self.matrix = self.main + self.remainder
        self.matrix += self.rough
        self.noise = np.exp(LOG_NOISE + theta[family.flat.stop :])
        self.matrix.ravel()[:: len(Z) + 1] += self.noise.sum()

    def gradient(self, weights: Array) -> Array:
        return self.derivatives(weights, weights[:, :1])[0]

    def changes(self, dual: Array) -> Array:
        return self.derivatives(self.matrix, dual)[1]

    def derivatives(self, weights: Array, dual: Array) -> tuple[Array, Array]:
        def times(matrix: Array, columns: Array) -> Array:
            """``p x n x k`` products of the matrix with each column times the dual."""
            product = matrix @ (columns[:, :, None] * dual[:, None]).reshape(len(dual), -1)
            return product.reshape(len(dual), -1, dual.shape[-1]).swapaxes(0, 1)

        Z, squares = self.Z, self.Z**2
        G = self.rough / np.where(self.distances < 1e-6, 1, self.distances)
        G += self.mixed
        G += self.remainder
        weighted = weights * G
        gradients = [2 * (weighted.sum(0) @ squares - (Z * (weighted @ Z)).sum(0))]
        changes = [
            squares.T[..., None] * (G @ dual) - 2 * Z.T[..., None] * times(G, Z) + times(G, squares)
        ]
        # The part of K that has each coordinate's own kernel as a factor.
        parts = [self.main if a is None else self.main * a / b for *_, a, b in self.coordinates]
        of_w = sum(parts[1:], parts[0]) - len(parts) * self.w * self.main
        for block in (self.mixed, self.remainder, self.rough, of_w):
            gradients.append([weights.ravel() @ block.ravel()])
            changes.append([block @ dual])
        own: list[tuple[Array, Array]] = []
        for (t, slopes, gaps, profile, *_), share in zip(self.coordinates, parts):
            D = profile.log_slopes()
            D *= share
            D /= gaps + TINY  # where a gap is 0, so is its slope
            J = -np.concatenate([t[:, None], slopes], -1)
            own.append((2 * (weights * D).sum(1) @ J, J.T[..., None] * (D @ dual) - times(D, J)))
        for part in (slice(1), slice(1, None)):
            gradients += [gradient[part] for gradient, _ in own]
            changes += [change[part] for _, change in own]
        gradients.append(self.noise * np.trace(weights))
        changes.append(self.noise[:, None, None] * dual)
        return np.concatenate(gradients), np.concatenate(changes)
