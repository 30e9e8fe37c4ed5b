"""The functions of a 1-D distribution with a density, from SciPy or torch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from scipy.stats.sampling import NumericalInversePolynomial
from torch import Tensor

from pn_torch.tensors import TensorTree


class Law(TensorTree, ABC):
    """What :class:`Continuous` needs of a distribution.

    With ``upper``, probabilities count from the upper end, so that small ones keep their digits.
    """

    support: tuple[float, float]

    @abstractmethod
    def log_density(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def probability(self, x: Tensor, upper: bool = False) -> Tensor:
        """The mass below ``x``, or above it."""

    @abstractmethod
    def quantile(self, p: Tensor, upper: bool = False) -> Tensor:
        """The inverse of :meth:`probability`."""

    def draw(self, u: Tensor) -> Tensor:
        """Uniform numbers as draws. Journals record these, so they never change."""
        return self.quantile(u)


def through_numpy(function: Callable[[Any], Any], x: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.as_tensor(np.asarray(function(x.detach().cpu().numpy()))).to(x)


class SciPyLaw(Law):
    def __init__(self, frozen: Any) -> None:
        self.frozen = frozen
        lower, upper = frozen.support()
        self.support = float(lower), float(upper)

    def __repr__(self) -> str:
        return describe(self.frozen)

    def log_density(self, x: Tensor) -> Tensor:
        return through_numpy(self.frozen.logpdf, x)

    def probability(self, x: Tensor, upper: bool = False) -> Tensor:
        return through_numpy(self.frozen.sf if upper else self.frozen.cdf, x)

    def quantile(self, p: Tensor, upper: bool = False) -> Tensor:
        return through_numpy(self.frozen.isf if upper else self.frozen.ppf, p)


def describe(frozen: Any) -> str:
    arguments = [*map(str, frozen.args), *(f"{k}={v}" for k, v in frozen.kwds.items())]
    return f"{frozen.dist.name}({', '.join(arguments)})"


# Torch has no survival functions, and for some of these no quantile function either.
_TWINS: dict[str, Callable[[Callable[[str], float]], Any]] = {
    "Beta": lambda p: stats.beta(p("concentration1"), p("concentration0")),
    "Cauchy": lambda p: stats.cauchy(p("loc"), p("scale")),
    "Exponential": lambda p: stats.expon(scale=1 / p("rate")),
    "FisherSnedecor": lambda p: stats.f(p("df1"), p("df2")),
    "Gamma": lambda p: stats.gamma(p("concentration"), scale=1 / p("rate")),
    "GeneralizedPareto": lambda p: stats.genpareto(p("concentration"), p("loc"), p("scale")),
    "Gumbel": lambda p: stats.gumbel_r(p("loc"), p("scale")),
    "HalfCauchy": lambda p: stats.halfcauchy(scale=p("scale")),
    "HalfNormal": lambda p: stats.chi(1, scale=p("scale")),  # halfnorm rounds its lower tail
    "Laplace": lambda p: stats.laplace(p("loc"), p("scale")),
    "LogitRelaxedBernoulli": lambda p: stats.logistic(
        p("logits") / p("temperature"), 1 / p("temperature")
    ),
    "Normal": lambda p: stats.norm(p("loc"), p("scale")),
    "StudentT": lambda p: stats.t(p("df"), p("loc"), p("scale")),
}


def _twin(distribution: td.Distribution) -> Any:
    """The same distribution in SciPy, if it has one. A subclass counts if it keeps the density."""
    owner = next(kind for kind in type(distribution).__mro__ if "log_prob" in vars(kind))
    if owner.__module__.startswith("torch.") and owner.__name__ in _TWINS:
        return _TWINS[owner.__name__](lambda name: getattr(distribution, name).item())
    return None


class TorchLaw(Law):
    def __init__(self, distribution: Any) -> None:
        self.distribution, self.twin = distribution, _twin(distribution)
        self.base: TorchLaw | None = None
        icdf = type(distribution).icdf
        self.invertible = icdf is not td.Distribution.icdf
        if icdf is td.TransformedDistribution.icdf:
            self.base = TorchLaw(distribution.base_dist)
            self.falling = bool(math.prod(t.sign for t in distribution.transforms) < 0)
        self.support = self._support()
        if self.twin is None and not self.invertible:
            self.twin = _numerical_inverse(distribution, *self.support)

    def __repr__(self) -> str:
        return repr(self.distribution)

    def _support(self) -> tuple[float, float]:
        if self.twin is not None:
            return SciPyLaw(self.twin).support
        if isinstance(self.distribution, td.VonMises):  # the turn in which torch draws angles
            return -math.pi, math.pi
        if self.base is None:
            return _ends(self.distribution.support)
        ends = self.base.support
        for transform in self.distribution.transforms:
            if ends == _ends(transform.domain):  # some transforms clamp their results
                ends = _ends(transform.codomain)
            else:
                a, b = (transform(torch.tensor(x, dtype=torch.float64)).item() for x in ends)
                ends = min(a, b), max(a, b)
        return ends

    def log_density(self, x: Tensor) -> Tensor:
        return self.distribution.log_prob(x)

    def probability(self, x: Tensor, upper: bool = False) -> Tensor:
        if self.twin is not None:
            return through_numpy(self.twin.sf if upper else self.twin.cdf, x)
        if self.base is not None:
            inverse = td.ComposeTransform(self.distribution.transforms).inv
            return self.base.probability(inverse(x), upper != self.falling)
        below = self.distribution.cdf(x)
        return 1 - below if upper else below

    def quantile(self, p: Tensor, upper: bool = False) -> Tensor:
        if self.twin is not None:
            return through_numpy(self.twin.isf if upper else self.twin.ppf, p)
        if self.base is not None:
            forward = td.ComposeTransform(self.distribution.transforms)
            return forward(self.base.quantile(p, upper != self.falling))
        return self.distribution.icdf(1 - p if upper else p)

    def draw(self, u: Tensor) -> Tensor:
        # Torch's own functions carry the gradient in the parameters.
        if self.base is not None:
            forward = td.ComposeTransform(self.distribution.transforms)
            return forward(self.base.draw(1 - u if self.falling else u))
        return self.distribution.icdf(u) if self.invertible else self.quantile(u)


def _ends(constraint: Any) -> tuple[float, float]:
    lower = getattr(constraint, "lower_bound", -math.inf)
    upper = getattr(constraint, "upper_bound", math.inf)
    lower, upper = (x.item() if isinstance(x, Tensor) else float(x) for x in (lower, upper))
    return lower, upper


def _numerical_inverse(distribution: td.Distribution, lower: float, upper: float) -> Any:
    """``cdf`` and ``ppf`` from the density alone."""

    def logpdf(x: float) -> float:
        return distribution.log_prob(torch.tensor(x, dtype=torch.float64)).item()

    center = (lower + upper) / 2 if math.isfinite(upper - lower) else draws(distribution).median()
    found = NumericalInversePolynomial(
        SimpleNamespace(logpdf=logpdf), center=float(center), domain=(lower, upper)
    )
    return SimpleNamespace(
        cdf=found.cdf, ppf=found.ppf, sf=lambda x: 1 - found.cdf(x), isf=lambda p: found.ppf(1 - p)
    )


def draws(distribution: td.Distribution) -> Tensor:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return distribution.sample((8192,)).double()
