"""The law of a scalar torch distribution, with the tails that torch does not give."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributions as td
from scipy import stats
from torch import Tensor

from pn_torch.measures.conversion import DRAWS, misread
from pn_torch.measures.from_scipy import law_of
from pn_torch.measures.laws import Law, NumPyLaw, probing
from pn_torch.measures.tabulated import Tabulated
from pn_torch.seeding import seeded
from pn_torch.tensors import tensors_in

# The same distribution in SciPy, from a function that reads a parameter.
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


class GeneralizedPareto(getattr(td, "GeneralizedPareto", td.Distribution)):  # type: ignore[misc]
    """Torch's own class, where it has one, compares with a float32 zero and so fails in float64."""

    def _undone(self, function: Callable[[Tensor], Tensor], t: Tensor) -> Tensor:
        """function(c t) / c for the concentration c, which tends to t."""
        c = torch.where(self.concentration == 0, 1e-100, self.concentration)
        return function(c * t) / c

    def log_prob(self, value: Tensor) -> Tensor:
        hazard = self._undone(torch.log1p, (value - self.loc) / self.scale)
        return -(1 + self.concentration) * hazard - self.scale.log()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._undone(torch.expm1, -torch.log1p(-value))


class TorchLaw(Law):
    """Its probabilities come from the first that there is of these.

    A twin in SciPy; the base of a transformed distribution; its own ``cdf`` and ``icdf``; a table
    of its density.
    """

    def __init__(self, distribution: Any) -> None:
        self.distribution, self.twin = distribution, _twin(distribution)
        self.base = TorchLaw(distribution.base_dist) if is_transformed(distribution) else None
        if self.base is not None:
            self.falling = bool(math.prod(t.sign for t in distribution.transforms) < 0)
        self.invertible = type(distribution).icdf is not td.Distribution.icdf
        if self.twin is None and not self.invertible:
            self.twin = _tabulated(distribution)
        if self.twin is not None:
            self.support = self.twin.support
        elif self.base is not None:
            self.support = _image(self.base.support, distribution.transforms)
        else:
            self.support = ends_of(distribution.support)

    def __repr__(self) -> str:
        return repr(self.distribution)

    @property
    def transform(self) -> Any:
        return td.ComposeTransform(self.distribution.transforms)

    def log_density(self, x: Tensor) -> Tensor:
        return self.distribution.log_prob(x)

    def probability(self, x: Tensor, upper: bool = False) -> Tensor:
        if self.twin is not None:
            return self.twin.probability(x, upper)
        if self.base is not None:
            return self.base.probability(self.transform.inv(x), upper != self.falling)
        below = self.distribution.cdf(x)
        return 1 - below if upper else below

    def quantile(self, p: Tensor, upper: bool = False) -> Tensor:
        if self.twin is not None:
            return self.twin.quantile(p, upper)
        if self.base is not None:
            return self.transform(self.base.quantile(p, upper != self.falling))
        return self.distribution.icdf(1 - p if upper else p)

    def draw(self, u: Tensor) -> Tensor:
        # Torch's own functions carry the gradient in the parameters.
        if self.base is not None:
            return self.transform(self.base.draw(1 - u if self.falling else u))
        return self.distribution.icdf(u) if self.invertible else self.quantile(u)


def is_transformed(distribution: Any) -> bool:
    """Whether its quantiles are those of a base. ``HalfNormal``, for one, has its own."""
    return type(distribution).icdf is td.TransformedDistribution.icdf


def device_of(distribution: td.Distribution) -> torch.device:
    return next((t.device for t in tensors_in(distribution)), torch.device("cpu"))


def on_arrays(function: Callable[[Tensor], Tensor], device: torch.device) -> Callable[[Any], Any]:
    return lambda x: function(torch.as_tensor(x).to(device)).cpu().numpy()


def draws(distribution: td.Distribution) -> Tensor:
    """``DRAWS x d`` draws, the same each time. Torch can draw from its global generators only."""
    with probing(), seeded(0, device_of(distribution)):
        return distribution.sample((DRAWS,)).double().reshape(DRAWS, -1)


def ends_of(constraint: Any) -> tuple[float, float]:
    """The least interval that holds a support, or the supports of a mixture's components."""
    constraint = getattr(constraint, "base_constraint", constraint)
    lower = torch.as_tensor(getattr(constraint, "lower_bound", -math.inf), dtype=torch.float64)
    upper = torch.as_tensor(getattr(constraint, "upper_bound", math.inf), dtype=torch.float64)
    return lower.min().item(), upper.max().item()


def _image(ends: tuple[float, float], transforms: list[Any]) -> tuple[float, float]:
    for transform in transforms:
        if isinstance(transform, td.ComposeTransform):
            ends = _image(ends, transform.parts)
            continue
        domain, codomain = ends_of(transform.domain), ends_of(transform.codomain)
        if ends == domain and math.isfinite(codomain[1] - codomain[0]):
            ends = codomain  # which a sigmoid's clamped values never reach
        else:
            inside = torch.tensor(ends, dtype=torch.float64).clamp(*domain)
            a, b = (transform(x).item() for x in inside)
            ends = min(a, b), max(a, b)
    return ends


def _twin(distribution: td.Distribution) -> Law | None:
    """A subclass has the twin of the class from which it takes its density."""
    owner = next(kind for kind in type(distribution).__mro__ if "log_prob" in vars(kind))
    if owner.__module__.startswith(("torch.", "pn_torch.")) and owner.__name__ in _TWINS:
        return law_of(_TWINS[owner.__name__](lambda name: getattr(distribution, name).item()))
    return None


def _tabulated(distribution: Any) -> Law:
    device, name = device_of(distribution), repr(distribution)
    # Each component of a mixture is a mode, however light it is.
    parts = getattr(distribution, "component_distribution", distribution)
    # Torch draws angles within one turn, though their density repeats along the whole line.
    support = (-math.pi, math.pi) if isinstance(parts, td.VonMises) else ends_of(parts.support)
    try:
        seeds = np.quantile(draws(parts).cpu().numpy(), np.linspace(0, 1, 17), axis=0)
    except NotImplementedError:
        if math.isinf(support[1] - support[0]):
            raise misread(name, "it has no icdf, no sampler and no bounds") from None
        seeds = np.linspace(*support, 65)
    with probing():
        table = Tabulated(on_arrays(distribution.log_prob, device), support, seeds)
    # A density may lack its constant. One that nearly sums to 1 has it, and mass has been missed.
    if not 0 < table.total < math.inf or 1e-6 < 1 - table.total < 0.05:
        raise misread(name, f"its density sums to {table.total:.7g}")
    return NumPyLaw(name, table)
