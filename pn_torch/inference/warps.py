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
    """y = floor + side exp(origin + g). The floor is 0 for outputs that each keep one sign.

    Args:
        Y: ``n x k`` values.
        towering: ``N x k`` values with a peak, among which those are. The floor then lies beyond
            their other extreme, by twice its distance from its quartile.

    Attributes:
        floor_weights: ``N x k`` weights, whose products with those values are the floors.
    """

    def __init__(self, Y: Tensor, towering: Tensor | None = None) -> None:
        self.sign = self.side = Y[0].sign()
        self.floor, self.floor_weights = 0 * Y[0], torch.zeros_like(Y)
        if (T := towering) is not None:
            self.sign, self.side = 0 * Y[0], (T.amax(0) + T.amin(0) - 2 * T.median(0).values).sign()
            lowest, quartile = (self.side * T).argsort(0)[[0, len(T) // 4], None]
            self.floor_weights = (0 * T).scatter(0, lowest, 3).scatter(0, quartile, -2)
            self.floor = (self.floor_weights * T).sum(0)
        self.origin = self.slope(Y).abs().log().median(0).values

    def latent(self, Y: Tensor) -> Tensor:
        return self.slope(Y).abs().log() - self.origin

    def values(self, latent: Tensor) -> Tensor:
        sizes = (self.origin + latent).clamp(-LARGEST_LOG, LARGEST_LOG).exp()
        return self.floor + self.side * sizes

    def slope(self, Y: Tensor) -> Tensor:
        return Y - self.floor
