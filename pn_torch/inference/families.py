"""The kernels among which the default inference averages."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from torch import Tensor

from pn_torch.kernels import (
    ProductMaternKernel,
    SphereRBFKernel,
    SphereSobolevKernel,
    StandardizedKernel,
)
from pn_torch.measures import Continuous, Gaussian, Measure, UniformSphere
from pn_torch.models.hyperparameters import log_normal, log_scale


@dataclass(frozen=True, eq=False)
class Family:
    """A kernel whose lengthscales are still to be inferred.

    Attributes:
        name: What the diagnostics call it.
        nu: Its smoothness.
        build: The kernel's class, or a partial of it.
        lengthscale: The prior medians of its lengthscales; it may have none.
        measure: The probability measure, in the coordinates that the kernel sees.
        chart: The user's measure, if those are its standard coordinates.
        nugget: Whether it also has variation on scales below the spacing of the nodes.
    """

    name: str
    nu: float
    build: Callable[..., Kernel]
    lengthscale: Tensor
    measure: Measure
    chart: Measure | None = None
    nugget: bool = False

    def coordinates(self, X: Tensor) -> Tensor:
        """The user's points as the kernel sees them."""
        return X if self.chart is None else self.chart.standardize(X)

    def _options(self) -> dict[str, int]:
        return {"ard_num_dims": len(self.lengthscale)} if len(self.lengthscale) > 1 else {}

    def kernel(self, log_ratio: Tensor | None = None) -> Kernel:
        """The kernel at ``[batch] x d`` log ratios to the prior medians, differentiable in them."""
        if not len(self.lengthscale):
            return self.build()
        logs = self.lengthscale.log() + (0.0 if log_ratio is None else log_ratio)
        kernel = self.build(
            batch_shape=logs.shape[:-1], lengthscale_constraint=log_scale(), **self._options()
        )
        del kernel.raw_lengthscale
        kernel.raw_lengthscale = logs.unsqueeze(-2)
        return kernel.to(logs.device)

    def module(self, log_ratio: Tensor) -> Kernel:
        """The kernel as an ordinary module on the user's inputs, which can be fitted further."""
        if len(self.lengthscale):
            prior = log_normal("lengthscale", self.lengthscale, 1.5)
            kernel = self.build(**prior, **self._options()).to(self.lengthscale)
            kernel.lengthscale = self.lengthscale * log_ratio.exp()
        else:
            kernel = self.build()
        return kernel if self.chart is None else StandardizedKernel(kernel, self.chart)


def typical_lengthscale(measure: Measure) -> Tensor:
    """sqrt(d) / 2 on the unit cube, and in proportion to the spread of any other measure."""
    draws = measure.sample(512, seed=0, method="sobol").detach()
    lower, upper = draws.quantile(draws.new_tensor([0.05, 0.95]), dim=0)
    whole = measure.bounds.detach().diff(dim=0)[0]
    whole = torch.where(whole > 1e-150, whole, 1.0)  # an input that is held fixed
    span = torch.where(upper > lower, (upper - lower) / 0.9, whole)
    return span * math.sqrt(measure.dim) / 2


def _product_families(measure: Measure, chart: Measure | None) -> list[Family]:
    lengthscale = typical_lengthscale(measure)
    rows = [
        (f"Matérn-{int(2 * nu)}/2", nu, partial(ProductMaternKernel, nu))
        for nu in (0.5, 1.5, 2.5, 3.5)
    ]
    rows.append(("RBF", math.inf, partial(RBFKernel)))
    where = "" if chart is None else " in standard coordinates"
    return [Family(name + where, nu, make, lengthscale, measure, chart) for name, nu, make in rows]


def families(measure: Measure, X: Tensor, charts: bool = True) -> list[Family]:
    """The families for a probability measure and nodes ``X``.

    The first is the roughest, and the last has a nugget. Without ``charts``, all see the user's
    coordinates.
    """
    if isinstance(measure, UniformSphere) and measure.dim == 3:
        one = X.new_ones(1)
        found = [
            Family("Sobolev-3/2", 0.5, SphereSobolevKernel, one[:0], measure),
            Family("Matérn-3/2", 1.5, partial(MaternKernel, 1.5), one, measure),
            Family("Matérn-5/2", 2.5, partial(MaternKernel, 2.5), one, measure),
            Family("RBF", math.inf, SphereRBFKernel, one, measure),
        ]
    else:
        found = _product_families(measure, None)
        factors = getattr(measure, "factors", [measure])
        curved = any(isinstance(factor, Continuous) for factor in factors)
        tilted = any(isinstance(f, Gaussian) and len(f.blocks()) < f.dim for f in factors)
        # Whether f is simpler in the user's coordinates or in standard ones is for the data to say.
        if charts and (curved or tilted) and _is_covered(measure, X):
            found = _product_families(measure.standard(), measure) + found[1::3]
    return [*found, replace(found[2], name=f"{found[2].name} with a nugget", nugget=True)]


def _is_covered(measure: Measure, X: Tensor) -> bool:
    """Whether standard coordinates keep the nodes apart, as they do inside the support."""
    back = measure.unstandardize(measure.standardize(X))
    return bool(((back - X).abs() <= 1e-3 * typical_lengthscale(measure)).all())
