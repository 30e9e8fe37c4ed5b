"""What is to be decided: the choices, the random inputs, the objective and the constraints."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pn_torch.design.acquisition.space import as_space, candidates, in_order, nearest
from pn_torch.measures import Measure, Product, Uniform, as_measure
from pn_torch.measures.composite import product
from pn_torch.measures.scores import factors_of
from pn_torch.measures.substitution import has_region
from pn_torch.quantities import Mean, Quantity
from pn_torch.quantities.base import as_quantities, checked_inputs
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.transformed import name_of
from pn_torch.tensors import as_number, map_tensors

# The box of the points x + w leaves out this much of the noise on each side.
_LEFT_OUT = 0.1


@dataclass(frozen=True)
class Constraint:
    """A limit on a quantity of one output, which a decision must keep.

    Args:
        quantity: One of :mod:`pn_torch.quantities` that is one number.
        output: The output's index or name. A quantity with a ``transform`` reads them all.
        at_most: The largest value allowed.
        at_least: The least. Give either limit, or both.

    Example:
        >>> rare = pn.Constraint(pn.quantities.Probability(below=0), "margin", at_most=1e-3)
        >>> print(rare)
        Probability below 0 (margin) at most 0.001
    """

    quantity: Quantity
    output: int | str = 0
    _: KW_ONLY
    at_most: float | None = None
    at_least: float | None = None

    def __post_init__(self) -> None:
        _check_one(self.quantity, self.output)
        if not self.limits:
            raise ValueError("A constraint needs a limit: give at_most=, at_least=, or both.")
        lower, upper = self.quantity.bounds
        for name, limit in self.limits.items():
            if not lower < (number := as_number(limit, name)) < upper:
                raise ValueError(
                    f"{name} must be one number strictly between {lower:g} and {upper:g} for the "
                    f"quantity {self.quantity.name!r}, but is {limit!r}."
                )
            vars(self)[name] = number
        if self.limits.get("at_least", -math.inf) >= self.limits.get("at_most", math.inf):
            raise ValueError(f"at_least must be below at_most, but the constraint is: {self}.")

    @property
    def limits(self) -> dict[str, float]:
        both = {"at_least": self.at_least, "at_most": self.at_most}
        return {name: limit for name, limit in both.items() if limit is not None}

    def __str__(self) -> str:
        sides = (f"{name.replace('_', ' ')} {limit:.12g}" for name, limit in self.limits.items())
        return f"{Goal(self.quantity, self.output, 1).name} {' and '.join(sides)}"


def _check_one(quantity: Quantity, output: int | str) -> None:
    if len(as_quantities(quantity)) > 1 or not isinstance(quantity, Quantity):
        raise TypeError(f"A decision takes one quantity at a time, not the list {quantity!r}.")
    if isinstance(output, bool) or not isinstance(output, int | np.integer | str):
        raise TypeError(f"output must be an index or a name, but is {output!r}.")
    if quantity.transform is not None and output != 0:
        raise ValueError(f"A quantity with a transform reads all outputs, so omit {output=}.")
    if quantity.with_noise:
        raise ValueError(
            "A decision takes no quantity with with_noise. Make the simulator's randomness an "
            "input, or let f return the number to average, such as a flag for passing a limit."
        )
    if quantity.given_success or quantity.failed_as is not None:
        raise ValueError(
            "A decision takes no quantity with given_success or failed_as. It keeps away from "
            "where runs fail, and pn.Constraint(Q.Failure(), at_most=...) says how far."
        )
    if quantity.of_runs:
        return
    values = torch.arange(8, dtype=torch.float64)
    if type(quantity).of is Quantity.of or quantity.of(values, values / 28).numel() != 1:
        raise ValueError(
            f"The quantity {quantity.name!r} cannot serve a decision, which needs one number from "
            "the distribution of an output's values."
        )


class Goal(NamedTuple):
    """``sign`` times a quantity is to be large, or at least ``sign`` times a ``limit``."""

    quantity: Quantity
    output: int | str
    sign: int
    limit: float | None = None

    @property
    def name(self) -> str:
        own = f"output {self.output}" if isinstance(self.output, int) else self.output
        transform = self.quantity.transform
        if self.quantity.of_runs:
            return self.quantity.name
        return f"{self.quantity.name} ({own if transform is None else name_of(transform)})"


@dataclass(frozen=True, eq=False)
class Problem:
    """A decision under uncertainty.

    Attributes:
        choices: A measure on whose support x lies.
        measure: The probability measure of w.
        dims: The inputs of f that w occupies; ``None`` if f takes x + w.
        objective: What is to be best.
        constraints: What must hold.
    """

    choices: Measure
    measure: Measure
    dims: tuple[int, ...] | None
    objective: Goal
    constraints: tuple[Constraint, ...]

    @classmethod
    def of(
        cls,
        bounds: Any,
        measure: Any,
        objective: Goal,
        constraints: Constraint | Sequence[Constraint],
        perturb: bool,
    ) -> Problem:
        """From a user's arguments, checked. The inputs of f are x and then w, or x + w."""
        objective = objective._replace(quantity=objective.quantity or Mean())
        _check_one(objective.quantity, objective.output)
        if objective.quantity.of_runs:
            raise ValueError("Failure() can be a decision's constraint, but not its objective.")
        given = tuple(constraints) if isinstance(constraints, list | tuple) else (constraints,)
        if not all(isinstance(each, Constraint) for each in given):
            raise TypeError(
                "constraints must list objects such as pn.Constraint(Q.Probability(below=0), "
                f"output=1, at_most=1e-3), but is {constraints!r}."
            )
        if measure is None:
            raise TypeError(
                "A decision needs the measure of f's random inputs. If f draws its own random "
                "numbers and takes x alone, pass perturb=True and no noise: pn.Product(0, 0) for "
                "two decisions."
            )
        choices, measure = _as_choices(bounds), as_measure(measure)
        if has_region(choices) or has_region(measure):
            raise ValueError(
                "A decision takes no region with infinite or dependent limits. Give x a box, with "
                "a constraint for any further limit, and w a probability measure."
            )
        checked_inputs(measure, [objective.quantity, *(each.quantity for each in given)])
        choices, measure = (
            map_tensors(part, Tensor.detach).normalized() for part in (choices, measure)
        )
        device = max(choices.device, measure.device, key=lambda own: own.type != "cpu")
        choices, measure = choices.to(device), measure.to(device)
        if not (points := candidates(choices, 64, 0)).ne(points[0]).any():
            raise ValueError("bounds allow only one decision, so there is nothing to decide.")
        if perturb:
            return cls(choices, _as_noise(measure, choices), None, objective, given)
        dims = tuple(range(choices.dim, choices.dim + measure.dim))
        return cls(choices, measure, dims, objective, given)

    def to(self, device: torch.device) -> Problem:
        return replace(self, choices=self.choices.to(device), measure=self.measure.to(device))

    @property
    def goals(self) -> list[Goal]:
        """The objective, and then each limit."""
        return [self.objective] + [
            Goal(each.quantity, each.output, 1 if side == "at_least" else -1, limit)
            for each in self.constraints
            for side, limit in each.limits.items()
        ]

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.measure)

    @property
    def dim(self) -> int:
        """The number of inputs of f."""
        return self.choices.dim + len(self.dims or ())

    @property
    def kept(self) -> list[int]:
        """Those of them that hold x."""
        return [i for i in range(self.dim) if i not in (self.dims or ())]

    @property
    def _order(self) -> list[int]:
        return np.argsort([*self.kept, *(self.dims or ())]).tolist()

    def points(self, x: Tensor, w: Tensor) -> Tensor:
        """The inputs of f, for decisions and values of w whose batches broadcast."""
        if self.dims is None:
            return x + w
        batch = np.broadcast_shapes(x.shape[:-1], w.shape[:-1])
        return torch.cat([x.expand(*batch, -1), w.expand(*batch, -1)], -1)[..., self._order]

    def decisions(self, X: Tensor) -> Tensor:
        """The decisions that are nearest to ``n x d`` inputs of f."""
        center = 0.0 if self.dims else self.measure.sample(64, 0, "sobol").median(0).values
        return nearest(self.choices, X[:, self.kept] - center)

    def law_at(self, x: Tensor, measure: Measure) -> Measure:
        """That of the inputs of f, at one decision and under a ``measure`` for w."""
        if self.dims is None:
            return measure.named(None).affine(x, torch.ones_like(x))
        fixed = Product(*x.unbind(), measure.named(None))
        return fixed if self._order == sorted(self._order) else fixed.marginal(self._order)

    @cached_property
    def space(self) -> Measure:
        """A measure that covers the inputs of f, for all decisions."""
        if self.dims is not None:
            both = Product(self.choices, self.measure)
            return both if self._order == sorted(self._order) else both.marginal(self._order)
        w = self.measure.sample(1024, 0, "sobol")
        ends = w.quantile(w.new_tensor([_LEFT_OUT, 1 - _LEFT_OUT]), dim=0)
        factors = factors_of(self.choices)
        parts = zip(factors, *(t.split([f.dim for f in factors], -1) for t in (w, ends)))
        moved = [_box(f.bounds + own) if noise.any() else f for f, noise, own in parts]
        return product(moved).named(self.choices.names)

    def __str__(self) -> str:
        best = "largest" if self.objective.sign > 0 else "least"
        noise = "added noise" if self.dims is None else "random inputs"
        given = " and ".join(map(str, self.constraints))
        return (
            f"the {best} {self.objective.name} over {self.choices.dim} decision(s), with {noise}"
            + f", given {given}" * bool(given)
        )


