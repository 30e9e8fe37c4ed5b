"""The base of the default's families and of a user's: lengthscales, a trend, a mean and noise."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed
from pn_torch.families.gram import plus, product_form
from pn_torch.families.setting import Chart, Setting
from pn_torch.families.trend import TrendKernel
from pn_torch.functionals import Atom, Evaluation, Functional, Integral, Term
from pn_torch.gp.means import UnknownMean
from pn_torch.gp.prior import Prior
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.gram import ClosedForm, ClosedGram, Gram, with_noise
from pn_torch.inference.rules import inner_rule, is_pool, stencil
from pn_torch.inference.warps import Logarithm, Warp
from pn_torch.kernels import ProductMaternKernel, StandardizedKernel
from pn_torch.kernels.standardized import CornersKernel
from pn_torch.measures import Empirical, Measure
from pn_torch.models.hyperparameters import log_normal, log_scale
from pn_torch.tensors import Array, on_host

#: The values of nu that are tried.
SMOOTHNESS = (0.5, 1.5, 2.5, 3.5, math.inf)

#: The most inputs for a jump, a pole or a heavy tail.
FEATURE_DIM = 6

# The points that stand for an observed integral: over all inputs, and over some.
_SUMMED, _PARTIAL = 512, 32

# A family with extra parameters needs this many nodes for each of them, and for one more.
_NODES_PER_EXTRA = 2

# The median and the standard deviation of the log of a trend's variance, over the kernel's scale.
_LOG_TREND, _TREND_WIDTH = 3.0, 6.0

# Prior standard deviations of the log lengthscales: one factor that they share, and each its own.
# A pool's many features would otherwise let a few values be explained by chance.
_SHARED, _OWN, _OWN_IN_POOL = 1.0, 1.0, 0.4

# The correlation of the own parts of two labels of one input.
_KIN = 0.7

#: The median and the standard deviation of the log of a noise variance, over the kernel's scale.
LOG_NOISE, NOISE_WIDTH = -5.0, 4.0

# Changes of all log lengthscales that are tried first: without a hint, and around one.
_SCAN, _NEAR = (0.0, -1.0, -2.0, -3.5, 1.0), (0.0, -0.7, 0.7)


@dataclass(frozen=True, eq=False)
class Family(ProcessFamily):
    """A product Matérn kernel, or RBF, with one lengthscale for each input. Subclass it.

    A subclass gives any of :meth:`trend`, :meth:`shaped` and :meth:`variants`, and says how many
    ``parameters`` those take. theta holds the log lengthscales over their medians, then those
    ``extra`` parameters, then the log noise if it is learnt.

    Attributes:
        setting: The table and the options.
        chart: The kernel's coordinates.
        nu: Its smoothness.
        logarithm: Whether it models ``log |f|``.
        parameters: The number of the subclass's own parameters. Each has a standard normal prior.

    Example:
        >>> class Decay(pn.families.Family):
        ...     parameters = 1
        ...
        ...     def trend(self, X, parameters):
        ...         return (-3 * parameters[0].exp() * X).exp()
        >>> X = torch.tensor([0.3, 0.45, 0.6, 0.7, 0.85, 1.0], dtype=torch.float64)
        >>> result = pn.integrate_data(X, 8 * (-8 * X).exp(), pn.Uniform(0, 1), families=[Decay])
        >>> round(result.mean.item(), 2)
        1.0
    """

    setting: Setting
    chart: Chart
    nu: float = math.inf
    logarithm: bool = False

    parameters: ClassVar[int] = 0
    #: What the diagnostics add to the kernel's name.
    label: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if "label" not in vars(cls) and cls.__module__.partition(".")[0] != "pn_torch":
            cls.label, cls.optional, cls.refines = f"with {cls.__name__}", False, False
            cls.is_given = True
        if "trend" in vars(cls):
            cls.has_embeddings = False

    @classmethod
    def variants(cls, setting: Setting) -> Iterator[Family]:
        """The forms that it takes for a table; none if it does not apply."""
        return cls.ladder(setting, setting.charts.own)

    @classmethod
    def ladder(
        cls,
        setting: Setting,
        chart: Chart,
        logarithm: bool = False,
        nus: Sequence[float] = SMOOTHNESS,
        **fields: Any,
    ) -> Iterator[Family]:
        """The family at each smoothness. An optional one needs nodes for its extra parameters."""
        rungs = [cls(setting, chart, nu, logarithm, **fields) for nu in nus]
        extra = len(rungs[0].extra_root()) * cls.optional
        if not extra or setting.informative >= _NODES_PER_EXTRA * (extra + 1):
            yield from rungs

    def trend(self, X: Tensor, parameters: Tensor) -> Tensor | None:
        """``... x p`` functions of ``... x d`` points, whose unknown multiples f may hold."""
        return None

    @property
    def _has_trend(self) -> bool:
        return type(self).trend is not Family.trend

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
        widths = [1.0] * self.parameters + [_TREND_WIDTH] * self._has_trend
        return self.lengthscale.new_tensor(widths).diag()

    def extra_starts(self) -> Tensor:
        """Values of the extra parameters to try first, one in each row."""
        steps = torch.eye(len(self.extra_root())).to(self.lengthscale)[: self.parameters]
        return torch.cat([steps.new_zeros(1, steps.shape[-1]), steps, -steps])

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
        own = shared_and_own(self.lengthscale, _SHARED, width, self.chart.corners.inputs)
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
        kernel.blur = vars(self).get("_blur", 0.0)
        del kernel.raw_lengthscale
        kernel.raw_lengthscale = (self.lengthscale.log() + ratios).unsqueeze(0)
        return self._whole(kernel, extra)

    def _whole(self, stationary: Kernel, extra: Tensor) -> Kernel:
        kernel = self.shaped(stationary, extra)
        if not self._has_trend:
            return kernel
        trend = partial(_trend_of, self, extra[: self.parameters])
        return TrendKernel(kernel, trend, self.chart(self.setting.X), _LOG_TREND + extra[-1])

    def module(self, theta: Tensor) -> Kernel:
        """The kernel as an ordinary module on the user's inputs, which can be fitted further."""
        ratios, extra, _ = self.split(theta)
        prior = log_normal("lengthscale", self.lengthscale, 1.5)
        kernel = self.stationary(ard_num_dims=len(ratios), **prior).to(theta)
        kernel.lengthscale = self.lengthscale * ratios.exp()
        kernel = self._whole(kernel, extra)
        kernel = CornersKernel(kernel, self.chart.corners) if self.chart.corners else kernel
        return StandardizedKernel(kernel, self.chart.measure) if self.chart.label else kernel

    @property
    def mean(self) -> UnknownMean:
        """The mean on the family's coordinates."""
        return self.setting.mean

    def process(self, theta: Tensor) -> Prior:
        kernel, dim = self.kernel(theta), self.width
        if self.setting.control is not None:
            if kernel.active_dims is None:
                kernel.active_dims = torch.arange(dim, device=theta.device)
            dim += 1
        return Prior(kernel, self.mean, dim, self.noise(theta))

    def gram(self, observed: Functional) -> Callable[[Array], Gram]:
        if not ("closed_form" in vars(type(self)) and observed.is_values):
            return super().gram(observed)
        Z = on_host(observed.blocks[0][0].atom.X[:, : self.width])
        form = self.closed_form(Z)
        noisy = plus(form, np.eye(len(Z)), -1, LOG_NOISE) if self.setting.learn_noise else form
        return partial(ClosedGram, noisy)

    def basis(self, observed: Functional) -> Tensor:
        if type(self).process is not Family.process:
            return super().basis(observed)
        return observed.apply(lambda atom, i: self.mean.basis(atom, i, 1), 1)

    def covariance(self, theta: Tensor, observed: Functional) -> Tensor:
        if not observed.is_values:
            return super().covariance(theta, observed)
        atom = observed.blocks[0][0].atom.select(range(self.width))
        return with_noise(embed(self.kernel(theta), Pair(atom, atom)), self.noise(theta))

    def closed_form(self, Z: Array) -> ClosedForm:
        """The kernel at the nodes' ``n x width`` coordinates, with its derivatives in theta.

        It makes a search several times quicker than autograd, but only for a class that defines it
        itself: a subclass may have changed the kernel. This one is that of :meth:`stationary`.
        """
        return product_form(Z[:, : len(self.lengthscale)], self.nu, on_host(self.lengthscale))

    @cached_property
    def width(self) -> int:
        return self.chart.space.dim

    def coordinates(self, X: Tensor) -> Tensor:
        """The user's points as the kernel sees them."""
        return self.chart(X)

    def pull(self, functional: Functional) -> Functional:
        if self._is_direct and self.has_embeddings:
            return functional
        return Functional([sum(map(self._pulled, block), ()) for block in functional.blocks])

    @property
    def _is_direct(self) -> bool:
        """Whether the kernel sees the user's points as they are."""
        same = type(self).coordinates is Family.coordinates and not self.chart.label
        return same and self.setting.control is None and not self.chart.corners

    def _pulled(self, term: Term) -> tuple[Term, ...]:
        """Values on the family's coordinates, whose weighted sum is the term."""
        atom, control = term.atom, self.setting.control
        if not atom.is_value:
            if self.logarithm:
                raise ValueError("A derivative or an integral of f is not linear in log |f|.")
            nodes = self.setting.X[:, list(atom.dims)]
            if (
                atom.measure
                and atom.dims == tuple(range(atom.dim))
                and not (any(atom.order) or control)
            ):
                whole = self.sum_over(*inner_rule(atom.measure, nodes, _SUMMED)[:2])
                return (replace(term, atom=next(whole.terms()).atom),)
            points, weights = stencil(
                atom, self.setting.X, lambda m: inner_rule(m, nodes, _PARTIAL)
            )
            values = (Atom(X, (0,) * atom.dim) for X in points.unbind(-2))
            terms = (Term(a, term.output, term.coefficient * w) for a, w in zip(values, weights))
            return sum(map(self._pulled, terms), ())
        Z = self.coordinates(atom.X)
        Z = Z if control is None else torch.cat([Z, control(atom.X)], -1)
        return (Term(Atom(Z, (0,) * Z.shape[-1]), term.output, term.coefficient),)

    def summands(self, X: Tensor) -> Functional:
        """As :meth:`pull` of values, in a sum that stands for the fit's own measure."""
        Z = self.coordinates(X)
        return Evaluation(torch.nn.functional.pad(Z, (0, int(self.setting.control is not None))))

    def integral(self, measure: Measure | None = None) -> Functional | None:
        if self.logarithm or not self.has_embeddings:
            return None
        if measure is None:
            return self.over(self.chart.space)
        return Integral(measure) if self._is_direct else None

    def over(self, space: Measure) -> Functional:
        """The integral against a measure on the family's coordinates, without the control."""
        if self.setting.control is None:
            return Integral(space)
        return Integral(space, dims=range(space.dim), at=self.lengthscale.new_zeros(1, 1))

    def sum_over(self, X: Tensor, weights: Tensor) -> Functional:
        """The weighted mean of ``N`` :meth:`summands`."""
        return self.over(Empirical(self.coordinates(X), weights))

    def warp(self, Y: Tensor) -> Warp:
        if not self.logarithm:
            return Warp(Y, self.setting.origin)
        return Logarithm(Y, None if self.setting.signed else self.setting.Y)

    def roughest(self, theta: Tensor) -> tuple[ProcessFamily, Tensor]:
        return self if self.nu == 0.5 else replace(self, nu=0.5), theta

    def shares_coordinates(self, other: ProcessFamily) -> bool:
        names = (field.name for field in dataclasses.fields(self) if field.name != "nu")
        same = type(other) is type(self) and not self.is_given
        return same and all(getattr(self, name) is getattr(other, name) for name in names)

    def blurred(self, width: float) -> ProcessFamily | None:
        kind, names = type(self), ("stationary", "kernel", "process")
        if self.nu != 0.5 or any(
            getattr(kind, name) is not getattr(Family, name) for name in names
        ):
            return None
        vars(new := copy.copy(self))["_blur"] = width
        return new

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        other, theta = best or (None, None)
        extras, d = self.extra_starts(), len(self.lengthscale)
        ratios, noise = extras.new_zeros(d), extras.new_zeros(int(self.setting.learn_noise))
        if isinstance(other, Family) and theta is not None:
            ratios, extra, noise = other.split(theta[: len(other.root)])
            ratios = ratios if len(ratios) == d else ratios.mean().nan_to_num().expand(d)
            extras = extra.unsqueeze(0) if other.kind == self.kind else extras
        lengths = ratios + ratios.new_tensor(_NEAR if other else _SCAN).unsqueeze(-1)
        if other and not (isinstance(other, Family) and other.kind == self.kind):
            lengths = torch.nn.functional.pad(lengths, (0, 0, 0, 1))
        # The first extras go with each of the lengths, and the others with the last.
        rows = torch.arange(len(lengths) + len(extras) - 1, device=lengths.device)
        lengths, extras = (
            lengths[rows.clamp_max(len(lengths) - 1)],
            extras[(rows + 1 - len(lengths)).relu()],
        )
        return torch.cat([lengths, extras, noise.expand(len(rows), -1)], -1)


_LOG_SCALE = log_scale()


def _trend_of(family: Family, parameters: Tensor, X: Tensor) -> Tensor | None:
    return family.trend(family.chart.corners.back(X), parameters)


def shared_and_own(like: Tensor, shared: float, own: float, inputs: Sequence[int] = ()) -> Tensor:
    """The root of the covariance of ``len(like)`` numbers with a common part and their own.

    Those that belong to one of the ``inputs``, as the flags of its labels do, share most of that.
    """
    same = torch.eye(len(like)).to(like)
    if len(set(inputs)) < len(inputs):
        owners = like.new_tensor(inputs[: len(like)])
        same = same.lerp((owners == owners.unsqueeze(-1)).to(like), _KIN)
    return torch.linalg.cholesky(shared**2 + own**2 * same)
