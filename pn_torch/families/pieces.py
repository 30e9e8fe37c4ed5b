"""What families for functions with jumps share: pieces that are smooth, and a doubt about where.

Every piece has a stationary process of its own. A last coordinate holds the number of a point's
piece. Where that is in doubt it is a fraction, which blends two pieces. No residual shows this
doubt, since a node that is left out keeps its piece. So each such family adds an error for it.
"""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed_forward, rule
from pn_torch.families.base import Stationary
from pn_torch.inference.posterior import Error
from pn_torch.inference.rules import Rule
from pn_torch.measures import NoExactRule

# The prior standard deviation of the log of the rate at which the pieces' correlation decays.
_DECAY_WIDTH = 3.0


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


class InPieces(Stationary):
    """The extra parameter is the log of the decay. Errors are in the units of the latent values."""

    label = "in pieces"
    has_embeddings = False
    is_local = True
    own_scale = 0.0

    @property
    @abstractmethod
    def pieces(self) -> int:
        """How many there are."""

    @property
    @abstractmethod
    def largest_break(self) -> Tensor:
        """The ``k`` largest differences between neighbouring pieces."""

    @abstractmethod
    def piece(self, X: Tensor) -> Tensor:
        """The ``... x t`` numbers of the pieces at ``... x t x d`` points."""

    @abstractmethod
    def unseen_errors(self, X: Tensor) -> list[Error]:
        """From the doubt about the pieces, at ``[batch] x 1 x t x d`` points."""

    @abstractmethod
    def unseen_variance(self, rule: Rule) -> Tensor:
        """The ``k`` variances of the integral of those errors."""

    def extra_root(self) -> Tensor:
        return self.lengthscale.new_full((1, 1), _DECAY_WIDTH)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        numbers = torch.arange(self.pieces).to(extra)
        return PiecewiseKernel(kernel, (-extra.exp() * (numbers - numbers[:, None]).abs()).exp())

    @cached_property
    def width(self) -> int:
        return len(self.lengthscale) + 1

    def coordinates(self, X: Tensor) -> Tensor:
        return torch.cat([self.chart(X), self.piece(X).unsqueeze(-1)], -1)
