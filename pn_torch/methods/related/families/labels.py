"""Rows that have only labels, whose covariance B is learnt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from scipy.spatial.distance import cdist
from torch import Tensor

from pn_torch.families import Family, Setting
from pn_torch.families.base import shared_and_own
from pn_torch.functionals import Evaluation
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.methods.related.families.base import ByRow
from pn_torch.methods.related.families.kernels import LabelKernel
from pn_torch.methods.related.rows import crossed, split
from pn_torch.tensors import TINY, Array, on_host

# Two rows are the same within this share of their columns' range.
_SAME = 1e-9

# The medians of the logarithms of a row's own variance and of its constant's, over the shared
# variance, and their prior standard deviation.
_LOG_OWN, _LOG_CONSTANT, _WIDTH = -2.0, -1.0, 3.0

# The ranks of a learnt B, and the most loadings.
_RANKS, _LOADINGS = (1, 2, 4), 128


@dataclass(frozen=True, eq=False)
class Exchangeable(ByRow):
    """Each row is a shared function, plus a function and a constant of its own.

    The extra parameters are the logarithms of those two variances.
    """

    label = "for exchangeable rows"
    closed_form = ByRow.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        return cls.ladders(setting)

    @classmethod
    def ladder(cls, setting: Setting, *args: Any, **fields: Any) -> Iterator[Family]:
        """However few the nodes are, since plain labels have no simpler family."""
        chart, logarithm, nus = args
        return (cls(setting, chart, nu, logarithm, **fields) for nu in nus)

    @cached_property
    def _tolerance(self) -> Tensor:
        return _SAME * self.chart.lengthscale[self.dim :]

    def _same(self, T: Array) -> Array:
        return cdist(*[T / on_host(self._tolerance)] * 2, "chebyshev") <= 1

    def extra_root(self) -> Tensor:
        return self.lengthscale.new_full((2,), _WIDTH).diag()

    def extra_starts(self) -> Tensor:
        return self.lengthscale.new_tensor([[0, 0], [-4, 0], [4, 4]])

    def between(self, extra: Tensor) -> list[Kernel]:
        own, constant = (extra + extra.new_tensor([_LOG_OWN, _LOG_CONSTANT])).exp()
        return [LabelKernel(self._tolerance, 1, own), LabelKernel(self._tolerance, 0, constant)]

    def times_between(self, T: Array) -> Any:
        same = self._same(T)

        def times(k: Array, extra: Array) -> tuple[Array, Array, Iterator[Array]]:
            own, constant = np.exp(extra + [_LOG_OWN, _LOG_CONSTANT])[:, None, None] * same
            return 1 + own, k * (1 + own) + constant, iter([(k * own)[None], constant[None]])

        return times


@dataclass(frozen=True, eq=False)
class Coregionalized(Exchangeable):
    """B = S (W W^T + diag(v)) S, for ``L x rank`` loadings W and the rows' observed spreads S.

    The extra parameters are the logarithms of a typical v and of the constants' variance, each
    row's log v over the typical one, and W.
    """

    rank: int = 1

    closed_form = ByRow.closed_form
    is_given = True  # so many parameters can tune the residuals away

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        count = len(setting.X[:, split(setting.charts.measure)[0].dim :].unique(dim=0))
        for rank in _RANKS:
            if rank < count and count * rank <= _LOADINGS and count * (rank + 2) <= len(setting.X):
                yield from cls.ladders(setting, rank=rank)

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        return super().kind.replace(self.label, f"with a learnt B of rank {self.rank}")

    @cached_property
    def _labels(self) -> tuple[Tensor, Tensor]:
        """The ``L`` labels that have values, and the index of each node's."""
        return self.chart(self.setting.X)[:, self.dim :].unique(dim=0, return_inverse=True)

    @cached_property
    def _centred(self) -> Tensor:
        """The ``n x k`` latent values, less the mean of their row."""
        values, marks = self.warp(self.setting.Y).latent(self.setting.Y), self._marks
        return values - marks @ (marks.mT @ values / marks.sum(0).unsqueeze(-1))

    @cached_property
    def _marks(self) -> Tensor:
        return torch.nn.functional.one_hot(self._labels[1]).to(self.setting.X)

    @cached_property
    def _spreads(self) -> Tensor:
        """Over their geometric mean. A row with few values is drawn towards the median."""
        free = self._marks.sum(0) - 1
        squares = self._centred.square().mean(-1) @ self._marks / free.clamp_min(1)
        logs = squares.clamp_min(_SAME * squares.max() + TINY).log() / 2
        logs = logs[free > 0].median().lerp(logs, free / (free + 1))
        return (logs - logs.mean()).exp()

    def extra_root(self) -> Tensor:
        ones = torch.ones_like(self._spreads)
        loadings = (
            shared_and_own(ones, 0.7, 0.7),
            *[(ones / (j + 1)).diag() for j in range(self.rank)][1:],
        )
        return torch.block_diag(super().extra_root(), ones.diag(), *loadings)

    def extra_starts(self) -> Tensor:
        """Rows that move together, and rows that are all but independent."""
        count, rank = len(self._spreads), self.rank
        W = self._spreads.new_tensor(np.random.default_rng(0).normal(0, 0.1, (2, rank, count)))
        W[0, 0] = 1
        logs = torch.nn.functional.pad(W.new_tensor([[0, 0], [2, 0]]), (0, count))
        return torch.cat([logs, W.flatten(1)], -1)

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        """With the principal components of the rows, as the best family so far predicts them."""
        own, (other, theta) = super().starts(best), best or (None, None)
        if not isinstance(other, Family) or theta is None:
            return own
        functions = _predicted(other, theta[: len(other.root)], self._marks)
        functions = (functions - functions.mean(-1, keepdim=True)) / self._spreads.unsqueeze(-1)
        vectors, sizes, _ = torch.linalg.svd(functions.nan_to_num(0, 0, 0), full_matrices=False)
        W = (vectors * sizes / sizes.norm().clamp_min(TINY)).mT[: self.rank] * len(vectors) ** 0.5
        rows, first = own[:1].repeat(3, 1), len(self.lengthscale)
        rows[:, first] = rows.new_tensor([0, -2, -4])
        rows[:, first + 2 + len(vectors) :][:, : W.numel()] = (W * W.sum(-1, True).sign()).flatten()
        return torch.cat([own, rows])

    def between(self, extra: Tensor) -> list[Kernel]:
        spreads, labels = self._spreads, self._labels[0]
        logs, W = extra[2 : 2 + len(spreads)], extra[2 + len(spreads) :].view(self.rank, -1)
        B = (W.mT @ W + (_LOG_OWN + extra[0] + logs).exp().diag()) * spreads.outer(spreads)
        learnt = LabelKernel(self._tolerance, 0, B.diagonal().mean(), labels, B)
        return [learnt, super().between(extra[:2])[1]]

    def times_between(self, T: Array) -> Any:
        spreads, same = on_host(self._spreads), self._same(T)
        labels = on_host(self._labels[0] / self._tolerance)
        marks = spreads[:, None] * (cdist(labels, T / on_host(self._tolerance), "chebyshev") <= 1)

        def times(k: Array, extra: Array) -> tuple[Array, Array, Iterator[Array]]:
            v = np.exp(_LOG_OWN + extra[0] + extra[2 : 2 + len(spreads)])
            loadings = extra[2 + len(spreads) :].reshape(self.rank, -1) @ marks
            own, constant = (v * marks.T) @ marks, np.exp(_LOG_CONSTANT + extra[1]) * same
            B = loadings.T @ loadings + own

            def slopes() -> Iterator[Array]:
                yield np.stack([k * own, constant])
                yield from ((k * np.outer(each * row, row))[None] for each, row in zip(v, marks))
                for half in (k * np.outer(row, w) for w in loadings for row in marks):
                    yield (half + half.T)[None]

            return B, k * B + constant, slopes()

        return times


def _predicted(family: Family, theta: Tensor, marks: Tensor) -> Tensor:
    """``L x N`` means of the first output in each row, at some of the nodes' x."""
    nodes, Y, dim = family.setting.X, family.setting.Y, split(family.chart.measure)[0].dim
    labels = nodes[marks.argmax(0), dim:]
    points = Evaluation(crossed(nodes[:64, :dim], labels).flatten(0, 1))
    data = subset(Data(Evaluation(nodes), Y), 256)
    return Hypothesis(family, data)(theta)(points).mean[0].view(len(labels), -1)
