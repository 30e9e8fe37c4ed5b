"""The uniform measure on a sphere."""

from __future__ import annotations

import math

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from pn_torch.measures.base import Measure
from pn_torch.tensors import ArrayLike, as_count


class UniformSphere(Measure):
    """The uniform probability measure on the unit vectors of R^dim.

    Embeddings are exact for ``dim=3`` and discretised otherwise.

    Args:
        dim: The number of coordinates, 2 or more.
        device: Where its points lie.
    """

    def __init__(self, dim: int = 3, device: torch.device | str | None = None) -> None:
        self.dim = as_count(dim, "dim", least=2)
        self._corner = torch.ones(self.dim, dtype=torch.float64, device=device)

    def __repr__(self) -> str:
        return f"UniformSphere({self.dim})"

    @property
    def bounds(self) -> Tensor:
        """The enclosing cube. :func:`~pn_torch.optimal_design` keeps nodes on the sphere."""
        return torch.stack([-self._corner, self._corner])

    @property
    def unit_dim(self) -> int:
        return 2 if self.dim == 3 else self.dim

    def from_unit(self, U: Tensor) -> Tensor:
        if self.dim != 3:
            return torch.nn.functional.normalize(torch.special.ndtri(U), dim=-1)
        # Archimedes' projection preserves area.
        u, angle = U[..., 0], 2 * math.pi * U[..., 1]
        radius = 2 * (u * (1 - u)).sqrt()
        return torch.stack([radius * angle.cos(), radius * angle.sin(), 1 - 2 * u], dim=-1)

    def sample(self, n: int, seed: int | None = None, method: str = "random") -> Tensor:
        """As :meth:`Measure.sample`. A seed turns the ``"fibonacci"`` spiral at random."""
        if method != "fibonacci" or self.dim != 3:
            return super().sample(n, seed, method)
        i = torch.arange(as_count(n, "n")).to(self._corner)
        X = self.from_unit(torch.stack([(i + 0.5) / n, i * (math.sqrt(5) - 1) / 2 % 1], dim=-1))
        return X if seed is None else X @ X.new_tensor(Rotation.random(None, seed).as_matrix())

    def check_points(self, X: ArrayLike, name: str = "X") -> Tensor:
        return check_unit_vectors(super().check_points(X, name), name)

    def standard(self) -> Measure:
        return self

    def standardize(self, X: Tensor) -> Tensor:
        return X

    def unstandardize(self, Z: Tensor) -> Tensor:
        return Z

    def moments(self, powers: Tensor) -> Tensor:
        # Folland (2001), "How to integrate a polynomial over a sphere".
        def log_integral(half: Tensor) -> Tensor:
            return half.lgamma().sum(-1) - half.sum(-1).lgamma()

        logs = log_integral((powers + self._corner) / 2) - log_integral(self._corner / 2)
        return logs.exp() * (powers % 2 == 0).all(-1)


def check_unit_vectors(X: Tensor, name: str) -> Tensor:
    """``X``, or a ``ValueError`` that names its first row off the unit sphere."""
    norms = X.detach().norm(dim=-1)
    off = (norms - 1).abs() > 1e-5
    if off.any():
        index = tuple(off.nonzero()[0].tolist())
        raise ValueError(
            f"Row {index[-1]} of {name} is off the unit sphere: its norm is {norms[index]:.6g}."
        )
    return X
