"""Distances without cancellation and without an n x n x d temporary."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from pn_torch.tensors import TINY


def coordinates(x1: Tensor, x2: Tensor, diag: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Each coordinate of two point sets, shaped to broadcast to ``n x m`` (``n`` if ``diag``)."""
    for a, b in zip(x1.mT.contiguous().unbind(-2), x2.mT.contiguous().unbind(-2)):
        yield (a, b) if diag else (a.unsqueeze(-1), b.unsqueeze(-2))


def differences(
    x1: Tensor, x2: Tensor, lengthscale: Tensor | float, diag: bool
) -> Iterator[Tensor]:
    """(x1 - x2) / lengthscale, one coordinate at a time."""
    # Centring first keeps the digits of a small domain that lies far from the origin.
    origin = x2.detach().flatten(end_dim=-2)[0] if x2.numel() else 0.0
    scaled = coordinates((x1 - origin) / lengthscale, (x2 - origin) / lengthscale, diag)
    return (a - b for a, b in scaled)


def squared_distance(x1: Tensor, x2: Tensor, lengthscale: Tensor | float, diag: bool) -> Tensor:
    """|(x1 - x2) / lengthscale|^2, which is exactly 0 at coincident points."""
    taus = differences(x1, x2, lengthscale, diag)
    total = next(taus).square()
    for tau in taus:
        total.addcmul_(tau, tau)
    return total


def distance(x1: Tensor, x2: Tensor, lengthscale: Tensor | float, diag: bool) -> Tensor:
    """|(x1 - x2) / lengthscale|, with gradient 0 at coincident points."""
    squares = squared_distance(x1, x2, lengthscale, diag)
    return squares.clamp_min(TINY if squares.element_size() == 8 else 1e-37).sqrt()
