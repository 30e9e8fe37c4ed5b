"""Functions of a few linear combinations of many inputs, plus a remainder.

The directions are parameters of the kernel, uniform on the sphere. Their search starts from a
regression's slope, and from the leading eigenvectors of a kernel regression's mean outer product of
gradients. Source: Xia, Tong, Li and Zhu (2002), *An Adaptive Estimation of Dimension Reduction
Space*.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from pn_torch.families.base import Family
from pn_torch.families.reduced import SMOOTHNESS, Reduced, most_parameters
from pn_torch.families.setting import Setting
from pn_torch.functionals import Evaluation
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.likelihood import Likelihood
from pn_torch.inference.rules import Focus
from pn_torch.tensors import TINY, Array, on_host

_MOST_DIRECTIONS = 3

# The rows from which directions are guessed, the rounds of that, and its ridge.
_ROWS, _ROUNDS, _RIDGE = 256, 6, 0.01

# The log factor on a direction at the start, and the variance of a slope across the known ones.
_RATE, _TURNING = -0.5, 0.05


def most_directions(nodes: int, dim: int) -> int:
    """The most that are looked for."""
    return min(dim - 1, _MOST_DIRECTIONS, int(most_parameters(nodes) / dim))


@dataclass(frozen=True, eq=False, kw_only=True)
class Directions(Reduced):
    """t_j = u_j . z / ‖u_j‖, for ``rank`` vectors u_j."""

    rank: int = 1

    restarts = 2

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        d = setting.chart.space.dim
        for rank in range(1, most_directions(len(setting.X), d) + 1):
            for log in setting.logarithms if cls.may_reduce(setting, rank * d) else ():
                for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                    yield from (cls(setting, chart, nu, log, rank=rank) for nu in SMOOTHNESS)

    @property
    def label(self) -> str:  # type: ignore[override]
        return f"along {self.rank} direction" + "s" * (self.rank > 1)

    @property
    def refines(self) -> bool:  # type: ignore[override]
        return self.logarithm

    @property
    def extends(self) -> str:  # type: ignore[override]
        return replace(self, rank=self.rank - 1).kind if self.rank > 1 else ""

    @property
    def size(self) -> int:
        return len(self.lengthscale)

    def reduce(self, own: Tensor, Z: Tensor) -> Tensor:
        return Z @ (own / own.norm(dim=-1, keepdim=True)).mT

    def jacobian(self, own: Array, Z: Array) -> tuple[Array, Array]:
        length = np.sqrt(own @ own)
        t = Z @ own / length
        return t, (Z - t[:, None] * (own / length)) / length

    def canonical(self, theta: Tensor) -> Tensor:
        """With ‖u‖^2 = d. Each step lengthens u, which would shrink its cost and its leverage."""
        own, theta = self.parts(theta)[3], theta.clone()
        theta[self.flat] = (own * self.size**0.5 / own.norm(dim=-1, keepdim=True)).flatten()
        return theta

    def focus(self, theta: Tensor) -> Focus:
        return Focus(along=partial(self.along, theta))

    def along(self, theta: Tensor, X: Tensor) -> Tensor:
        """The ``... x rank`` coordinates of the user's points, in standard deviations."""
        return self.reduce(self.parts(theta)[3], self.coordinates(X))

    def guesses(self, near: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        data = subset(Data(Evaluation(self.setting.X), self.setting.Y), _ROWS)
        Z, values = on_host(self.coordinates(data.X)), on_host(self.warp(data.Y).latent(data.Y))
        known, varied, rates = Z[:0], [], np.full(1, _RATE)
        if self.rank > 1:
            assert near is not None and isinstance(near[0], Directions)
            family, theta = near[0], on_host(near[1][: len(near[0].root)])
            found = Likelihood(Hypothesis(family, data).model, theta)
            dual = found.misfit.dual()
            *_, rates, known = family.parts(theta)
            rates = np.append(rates, rates.min() - 1)  # so the smaller fit is nearly a special case
            known = known / np.linalg.norm(known, axis=-1, keepdims=True)
            varied = turning_directions(Z, values, known)
            values = values - found.gram.along @ dual  # type: ignore[attr-defined]
        guesses = [
            np.vstack([known, u]) for u in [*varied, *likely_directions(Z, values - values.mean(0))]
        ]
        rows = [np.append(rates, each * self.size**0.5) for each in guesses]
        return self.lengthscale.new_tensor(np.array(rows))


def turning_directions(Z: Array, Y: Array, known: Array) -> list[Array]:
    """Unit vectors in which the gradient changes along the ``r x d`` directions that are ``known``.

    They come from a regression on z whose coefficients vary smoothly along those.
    """
    T, axes = Z @ known.T, np.linalg.qr(known.T)[0]
    rest, along = Z - Z @ axes @ axes.T, np.exp(-np.square(T[:, None] - T).sum(-1) / 4)
    matrix = (
        along * (1 + _TURNING * rest @ rest.T / len(axes)) + _RIDGE * _TURNING * np.eye(len(Z)) + 1
    )
    slopes = np.concatenate(
        [along @ (a[:, None] * rest) for a in np.linalg.solve(matrix, Y[:, :3]).T]
    )
    return list(np.linalg.svd(slopes, full_matrices=False)[2][:2])


def likely_directions(Z: Array, Y: Array) -> list[Array]:
    """Unit vectors along which ``n x k`` centred values at ``n x d`` points may vary."""
    (n, d), Z = Z.shape, Z - Z.mean(0)
    slopes = np.linalg.solve(Z.T @ Z + np.eye(d), Z.T @ Y)
    found = [np.linalg.eigh(slopes @ slopes.T)[1][:, -1]]
    Y, metric = Y @ np.linalg.svd(Y, full_matrices=False)[2][:3].T, np.eye(d)
    for _ in range(_ROUNDS):
        moved = Z @ metric
        inner = moved @ Z.T
        squares = np.maximum(inner.diagonal()[:, None] + inner.diagonal() - 2 * inner, 0)
        r = np.sqrt(squares / (squares.mean() + TINY))
        decay = np.exp(-r)
        dual = np.linalg.solve((1 + r) * decay + _RIDGE * np.eye(n) + 1, Y)
        gradients = np.concatenate(
            [decay @ (a[:, None] * moved) - moved * (decay @ a)[:, None] for a in dual.T]
        )
        metric = gradients.T @ gradients
        metric /= np.trace(metric) + TINY
    return [*found, *np.linalg.eigh(metric)[1].T[-2:]]
