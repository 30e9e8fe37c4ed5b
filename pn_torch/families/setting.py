"""What the families of one fit have in common: the table, its coordinates and the options."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.discrepancy.controls import left_by
from pn_torch.discrepancy.tail_index import bulk_of
from pn_torch.functionals import Atom
from pn_torch.gp.means import PolynomialMean
from pn_torch.gp.repeats import first_equal
from pn_torch.inference.rules import is_pool
from pn_torch.measures import Draws, Gaussian, Measure, NoExactRule, Uniform, UniformSphere
from pn_torch.measures.categorical import Corners
from pn_torch.measures.polynomials import Polynomials
from pn_torch.measures.scores import factors_of, normal_inputs, scored

# The most nodes for a family whose integral takes a sum over points.
_SUMMED = 2048

# Values whose sizes differ by less than this factor gain nothing from a logarithm.
_LEAST_RATIO = 1.3

# A peak towers if it lies so many times further from the median than the other extreme. The lowest
# quarter of the values must differ by this share of their size, which is more than rounding.
_TOWERS, _RESOLVED = 10.0, 1e-12

# The span behind a typical lengthscale, for a standard normal.
_NORMAL_SPAN = 3.65

# The span behind that of a label's flag. Two labels are then about as alike as two points that
# lie half of a box apart.
_LABEL_SPAN = 2.5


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
        corners: Whether labels go to the corners of a simplex. No family then sees an order
            among them, and there are ``D`` coordinates for ``d`` inputs.

    Attributes:
        corners: That last step.
        space: The measure in these coordinates.
        lengthscale: The ``D`` prior medians of the lengthscales.
        normal: ``D`` flags for the inputs whose standard coordinates are normal scores.
    """

    def __init__(self, measure: Measure, label: str = "", corners: bool = True) -> None:
        self.measure, self.label = measure, label
        space = measure.standard() if label else measure
        self.corners = Corners(space, corners)
        self.space, inputs = self.corners.space, self.corners.inputs
        self.lengthscale = typical_lengthscale(space)[inputs]
        self.lengthscale[self.corners.flags] = _LABEL_SPAN * math.sqrt(measure.dim) / 2
        self.normal = normal_inputs(measure)[inputs]
        self._last: tuple[Tensor, Tensor] | None = None

    @cached_property
    def draws(self) -> Tensor:
        """Points that stand for the measure in these coordinates."""
        return self.space.sample(512, seed=0, method="sobol").detach()

    @cached_property
    def mean_distance(self) -> Tensor:
        """That between two of the draws, in lengthscales."""
        draws = (self.draws - self.draws[0]) / self.lengthscale
        return torch.cdist(draws, draws).mean()

    @cached_property
    def polynomials(self) -> Polynomials | None:
        """Its orthonormal polynomials, if its inputs are independent."""
        with suppress(NoExactRule):
            return Polynomials(self.space)
        return None

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The ``d`` medians in these coordinates, and spreads that are a normal's deviations."""
        spread = self.lengthscale / (_NORMAL_SPAN * self.measure.dim**0.5 / 2)
        flags = self.normal.new_tensor(self.corners.flags)
        return self.draws.median(0).values.where(~flags, self.draws.mean(0)), spread

    def __call__(self, X: Tensor) -> Tensor:
        return self.corners(self._standardized(X))

    def back(self, Z: Tensor) -> Tensor:
        """The user's points at ``... x D`` coordinates."""
        Z = self.corners.back(Z)
        return self.measure.unstandardize(Z) if self.label else Z

    def _standardized(self, X: Tensor) -> Tensor:
        if not self.label:
            return X
        if X.requires_grad:
            return self.measure.standardize(X)
        # Each family asks for the same points in turn, and a distribution's functions are slow.
        last = self._last
        if last is None or not last[0].equal(X):
            last = self._last = X.clone(), self.measure.standardize(X)
        return last[1]


