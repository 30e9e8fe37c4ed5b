"""What the families of the default inference share: coordinates, lengthscales, a mean and noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed_forward
from pn_torch.families.gram import ProductForm, ProductGram
from pn_torch.functionals import Atom, Evaluation, Functional, Integral
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.prior import Prior
from pn_torch.inference.family import Family
from pn_torch.inference.gram import Gram, with_noise
from pn_torch.inference.rules import is_pool
from pn_torch.inference.warps import Logarithm, Warp
from pn_torch.kernels import ProductMaternKernel, StandardizedKernel
from pn_torch.measures import Measure
from pn_torch.measures.scores import normal_inputs
from pn_torch.models.hyperparameters import log_normal, log_scale

# Prior standard deviations of the log lengthscales: one factor that they share, and each its own.
# A pool's many features would otherwise let a few values be explained by chance.
_SHARED, _OWN, _OWN_IN_POOL = 1.0, 1.0, 0.4

#: The median and the standard deviation of the log of a noise variance, over the kernel's scale.
LOG_NOISE, NOISE_WIDTH = -5.0, 4.0

# Changes of all log lengthscales that are tried first: without a hint, and around one.
_SCAN, _NEAR = (0.0, -1.0, -2.0, -3.5, 1.0), (0.0, -0.7, 0.7)


def typical_lengthscale(measure: Measure) -> Tensor:
    """sqrt(d) / 2 on the unit cube, and in proportion to the spread of any other measure."""
    draws = measure.sample(512, seed=0, method="sobol").detach()
    lower, upper = draws.quantile(draws.new_tensor([0.05, 0.95]), dim=0)
    whole = measure.bounds.detach().diff(dim=0)[0]
    whole = torch.where(whole > 1e-150, whole, 1.0)  # an input that is held fixed
    span = torch.where(upper > lower, (upper - lower) / 0.9, whole)
    return span * math.sqrt(measure.dim) / 2


class Chart:
    """Coordinates in which a kernel sees a probability measure.

    Args:
        measure: The measure.
        label: What the diagnostics call its standard coordinates. Without one, the coordinates
            are the user's own.

    Attributes:
        space: The measure in these coordinates.
        lengthscale: The ``d`` prior medians of the lengthscales.
        normal: ``d`` flags for the inputs whose standard coordinates are normal scores.
    """

    def __init__(self, measure: Measure, label: str = "") -> None:
        self.measure, self.label = measure, label
        self.space = measure.standard() if label else measure
        self.lengthscale = typical_lengthscale(self.space)
        self.normal = normal_inputs(measure)

    def __call__(self, X: Tensor) -> Tensor:
        return self.measure.standardize(X) if self.label else X


@dataclass(frozen=True, eq=False)
class Setting:
    """What all families of one fit have in common.

    Attributes:
        X: The ``n x d`` nodes.
        degree: The degree of the unknown polynomial mean.
        learn_noise: Whether the values have noise of an unknown variance.
        control: Maps points to the ``... x 1`` values of a function whose integral is 0. It joins
            the mean's basis, and travels as a last coordinate that the kernel does not see.
        noisy: Whether the values have noise, known or not.
    """

    X: Tensor
    degree: int = 0
    learn_noise: bool = False
    control: Callable[[Tensor], Tensor] | None = None
    noisy: bool = False

    def polynomial(self) -> PolynomialMean:
        """A new module for the mean, without the control."""
        return PolynomialMean(self.degree, torch.stack([self.X.amin(0), self.X.amax(0)]))

    @cached_property
    def mean(self) -> PolynomialMean:
        """The mean on a family's coordinates."""
        plain = self.polynomial()
        return plain if self.control is None else _WithControl(self.degree, plain.bounds)


class _WithControl(PolynomialMean):
    """A polynomial in all coordinates but the last, plus a multiple of the last."""

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        monomials = super().basis(atom.select(range(atom.dim - 1)), outputs, num_outputs)
        return torch.cat([monomials, atom.X[..., None, -1:]], -1)


