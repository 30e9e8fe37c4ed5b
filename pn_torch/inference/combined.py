"""Posteriors made from others: side by side, summed, or as a model gives them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pn_torch.inference.posterior import Error, Pointwise, Posterior
from pn_torch.tensors import sum_of


class Constant(Posterior):
    """``m`` constants, each with a standard deviation that may be infinite."""

    def __init__(self, values: Tensor, stddev: Tensor, dim: int) -> None:
        self.values, self.stddev, self.dim, self.size = values, stddev, dim, 0
        self.signed = torch.zeros_like(values, dtype=torch.bool)

    def at(self, X: Tensor) -> Pointwise:
        zeros = 0 * X[..., None, :, 0]
        return Pointwise(zeros + self.values[:, None], [Error(zeros + self.stddev[:, None])])


class SideBySide(Posterior):
    """Independent posteriors, each for some of the outputs.

    Args:
        groups: For each, the indices of its outputs and the posterior.
    """

    def __init__(self, groups: Sequence[tuple[Tensor, Posterior]]) -> None:
        self.groups, self.dim = groups, groups[0][1].dim
        self.size = sum(posterior.size for _, posterior in groups)
        self._order = torch.cat([outputs for outputs, _ in groups]).argsort()
        self.signed = torch.cat([posterior.signed for _, posterior in groups])[self._order]

    def mean(self, X: Tensor) -> Tensor:
        return torch.cat([posterior.mean(X) for _, posterior in self.groups], -1)[:, self._order]

    def at(self, X: Tensor) -> Pointwise:
        parts = [(outputs, posterior.at(X)) for outputs, posterior in self.groups]
        mean = torch.cat([at.mean for _, at in parts], -2)[..., self._order, :]
        errors = [
            error._replace(scale=torch.zeros_like(mean).index_copy(-2, outputs, error.scale))
            for outputs, at in parts
            for error in at.errors
        ]
        return Pointwise(mean, errors)


class Sum(Posterior):
    """The sum of independent posteriors.

    Args:
        terms: The posteriors.
        means: ``L x m`` factors on their means.
        errors: ``L x m`` factors on their errors.
        offset: ``m`` constants to add.
    """

    def __init__(
        self, terms: Sequence[Posterior], means: Tensor, errors: Tensor, offset: Tensor
    ) -> None:
        self.terms, self.means, self.errors, self.offset = terms, means, errors, offset
        self.dim, self.size = terms[0].dim, sum(term.size for term in terms)
        self.signed = torch.zeros_like(terms[0].signed)

    def mean(self, X: Tensor) -> Tensor:
        used = [(term, factor) for term, factor in zip(self.terms, self.means) if factor.any()]
        return self.offset + sum_of(factor * term.mean(X) for term, factor in used)

    def at(self, X: Tensor) -> Pointwise:
        parts = [term.at(X) for term in self.terms]
        mean = sum_of(factor[:, None] * at.mean for at, factor in zip(parts, self.means))
        errors = [
            # 0 times an infinite error is none.
            error._replace(scale=(factor[:, None] * error.scale).where(factor[:, None] != 0, 0.0))
            for at, factor in zip(parts, self.errors)
            for error in at.errors
        ]
        return Pointwise(mean + self.offset[:, None], errors)