class Charts:
    """The coordinates in which families may see a probability measure.

    Attributes:
        own: The user's, but for labels.
        given: The user's, with one column for each input.
    """

    def __init__(self, measure: Measure) -> None:
        self.measure, self.own = measure, Chart(measure)
        self.given = Chart(measure, corners=False) if self.own.corners else self.own

    @cached_property
    def tails(self) -> Chart:
        """Independent normal scores for densities and Gaussians."""
        return Chart(self.measure, "standard coordinates")

    @cached_property
    def standard(self) -> Chart:
        """The same, if that is more than a change of units."""
        return self.tails if any(map(_is_curved, factors_of(self.measure))) else self.own

    @cached_property
    def scores(self) -> Chart:
        """Normal scores for boxes too."""
        boxed = any(isinstance(factor, Uniform) for factor in factors_of(self.measure))
        return Chart(scored(self.measure), "normal scores") if boxed else self.tails


def _is_curved(factor: Measure) -> bool:
    if isinstance(factor, Gaussian | Draws):
        return len(factor.blocks()) < factor.dim
    return isinstance(factor.standard(), Gaussian)


@dataclass(frozen=True, eq=False)
class Setting:
    """What a family is told of the fit that it takes part in.

    Attributes:
        X: The ``n x d`` nodes.
        Y: The ``n x k`` values.
        charts: The measure's coordinates.
        degree: The degree of the unknown polynomial mean.
        learn_noise: Whether the values have noise of an unknown variance.
        control: Maps points to the ``... x 1`` values of a function whose integral is 0. It joins
            the mean's basis, and travels as a last coordinate that the kernel does not see.
        noisy: Whether the values have noise, known or not.
        plain: Whether the fit wants bounded families with closed forms.
        linear: Whether it must be linear in the values, as where outputs differ by a constant.
        may_shift: Whether a logarithm may be taken from another origin than 0.
        only_values: Whether nothing else is observed. A derivative has no constant to take out.
        gradients: ``n x k x d`` derivatives in the user's coordinates, with NaN for those that are
            not known. They may be wrong, so only a family that wins by the values can use them.
    """

    X: Tensor
    Y: Tensor
    charts: Charts
    degree: int = 0
    learn_noise: bool = False
    control: Callable[[Tensor], Tensor] | None = None
    noisy: bool = False
    plain: bool = False
    linear: bool = False
    only_values: bool = True
    gradients: Tensor | None = None
    may_shift: bool = False

    @property
    def may_sum(self) -> bool:
        """Whether a family may lack closed forms, and so be integrated by a sum over points."""
        return not (self.plain or self.degree or self.control) and len(self.X) <= _SUMMED

    @property
    def on_sphere(self) -> bool:
        return isinstance(self.charts.measure, UniformSphere) and self.X.shape[-1] == 3

    @cached_property
    def informative(self) -> int:
        """The number of nodes, of which those on the largest plateau count as one."""
        return len(self.Y) + 1 - int(first_equal(self.Y).bincount(minlength=1).max())

    @cached_property
    def logarithms(self) -> tuple[bool, ...]:
        """``False``, and ``True`` if ``log |f - floor|`` is worth a model too."""
        # A logarithm would turn noise into a bias, and so what a pool's features leave unexplained.
        exact = self.may_sum and not (self.noisy or self.linear or is_pool(self.charts.measure))
        exact &= self.only_values
        return (False, True) if exact and (self.signed or self._towers) else (False,)

    @cached_property
    def signed(self) -> bool:
        """Whether each output keeps one sign, and varies in size."""
        signed, sizes = (self.Y > 0).all(0) | (self.Y < 0).all(0), self.Y.abs()
        return bool((signed & (sizes.amax(0) > _LEAST_RATIO * sizes.amin(0))).all())

    @property
    def _towers(self) -> bool:
        """Whether a peak towers over the other values, whose own zero is then of no account."""
        if not self.may_shift or self.Y.shape[-1] > 1:
            return False
        y = self.Y[:, 0] - self.Y.median()
        y = (y * (y.max() + y.min()).sign()).sort().values
        return bool(
            y[-1] > -_TOWERS * y[0] and y[len(y) // 4] - y[0] > _RESOLVED * self.Y.abs().min()
        )

    @cached_property
    def unexplained(self) -> Tensor:
        """The ``n x k`` values without the control's part, in which to look for a jump."""
        return self.Y if self.control is None else left_by(self.control(self.X), self.Y)

    @cached_property
    def origin(self) -> Tensor | float:
        """The ``k`` typical values. Growth would magnify a median that lies far out in a tail."""
        if not self.only_values:
            return 0.0
        return bulk_of(scored(self.charts.measure).standardize(self.X), self.Y).median(0).values

    @cached_property
    def chart(self) -> Chart:
        """The coordinates that suit most families."""
        return self.usable(self.charts.standard)

    def usable(self, chart: Chart) -> Chart:
        """``chart``, if the nodes stay distinct there, as they do strictly inside the support."""
        own, X = self.charts.own, self.X
        if self.degree or not chart.label:
            return own
        Z, back, lengthscale = chart(X), chart.back, self.charts.given.lengthscale
        close = (back(Z) - X).abs() <= 1e-3 * (lengthscale + (X - X.median(0).values).abs())
        at_end = (chart(back(Z + Z.sign())) - Z).abs() < 1e-3
        return chart if close.all() and not (at_end & (Z != 0))[:, chart.normal].any() else own

    def gradients_in(self, chart: Chart) -> Tensor:
        """The ``n x k x D`` gradients in a chart's coordinates, NaN where any term is not known."""
        corners = chart.corners
        found = self._standard_gradients(chart)[..., corners.inputs]
        return found.masked_fill(chart.normal.new_tensor(corners.flags), math.nan)

    def _standard_gradients(self, chart: Chart) -> Tensor:
        assert self.gradients is not None
        known = self.gradients.isfinite()
        # A count or a label is read through an index, which autograd takes for a constant.
        discrete = ~normal_inputs(scored(self.charts.measure))
        known = known & ~(discrete & ((self.gradients == 0) | ~known).all(0))
        if not chart.label:
            return self.gradients.where(known, math.nan)
        with torch.enable_grad():
            Z = chart.measure.standardize(self.X).clone().requires_grad_()
            X = chart.measure.unstandardize(Z)

        def pulled(vectors: Tensor) -> Tensor:
            rows = (torch.autograd.grad(X, Z, v, retain_graph=True)[0] for v in vectors.unbind(1))
            return torch.stack(list(rows), 1)

        # No terms cancel under these factors, so any that is missing shows.
        marks = torch.arange(2, X.shape[-1] + 2).to(X).log() * ~known
        return pulled(self.gradients.where(known, 0)).where(pulled(marks) == 0, math.nan)

    def polynomial(self) -> PolynomialMean:
        """A new module for the mean, without the control."""
        labels = self.charts.measure.categories
        return self._polynomial([i in labels for i in range(self.X.shape[-1])], self.X)

    def _polynomial(self, labels: list[bool], Z: Tensor) -> PolynomialMean:
        """That in the columns of the nodes ``Z`` that hold no labels."""
        columns = [i for i, flag in enumerate(labels) if not flag]
        bounds = torch.stack([Z.amin(0), Z.amax(0)])
        if not (self.degree and any(labels) and columns):
            return PolynomialMean(self.degree * bool(columns), bounds)
        return _InColumns(self.degree, bounds, columns)

    @cached_property
    def mean(self) -> PolynomialMean:
        """The mean on a family's coordinates."""
        own = self.charts.own
        plain = self._polynomial(own.corners.flags, own(self.X))
        return plain if self.control is None else _WithControl(plain)


class _InColumns(PolynomialMean):
    """A polynomial in some ``columns``."""

    def __init__(self, degree: int, bounds: Tensor, columns: list[int]) -> None:
        super().__init__(degree, bounds[:, columns])
        self.columns = columns

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        return super().basis(atom.select(self.columns), outputs, num_outputs)


class _WithControl(PolynomialMean):
    """A polynomial in all coordinates but the last, plus a multiple of the last."""

    def __init__(self, plain: PolynomialMean) -> None:
        super().__init__(plain.degree)
        self.plain = plain

    def basis(self, atom: Atom, outputs: Tensor, num_outputs: int) -> Tensor:
        monomials = self.plain.basis(atom.select(range(atom.dim - 1)), outputs, num_outputs)
        return torch.cat([monomials, atom.X[..., None, -1:]], -1)