@dataclass(frozen=True, eq=False)
class Stationary(Family):
    """A product Matérn kernel, or RBF, with one lengthscale for each input.

    theta holds the log lengthscales over their medians, then any ``extra`` parameters, then the log
    noise if it is learnt. A new family is a subclass with a ``label``, the prior of its extra
    parameters, and a ``shaped`` kernel.

    Attributes:
        setting: The nodes and the options.
        chart: The kernel's coordinates.
        nu: Its smoothness.
        logarithm: Whether it models log |f|.
    """

    setting: Setting
    chart: Chart
    nu: float = math.inf
    logarithm: bool = False

    #: What the diagnostics add to the kernel's name.
    label: ClassVar[str] = ""
    #: Whether the kernel is a ``module`` that has exact integrals wherever a product kernel has.
    has_embeddings: ClassVar[bool] = True
    #: Whether its winning shows that the function is harder in some places than in others.
    is_local: ClassVar[bool] = False
    #: Whether the kernel has a ``product_form``, which is quicker to search. It is not inherited.
    is_product: ClassVar[bool] = True

    @cached_property
    def kind(self) -> str:  # type: ignore[override]
        parts = self.label, self.chart.label and f"in {self.chart.label}"
        return " ".join(filter(None, [*parts, "on the logarithm" * self.logarithm]))

    @property
    def name(self) -> str:  # type: ignore[override]
        kernel = "RBF" if math.isinf(self.nu) else f"Matérn-{int(2 * self.nu)}/2"
        return f"{kernel} {self.kind}".strip()

    @property
    def lengthscale(self) -> Tensor:
        """The prior medians."""
        return self.chart.lengthscale

    def extra_root(self) -> Tensor:
        """The root of the prior covariance of the extra parameters."""
        return self.lengthscale.new_zeros(0, 0)

    def extra_starts(self) -> Tensor:
        """Values of the extra parameters to try first, one in each row."""
        return self.lengthscale.new_zeros(1, len(self.extra_root()))

    def shaped(self, kernel: Kernel, extra: Tensor) -> Kernel:
        """The family's kernel, from the stationary one and the extra parameters."""
        return kernel

    def stationary(self, **options: Any) -> Kernel:
        """The stationary kernel, from GPyTorch's keywords."""
        return (
            RBFKernel(**options) if math.isinf(self.nu) else ProductMaternKernel(self.nu, **options)
        )

    @cached_property
    def root(self) -> Tensor:  # type: ignore[override]
        noise = self.lengthscale.new_tensor([NOISE_WIDTH] * self.setting.learn_noise).diag()
        width = _OWN_IN_POOL if is_pool(self.chart.measure) else _OWN
        own = shared_and_own(self.lengthscale, _SHARED, width)
        return torch.block_diag(own, self.extra_root(), noise)

    def split(self, theta: Tensor) -> tuple[Tensor, ...]:
        """The parts of theta for the lengthscales, the extra parameters and the noise."""
        return theta.tensor_split(
            [len(self.lengthscale), len(self.root) - self.setting.learn_noise]
        )

    def noise(self, theta: Tensor) -> Tensor:
        """The learnt noise variance over the kernel's scale, or 0."""
        return (LOG_NOISE + self.split(theta)[2]).exp().sum(0, keepdim=True)

    def kernel(self, theta: Tensor) -> Kernel:
        """The kernel on the family's coordinates, differentiable in ``theta``."""
        ratios, extra, _ = self.split(theta)
        kernel = self.stationary(ard_num_dims=len(ratios), lengthscale_constraint=_LOG_SCALE)
        del kernel.raw_lengthscale
        kernel.raw_lengthscale = (self.lengthscale.log() + ratios).unsqueeze(0)
        return self.shaped(kernel, extra)

    def module(self, theta: Tensor) -> Kernel:
        """The kernel as an ordinary module on the user's inputs, which can be fitted further."""
        ratios, extra, _ = self.split(theta)
        prior = log_normal("lengthscale", self.lengthscale, 1.5)
        kernel = self.stationary(ard_num_dims=len(ratios), **prior).to(theta)
        kernel.lengthscale = self.lengthscale * ratios.exp()
        kernel = self.shaped(kernel, extra)
        return StandardizedKernel(kernel, self.chart.measure) if self.chart.label else kernel

    def process(self, theta: Tensor) -> Prior:
        kernel, dim = self.kernel(theta), self.width
        if self.setting.control is not None:
            kernel.active_dims = torch.arange(dim, device=theta.device)
            dim += 1
        return Prior(kernel, self.setting.mean, dim, self.noise(theta))

    def gram(self, observed: Functional) -> Gram:
        if not vars(type(self)).get("is_product"):
            return super().gram(observed)
        return ProductGram(
            observed.blocks[0][0].atom.X[:, : self.width], self.nu, self.product_form
        )

    def covariance(self, theta: Tensor, observed: Functional) -> Tensor:
        atom = observed.blocks[0][0].atom.select(range(self.width))
        return with_noise(embed_forward(self.kernel(theta), Pair(atom, atom)), self.noise(theta))

    def product_form(self, theta: Tensor) -> ProductForm:
        """The kernel's parameters, if it ``is_product``."""
        noise = self.noise(theta) if self.setting.learn_noise else None
        return ProductForm(theta[: self.width].exp().mul_(self.lengthscale), noise=noise)

    @cached_property
    def width(self) -> int:
        return self.setting.X.shape[-1]

    def coordinates(self, X: Tensor) -> Tensor:
        """The user's points as the kernel sees them."""
        return self.chart(X)

    def pull(self, functional: Functional) -> Functional:
        X, control = functional.blocks[0][0].atom.X, self.setting.control
        Z = self.coordinates(X)
        return Evaluation(Z if control is None else torch.cat([Z, control(X)], -1))

    def summands(self, X: Tensor) -> Functional:
        """As :meth:`pull`, for the points of a sum that stands for an integral."""
        Z = self.coordinates(X)
        return Evaluation(torch.nn.functional.pad(Z, (0, int(self.setting.control is not None))))

    def integral(self, space: Measure) -> Functional:
        """The integral against a measure on the family's coordinates."""
        if self.setting.control is None:
            return Integral(space)
        return Integral(space, dims=range(space.dim), at=self.lengthscale.new_zeros(1, 1))

    def warp(self, Y: Tensor) -> Warp:
        return Logarithm(Y) if self.logarithm else Warp(Y)

    def roughest(self) -> Stationary:
        return replace(self, nu=0.5)

    def starts(self, best: tuple[Family, Tensor] | None) -> Tensor:
        other, theta = best or (None, None)
        extras, d = self.extra_starts(), len(self.lengthscale)
        ratios, noise = extras.new_zeros(d), extras.new_zeros(int(self.setting.learn_noise))
        if isinstance(other, Stationary) and theta is not None:
            ratios, extra, noise = other.split(theta[: len(other.root)])
            ratios = ratios if len(ratios) == d else ratios.mean().expand(d)
            extras = extra.unsqueeze(0) if other.kind == self.kind else extras
        if isinstance(other, Stationary) and other.kind == self.kind:
            lengths = [ratios + shift for shift in _NEAR]
        else:
            lengths = [ratios + shift for shift in (_NEAR if other else _SCAN)]
            lengths += [0 * ratios] * (other is not None)
        rows = [torch.cat([length, extras[0], noise]) for length in lengths]
        return torch.stack(rows + [torch.cat([lengths[-1], e, noise]) for e in extras[1:]])


_LOG_SCALE = log_scale()


def shared_and_own(like: Tensor, shared: float, own: float) -> Tensor:
    """The root of the covariance of ``len(like)`` numbers with a common part and their own."""
    return torch.linalg.cholesky(shared**2 + own**2 * torch.eye(len(like)).to(like))
