"""The priors that a PDE's fit chooses among."""

from __future__ import annotations

import math
from typing import Any

import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor

from pn_torch.functionals import Functional
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.warps import Warp
from pn_torch.kernels import RadialMaternKernel
from pn_torch.kernels.matern import MATERN_POLYNOMIALS
from pn_torch.methods.pde.check import Check
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.nodes import spacing
from pn_torch.methods.pde.stretch import Stretch
from pn_torch.methods.pde.tuning import TUNING
from pn_torch.models.hyperparameters import log_normal, log_scale


class Radial(ProcessFamily):
    """A Matérn kernel, or RBF beyond the smoothest, with an unknown ``mean``.

    theta holds the logarithms of the ``d`` lengthscales over the widths of the box.
    """

    def __init__(
        self,
        data: Collocation,
        nu: float,
        mean: PolynomialMean | None = None,
        stretch: Stretch | None = None,
    ) -> None:
        self.nu, self.stretch = nu if nu in MATERN_POLYNOMIALS else math.inf, stretch
        kernel = "RBF" if math.isinf(self.nu) else f"Matérn {nu}"
        self.kind = f"stretched {kernel}" if stretch else kernel
        self.widths, self.mean = data.widths, mean or PolynomialMean(0, data.bounds)
        self.name = f"{self.kind}, degree {self.mean.degree}"
        self.root = torch.full_like(self.widths, TUNING.prior_width).diag()
        self.shortest = _shortest(data, self.nu)
        self.bounds, self.least = (self.shortest, math.log(TUNING.longest)), data.least

    def lengthscale(self, theta: Tensor) -> Tensor:
        return self.widths * theta.exp()

    def process(self, theta: Tensor) -> Prior:
        kernel = self._kernel(lengthscale_constraint=log_scale())
        del kernel.raw_lengthscale  # a parameter would cut the graph
        kernel.raw_lengthscale = self.lengthscale(theta).log().unsqueeze(0)
        return Prior(kernel, self.mean, len(self.widths), theta.new_zeros(1))

    def module(self, theta: Tensor) -> Kernel:
        """The kernel as an ordinary module, which can be fitted further."""
        kernel = self._kernel(**log_normal("lengthscale", self.widths, TUNING.prior_width))
        return kernel.to(theta).initialize(lengthscale=self.lengthscale(theta))

    def _kernel(self, **options: Any) -> Kernel:
        options["ard_num_dims"] = len(self.widths)
        smooth = math.isinf(self.nu)
        return RBFKernel(**options) if smooth else RadialMaternKernel(self.nu, **options)

    def pull(self, functional: Functional) -> Functional:
        return self.stretch(functional) if self.stretch else functional

    def warp(self, Y: Tensor) -> Warp:
        warp = Warp(Y, origin=0.0)
        warp.unit = warp.unit.clamp_min(self.least)
        return warp

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        steps = torch.linspace(self.shortest, math.log(TUNING.longest), TUNING.starts + 2)
        return steps[1:-1, None].to(self.widths).expand(-1, len(self.widths))


class Fixed(Radial):
    """A kernel with nothing to fit, whose log lengthscale is ``above`` the shortest."""

    def __init__(self, data: Collocation, nu: float, above: float, stretch: Stretch | None) -> None:
        super().__init__(data, nu, stretch=stretch)
        self.name = self.kind = f"{self.kind}, fixed at {above}"
        self.root, self.above = self.root[:0, :0], above

    def lengthscale(self, theta: Tensor) -> Tensor:
        return self.widths * math.exp(self.shortest + self.above)

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        return self.root.new_zeros(1, 0)


def reference(data: Collocation, stretch: Stretch | None) -> Radial:
    """A stable kernel, which measures how much each row matters."""
    return Fixed(data, data.order + 1.5, TUNING.reference, stretch)


def families(data: Collocation, check: Check, stretch: Stretch | None) -> list[Radial]:
    """The reference, Matérn kernels that are just smooth enough, and RBF; last with a polynomial.

    A very smooth solution is limited by rounding, in proportion to the kernel's scale. A polynomial
    mean takes most of that scale away. A problem that amplifies, or has one input, gets one of a
    high degree too. Waves need a lengthscale of a few spacings, which left-out nodes do not reveal.
    """
    nus = [nu for nu in (data.order + 0.5, data.order + 2.5) if nu in MATERN_POLYNOMIALS]
    dim, rows = len(data.widths), min(len(data.Y), TUNING.searched)
    most = rows / TUNING.rows_per_coefficient
    degree = sum(math.comb(dim + p, p) <= most for p in range(1, TUNING.degree + 1))
    result = [reference(data, stretch), *(Radial(data, nu, None, stretch) for nu in nus)]
    for mean in (None, PolynomialMean(degree, data.bounds)):
        result.append(Radial(data, math.inf, mean, stretch))
    if check.amplified.numel() or dim == 1:
        result.append(Radial(data, math.inf, check.mean(rows)))
        result[-1].kind = "spectral"  # so it is tried whichever kernel wins
    if check.amplified.numel():
        result += [Fixed(data, math.inf, above, None) for above in TUNING.short]
    return result


def _shortest(data: Collocation, nu: float) -> float:
    """The least theta. Below it, wiggles between the nodes can satisfy the equation.

    For a Matérn kernel, the spectral mass of the right-hand side at the spacing h of the nodes is
    (h / l)^a with a = 2 (nu - order) + d. It must stay below the mass l^(2 order) of a trend.
    """
    spare, dim, (least, more) = nu - data.order, len(data.widths), TUNING.shortest
    power = 1 / (1 + 2 * data.order / (2 * spare + dim))
    return math.log((least + more / spare) * spacing(data.sizes[-1], dim) ** power)