def _box(bounds: Tensor) -> Measure:
    return as_space(bounds) if (bounds[0] == bounds[1]).any() else Uniform(*bounds)


def _is_range(row: Any) -> bool:
    return isinstance(row, tuple) and np.shape(row) == (2,) and bool(row[0] < row[1])


def _as_choices(bounds: Any) -> Measure:
    """``2 x d`` bounds, a measure, or a dict of pairs and measures."""
    if not isinstance(bounds, Mapping):
        if isinstance(bounds, list | tuple) and len(bounds) != 2:
            raise ValueError(
                "bounds must be 2 x d, the lower bounds and then the upper ones, but has "
                f"{len(bounds)} rows. Or name each pair, as in {{'width': (1, 4)}}."
            )
        if isinstance(bounds, list | tuple) and all(map(_is_range, bounds)):
            raise ValueError(
                f"bounds={bounds!r} could be a range for each decision, as in SciPy, or two "
                "corners. Write lists, [[lower, lower], [upper, upper]], or name each range, as in "
                "{'width': (1, 4)}."
            )
        return as_space(bounds)
    parts = {}
    for name, given in bounds.items():
        try:
            parts[name] = as_space(given) if np.ndim(given) else given
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The bounds of {name!r} must be a pair (lower, upper), or a measure such as "
                f"pn.Categorical or pn.Empirical for a list of options. {error}"
            ) from None
    return as_measure(parts)


def _as_noise(measure: Measure, choices: Measure) -> Measure:
    """The measure with one input for each decision. Those that it does not name get no noise."""
    names = choices.names
    if names and measure.names and set(measure.names) < set(names):
        exact = as_measure({name: 0.0 for name in names if name not in measure.names})
        measure = Product(measure, exact)
    if measure.dim != choices.dim:
        raise ValueError(
            f"With perturb=True the noise is added to x, so it needs {choices.dim} inputs, but "
            f"the measure has {measure.dim}. In pn.Product or a dict, 0 stands for no noise."
        )
    measure = in_order(measure, names)
    moved = measure.sample(64, 0, "sobol").any(0)
    if measure.categories or any(moved[i] for i in choices.categories):
        raise ValueError(
            "perturb=True adds noise to x, which the labels of a Categorical rule out."
        )
    return measure
