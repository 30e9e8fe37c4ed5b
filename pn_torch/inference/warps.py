"""Maps between a function's values and those of the Gaussian process that models it."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.tensors import TINY, root_sum_of_squares

#: exp of a larger number would soon overflow.
LARGEST_LOG = 690.0


class Warp:
    """No warp but a change of units: y = origin + unit g.

    Args:
        Y: ``n x k`` values.
        origin: By default their medians. Data such as a PDE's allow none but 0.
    """

    def __init__(self, Y: Tensor, origin: Tensor | float | None = None) -> None:
        #: The sign that each output keeps, or 0 if it may have either.
        self.sign = torch.zeros_like(Y[0])
        # Beside a pole, a mean would round the ordinary values away.
        self.origin = Y.median(0).values if origin is None else origin + 0 * Y[0]
        unit = root_sum_of_squares(Y - self.origin, 0) / len(Y) ** 0.5
        self.unit = torch.where(unit > TINY, unit, 1.0)

    def latent(self, Y: Tensor) -> Tensor:
        """g, for ``... x k`` values y."""
        return (Y - self.origin) / self.unit

    def values(self, latent: Tensor) -> Tensor:
        """y, for ``... x k`` values g."""
        return self.origin + self.unit * latent

    def slope(self, Y: Tensor) -> Tensor:
        """dy/dg at ``... x k`` values y."""
        return self.unit.expand_as(Y)


class Logarithm(Warp):
    """y = sign exp(origin + g), for outputs that each keep one sign."""

    def __init__(self, Y: Tensor) -> None:
        self.sign, self.origin = Y[0].sign(), Y.abs().log().median(0).values

    def latent(self, Y: Tensor) -> Tensor:
        return Y.abs().log() - self.origin

    def values(self, latent: Tensor) -> Tensor:
        return self.sign * (self.origin + latent).clamp(-LARGEST_LOG, LARGEST_LOG).exp()

    def slope(self, Y: Tensor) -> Tensor:
        return Y
