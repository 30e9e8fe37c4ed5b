"""Posteriors made from others: side by side, summed, or as a model gives them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pn_torch.inference.errors import Belief, Error
from pn_torch.inference.posterior import Posterior
from pn_torch.measures import Measure
from pn_torch.tensors import EPS, sum_of


class Constant(Posterior):
    """``m`` constants, with a standard deviation at a point and one of the integral."""

    def __init__(
        self, values: Tensor, stddev: float, of_integral: Tensor | float, dim: int
    ) -> None:
        self.values, self.stddev, self.of_integral = values, stddev, of_integral
        self.signed, self.dim, self.size = torch.zeros_like(values, dtype=torch.bool), dim, 0

    def at(self, X: Tensor) -> Belief:
        mean = 0 * X[..., None, :, 0] + self.values[:, None]
        return Belief(mean, [Error(torch.full_like(mean, self.stddev), cause="unexplored")])

    def integral(self, measure: Measure) -> Belief:
        mean = self.values[:, None]
        stddev = self.of_integral + 2 * EPS * self.values.abs()
        return Belief(mean, [Error(stddev[:, None], cause="unexplored")])


class Combined(Posterior):
    """A linear map of the beliefs of some ``parts``, the same for points and for integrals."""

    parts: Sequence[Posterior]

    @abstractmethod
    def combine(self, beliefs: list[Belief]) -> Belief:
        """From each part's belief about the same functional."""

    def at(self, X: Tensor) -> Belief:
        return self.combine([part.at(X) for part in self.parts])

    def integral(self, measure: Measure) -> Belief | None:
        found: list[Any] = [part.integral(measure) for part in self.parts]
        return self.combine(found) if all(found) else None


class Selected(Combined):
    """One output of a posterior."""

    def __init__(self, whole: Posterior, index: int) -> None:
        self.whole, self.parts, self.kept = whole, [whole], slice(index, index + 1)
        self.dim, self.signed = whole.dim, whole.signed[self.kept]
        self.size = max(whole.size, len(whole.signed))

    @property
    def noise(self) -> Tensor:
        return self.whole.noise[self.kept]

    def peak(self, output: int) -> Tensor | None:
        return self.whole.peak(self.kept.start)

    def mean(self, X: Tensor) -> Tensor:
        return torch.cat([self.whole.mean(part)[:, self.kept] for part in self.chunks(X)])

    def combine(self, beliefs: list[Belief]) -> Belief:
        (whole,) = beliefs
        errors = [e._replace(scale=e.scale[..., self.kept, :], loadings=None) for e in whole.errors]
        return Belief(whole.mean[..., self.kept, :], errors)


class SideBySide(Combined):
    """Posteriors from one table, each for some of the outputs.

    Args:
        groups: For each, the indices of its outputs and the posterior.
    """

    def __init__(self, groups: Sequence[tuple[Tensor, Posterior]]) -> None:
        self.groups, self.dim = groups, groups[0][1].dim
        self.parts = [posterior for _, posterior in groups]
        self.size = sum(part.size for part in self.parts)
        self.order = torch.cat([outputs for outputs, _ in groups]).argsort()
        self.signed = torch.cat([posterior.signed for _, posterior in groups])[self.order]

    def holder(self, output: int) -> tuple[Posterior, int]:
        outputs, own = next(group for group in self.groups if output in group[0])
        return own.holder(outputs.tolist().index(output))

    def peak(self, output: int) -> Tensor | None:
        own, place = self.holder(output)
        return own.peak(place)

    def mean(self, X: Tensor) -> Tensor:
        return torch.cat([posterior.mean(X) for _, posterior in self.groups], -1)[:, self.order]

    def combine(self, beliefs: list[Belief]) -> Belief:
        mean = torch.cat([belief.mean for belief in beliefs], -2)[..., self.order, :]

        def placed(rows: Tensor, outputs: Tensor) -> Tensor:
            zeros = rows.new_zeros(*rows.shape[:-2], len(self.signed), rows.shape[-1])
            return zeros.index_copy(-2, outputs, rows)

        errors = [
            e._replace(
                scale=placed(e.scale, outputs),
                loadings=None if e.loadings is None else placed(e.loadings, outputs),
            )
            for (outputs, _), belief in zip(self.groups, beliefs)
            for e in belief.errors
        ]
        weights: Any = [belief.weights for belief in beliefs]
        known = all(own is not None and own.shape[-1] == weights[0].shape[-1] for own in weights)
        weights = torch.cat(weights)[self.order] if known else None
        return Belief(mean, errors, weights=weights, method=max(b.method for b in beliefs))


class Sum(Combined):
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
        self.parts, self.means, self.errors, self.offset = terms, means, errors, offset
        self.dim, self.size = terms[0].dim, sum(term.size for term in terms)
        self.signed = torch.zeros_like(terms[0].signed)

    def mean(self, X: Tensor) -> Tensor:
        used = [(term, factor) for term, factor in zip(self.parts, self.means) if factor.any()]
        return self.offset + sum_of(factor * term.mean(X) for term, factor in used)

    def combine(self, beliefs: list[Belief]) -> Belief:
        mean = sum_of(factor[:, None] * own.mean for own, factor in zip(beliefs, self.means))
        errors = [
            # 0 times an infinite error is none.
            e._replace(
                scale=(factor[:, None] * e.scale).where(factor[:, None] != 0, 0.0),
                cause=f"{i}: {e.cause}",
            )
            for i, (own, factor) in enumerate(zip(beliefs, self.errors))
            for e in own.errors
        ]
        return Belief(mean + self.offset[:, None], errors)
