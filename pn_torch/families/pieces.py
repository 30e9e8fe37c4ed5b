"""What families for functions with jumps share: pieces that are smooth, and a doubt about where.

Every piece has a stationary process of its own. A last coordinate holds the number of a point's
piece. Where that is in doubt it is a fraction, which blends two pieces. No residual shows this
doubt, since a node that is left out keeps its piece. So each such family adds an error for it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed_forward, rule
from pn_torch.families.base import Family
from pn_torch.families.setting import Setting
from pn_torch.inference.gram import ClosedForm
from pn_torch.measures import NoExactRule
from pn_torch.tensors import Array

# The prior standard deviation of the log of the rate at which the pieces' correlation decays.
_DECAY_WIDTH = 3.0

# A break stands out only among so many nodes for each input.
_NODES_PER_INPUT = 8


class PiecewiseKernel(Kernel):
    """k((x, c), (x', c')) = base(x, x') R(c, c'), for R linear between a matrix's entries."""

    def __init__(self, base_kernel: Kernel, correlation: Tensor) -> None:
        super().__init__()
        self.base_kernel, self.correlation = base_kernel, correlation


@rule(PiecewiseKernel)
def _embed(kernel: PiecewiseKernel, pair: Pair) -> Tensor:
    if not pair.is_value:
        raise NoExactRule("PiecewiseKernel has values only.")
    numbers = torch.arange(len(kernel.correlation)).to(kernel.correlation)
    a, b = ((1 - (atom.X[..., -1:] - numbers).abs()).relu() for atom in (pair.a, pair.b))
    smooth = embed_forward(kernel.base_kernel, pair.select(range(pair.dim - 1)))
    return smooth * (a @ kernel.correlation @ b.mT)


class InPieces(Family):
    """The extra parameter is the log of the decay. Errors are in the units of the latent values."""

    label = "in pieces"
    has_embeddings = False
    optional = is_local = True
    own_scale = 0.0

    @property
    @abstractmethod
    def pieces(self) -> int:
        """How many there are."""

    @abstractmethod
    def piece(self, X: Tensor) -> Tensor:
        """The ``... x t`` numbers of the pieces at ``... x t x d`` points."""

    @staticmethod
    def may_break(setting: Setting) -> bool:
        """Whether a break would stand out among the values."""
        enough = len(setting.X) >= _NODES_PER_INPUT * setting.X.shape[-1]
        # Pieces are linear in the values, so a control can be left out of their sum.
        return enough and replace(setting, control=None).may_sum

    def extra_root(self) -> Tensor:
        return self.lengthscale.new_full((1, 1), _DECAY_WIDTH)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        numbers = torch.arange(self.pieces).to(extra)
        return PiecewiseKernel(kernel, (-extra.exp() * (numbers - numbers[:, None]).abs()).exp())

    def closed_form(self, Z: Array) -> ClosedForm:
        stationary, numbers = super().closed_form(Z), np.arange(self.pieces)
        shares, steps = (
            (1 - np.abs(Z[:, -1:] - numbers)).clip(0),
            np.abs(numbers - numbers[:, None]),
        )

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            (base, of_base), logs = stationary(theta), -np.exp(theta[self.width - 1]) * steps
            factor = shares @ np.exp(logs) @ shares.T

            def slopes() -> Iterator[Array]:
                yield from (block * factor for block in of_base)
                yield (base * (shares @ (logs * np.exp(logs)) @ shares.T))[None]

            return base * factor, slopes()

        return form

    @cached_property
    def width(self) -> int:
        return len(self.lengthscale) + 1

    def coordinates(self, X: Tensor) -> Tensor:
        return torch.cat([self.chart(X), self.piece(X).unsqueeze(-1)], -1)
