"""Separable families, k(x, x') B(t, t'), for a table whose last columns are those of its rows.

Source: Xi, Briol and Girolami (2018), *Bayesian Quadrature for Multiple Related Integrals*.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel, MaternKernel
from scipy.spatial.distance import cdist
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed, rule
from pn_torch.families import Family, Setting
from pn_torch.families.base import SMOOTHNESS, shared_and_own
from pn_torch.families.gram import Profile, product_form
from pn_torch.functionals import Evaluation
from pn_torch.inference.candidate import Hypothesis
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import ClosedForm
from pn_torch.kernels import SphereRBFKernel, SphereSobolevKernel
from pn_torch.kernels.distance import coordinates
from pn_torch.measures import Measure, UniformSphere
from pn_torch.methods.related.rows import crossed, split
from pn_torch.models.hyperparameters import log_scale
from pn_torch.tensors import TINY, Array, on_host

# Two rows are the same within this share of their columns' range.
_SAME = 1e-9

# The medians of the logarithms of a row's own variance and of its constant's, over the shared
# variance, and their prior standard deviation.
_LOG_OWN, _LOG_CONSTANT, _WIDTH = -2.0, -1.0, 3.0

# The ranks of a learnt B, and the most loadings.
_RANKS, _LOADINGS = (1, 2, 4), 128


def is_sphere(measure: Measure) -> bool:
    """Whether the kernels on ``measure`` are those of the chord."""
    return isinstance(measure, UniformSphere) and measure.dim == 3


class RowsKernel(Kernel):
    """k((x, t), (x', t')) = within(x, x') between(t, t') + constants(t, t'); x is ``dim`` long."""

    def __init__(
        self, within: Kernel, between: Kernel, dim: int, constants: Kernel | None = None
    ) -> None:
        super().__init__()
        self.within, self.between, self.dim, self.constants = within, between, dim, constants

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        (a, s), (b, t) = (x.tensor_split([self.dim], -1) for x in (x1, x2))
        own = self.within.forward(a, b, diag=diag) * self.between.forward(s, t, diag=diag)
        return own if self.constants is None else own + self.constants.forward(s, t, diag=diag)


@rule(RowsKernel)
def _embed(kernel: RowsKernel, pair: Pair) -> Tensor:
    x, t = range(kernel.dim), range(kernel.dim, pair.dim)
    own = embed(kernel.within, pair.select(x)) * embed(kernel.between, pair.select(t))
    if kernel.constants is None or pair.differentiates_outside(t):
        return own
    return own + embed(kernel.constants, pair.select(t))


class LabelKernel(Kernel):
    """B(t, t') = level + own [t = t'], or for two of ``L`` ``labels`` the entry of a ``matrix``."""

    def __init__(
        self,
        tolerance: Tensor,
        level: float,
        own: Tensor,
        labels: Tensor | None = None,
        matrix: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.tolerance, self.level, self.own = tolerance, level, own
        self.labels, self.matrix = labels, matrix

    def same(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        gaps = zip(coordinates(x1, x2, diag), self.tolerance)
        return torch.stack([(a - b).abs() <= most for (a, b), most in gaps]).all(0).to(x1)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        others = self.level + self.own * self.same(x1, x2, diag)
        if self.labels is None or self.matrix is None:
            return others
        a, b = (self.same(x, self.labels) for x in (x1, x2))
        if diag:
            return (a @ self.matrix * b).sum(-1) + others * (1 - a.sum(-1))
        return a @ self.matrix @ b.mT + others * (1 - a.sum(-1, keepdim=True))


@dataclass(frozen=True, eq=False)
class _ByRow(Family):
    """The lengthscales are those of x, and the extra parameters those of B."""

    optional = True

    @cached_property
    def dim(self) -> int:
        return split(self.chart.measure)[0].dim

    @cached_property
    def on_sphere(self) -> bool:
        return is_sphere(split(self.chart.measure)[0])

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"Sobolev-3/2 {self.kind}" if self.on_sphere and self.nu == 0.5 else super().name

    @property
    def lengthscale(self) -> Tensor:
        own = self.chart.lengthscale[: self.dim]
        return own.new_ones(1) if self.on_sphere else own

    def stationary(self, **options: Any) -> Kernel:
        if not self.on_sphere:
            return super().stationary(**options)
        del options["ard_num_dims"]
        smooth = math.isinf(self.nu)
        return SphereRBFKernel(**options) if smooth else MaternKernel(min(self.nu, 2.5), **options)

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        within = SphereSobolevKernel() if self.on_sphere and self.nu == 0.5 else kernel
        between, *constants = self.between(extra)
        return RowsKernel(within, between, self.dim, *constants)

    @abstractmethod
    def between(self, extra: Tensor) -> list[Kernel]:
        """B, and the covariance of the rows' constants if they have any."""

    @abstractmethod
    def times_between(self, T: Array) -> Any:
        """Maps k, ``n x n``, and the extra parameters to B, K and K's derivatives in those."""

    def closed_form(self, Z: Array) -> ClosedForm:
        X, count = Z[:, : self.dim], len(self.lengthscale)
        if self.on_sphere:
            within = _chord_form(X, self.nu)
        else:
            within = product_form(X, self.nu, on_host(self.lengthscale))
        between, end = self.times_between(Z[:, self.dim :]), count + len(self.extra_root())

        def form(theta: Array) -> tuple[Array, Iterator[Array]]:
            k, of_k = within(theta[:count])
            B, matrix, of_between = between(k, theta[count:end])

            def slopes() -> Iterator[Array]:
                yield from (block * B for block in of_k)
                yield from of_between

            return matrix, slopes()

        return form

    @classmethod
    def ladders(cls, setting: Setting, **fields: Any) -> Iterator[Family]:
        """At each smoothness, on f and on its logarithm."""
        sphere = is_sphere(split(setting.charts.measure)[0])
        nus = fields.pop("nus", [nu for nu in SMOOTHNESS if nu != 3.5 or not sphere])
        for log in setting.logarithms:
            for chart in dict.fromkeys([setting.chart, setting.charts.own]):
                yield from cls.ladder(setting, chart, log, nus, **fields)


def _chord_form(X: Array, nu: float) -> ClosedForm:
    """A kernel of the distance between unit vectors. The Sobolev kernel has no lengthscale."""
    chords = cdist(X, X)

    def form(theta: Array) -> tuple[Array, Iterator[Array]]:
        if nu == 0.5:
            return 8 / 3 - chords, iter([np.zeros((1, *chords.shape))])
        r = chords * np.exp(-theta[0])
        profile = Profile(nu, r * r / 2 if math.isinf(nu) else math.sqrt(2 * nu) * r)
        matrix = profile.values()
        return matrix, ((matrix * profile.log_slopes())[None] for _ in range(1))

    return form


@dataclass(frozen=True, eq=False)
class Separable(_ByRow):
    """B is a product kernel on the features, with a smoothness of its own.

    An integrand may be rough in x and smooth from row to row, or the other way round.

    Attributes:
        across: That smoothness.
    """

    across: float = math.inf

    closed_form = _ByRow.closed_form

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        if is_sphere(split(setting.charts.measure)[0]):  # where no joint family applies
            for across in (math.inf, 1.5):
                yield from cls.ladders(setting, across=across)
            return
        yield from cls.ladders(setting, nus=SMOOTHNESS[:-2])
        yield from cls.ladders(setting, nus=[math.inf], across=1.5)

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        across = "RBF" if math.isinf(self.across) else f"Matérn-{int(2 * self.across)}/2"
        return f"times {across} between rows {super().kind}".strip()

    @property
    def _medians(self) -> Tensor:
        return self.chart.lengthscale[self.dim :]

    def extra_root(self) -> Tensor:
        return shared_and_own(self._medians, 1.0, 1.0)

    def between(self, extra: Tensor) -> list[Kernel]:
        options = {"ard_num_dims": len(extra), "lengthscale_constraint": log_scale()}
        kernel = Family(self.setting, self.chart, self.across).stationary(**options)
        del kernel.raw_lengthscale
        kernel.raw_lengthscale = (self._medians.log() + extra).unsqueeze(0)
        return [kernel]

    def times_between(self, T: Array) -> Any:
        form = product_form(T, self.across, on_host(self._medians))

        def times(k: Array, extra: Array) -> tuple[Array, Array, Iterator[Array]]:
            B, slopes = form(extra)
            return B, k * B, (block * k for block in slopes)

        return times

    def extra_starts(self) -> Tensor:
        return self._medians.new_tensor([[0.0], [-1.0], [1.0]]).expand(-1, len(self._medians))

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        """With the lengthscales of the best family, if it has one for each column."""
        other, theta = best or (None, None)
        own = super().starts(best)
        if isinstance(other, Family) and theta is not None:
            ratios, extra, noise = other.split(theta[: len(other.root)])
            ratios = torch.cat([ratios, extra]) if isinstance(other, Separable) else ratios
            if len(ratios) + len(noise) == len(self.root):
                return torch.cat([own, torch.cat([ratios, noise]).unsqueeze(0)])
        return own

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        return (self if self.nu == 0.5 else replace(self, nu=0.5, across=0.5)), theta


@dataclass(frozen=True, eq=False)
class Exchangeable(_ByRow):
    """Each row is a shared function, plus a function and a constant of its own.

    The extra parameters are the logarithms of those two variances.
    """

    label = "for exchangeable rows"
    closed_form = _ByRow.closed_form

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

    closed_form = _ByRow.closed_form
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
        functions = _predicted(other, theta[: len(other.root)], self._marks, self.dim)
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


def _predicted(family: Family, theta: Tensor, marks: Tensor, dim: int) -> Tensor:
    """``L x N`` means of the first output in each row, at some of the nodes' x."""
    nodes, Y = family.setting.X, family.setting.Y
    labels = nodes[marks.argmax(0), dim:]
    points = Evaluation(crossed(nodes[:64, :dim], labels).flatten(0, 1))
    data = subset(Data(Evaluation(nodes), Y), 256)
    return Hypothesis(family, data)(theta)(points).mean[0].view(len(labels), -1)
