"""What every entry point returns."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.autograd import detached_copy
from pn_torch.embeddings import Method
from pn_torch.gp.process import Marginal
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.failures import Failures
from pn_torch.inference.model import ModelPosterior
from pn_torch.inference.posterior import Fitted, Posterior
from pn_torch.inference.subspace import Direction, directions
from pn_torch.measures import Measure
from pn_torch.measures.labels import output_index
from pn_torch.measures.reading import read_table
from pn_torch.models.names import name_model
from pn_torch.tensors import ArrayLike, as_count, as_points

_PRINTED_ROWS = 8
_WINDOWED = (
    "This is approximate: each output used only the values of its most correlated neighbours. "
    "The variance is the true error of that rule."
)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """One distribution over ``[batch] x m`` integrals, and how it was reached.

    ``mean``, ``variance``, ``covariance``, ``interval`` and ``rsample`` all describe that
    distribution, with its heavy tails and any allowance for a wrong model or an approximation.

    Attributes:
        distribution: The distribution itself.
        model: The fitted function as a BoTorch model, as unsure as :meth:`predict` is.
        X: The nodes, ``n x d``.
        Y: The values there, ``n x m``.
        model_variance: The GP's own share of the variance.
        method: How the integral was computed, such as ``"closed form"`` or ``"discretised"``.
        converged: Whether a tolerance was asked for and met.
        reason: Why the run stopped, if there was one.
        flags: Plain-language cautions. An empty tuple means that nothing looked wrong.
        diagnostics: Details of the fit, by name.
        name: What the numbers are, for printing.
        rule: Computes :attr:`weights`.
        posterior: The belief about the function, which :meth:`predict` and :meth:`paths` ask.
        measure: What the function was integrated against, if that is one measure.
        parameters: For a log evidence, the posterior of the parameters, as a measure.
        origin: For each function that gave ``Y``, its version and noise, as data for ``resume=``.
        inputs: The inputs' names, where there is no one ``measure`` to hold them.
        outputs: The outputs' names, if ``Y`` was a table that has any.
        labels: What each of the numbers is, where they differ in more than their output.
        source: For a quantity, the result for the integral of the same function.
        summarize: Makes the :meth:`summary`.
        moments: Maps an output's index to how many of its first two moments seem to be finite.
        quantities: What was estimated, if not the integral.
        fits: Every fit behind it, in the order in which they were made.
        saver: Writes it to a path, with the data and the options that it was made from.
        failures: The belief about where runs fail, if any has.
    """

    distribution: Distribution
    model: Any
    X: Tensor | None
    Y: Tensor | None
    model_variance: Tensor
    method: str
    converged: bool = False
    reason: str = ""
    flags: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    name: str = "Integral"
    rule: Callable[[], Tensor] | None = None
    posterior: Posterior | None = None
    measure: Measure | None = None
    origin: Mapping[int, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    source: Result | None = None
    summarize: Callable[..., Any] | None = None
    moments: Callable[[int], int] | None = None
    parameters: Measure | None = None
    inputs: tuple[str, ...] | None = None
    quantities: tuple[Any, ...] = ()
    fits: tuple[Fitted, ...] = ()
    saver: Callable[..., None] | None = None
    failures: Failures | None = None

    def __post_init__(self) -> None:
        if self.measure is not None:  # so the model is the library's own fit, not the user's
            name_model(self.model, self.measure.columns, self.outputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Result:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(detached_copy(vars(self), memo))
        return twin

    @classmethod
    def of(cls, marginal: Marginal, model: Any, mixture: bool = False, **fields: Any) -> Result:
        """The result that is exactly a Gaussian marginal, or the mixture over its last batch."""
        center = marginal.mean.expand_as(marginal.variance)
        distribution = Distribution(
            center, marginal.variance, partial(getattr, marginal, "covariance"), mixture=mixture
        )
        own = Distribution(center, marginal.model_variance.expand_as(center), mixture=mixture)
        fields = {"X": None, "Y": None, "method": str(marginal.method), **fields}
        if marginal.method is Method.WINDOWED:
            fields = {"flags": (_WINDOWED,), **fields}
        rule = partial(getattr, marginal, "weights")
        return cls(distribution, model, model_variance=own.variance(), rule=rule, **fields)

    @cached_property
    def mean(self) -> Tensor:
        """The estimate, ``[batch] x m``."""
        return self.distribution.mean()

    @cached_property
    def variance(self) -> Tensor:
        """``[batch] x m``. It is infinite when the data say too little."""
        return self.distribution.variance()

    @property
    def stddev(self) -> Tensor:
        """``[batch] x m``."""
        return self.distribution.stddev()

    @cached_property
    def covariance(self) -> Tensor:
        """``[batch] x m x m``, computed on demand."""
        return self.distribution.covariance()

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval with probability ``level``, as two ``[batch] x m`` tensors."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but is {level}.")
        quantile = self.distribution.quantile
        return quantile((1 - level) / 2), quantile((1 + level) / 2)

    @property
    def constant(self) -> Tensor:
        """``m`` flags for outputs that are the same at every node, while another output varies.

        Nothing shows their scale, so their intervals are infinite. A tolerance passes over them.
        """
        unknown = self.distribution.spread.isinf()
        if self.Y is None or self.Y.shape[1:] != unknown.shape:
            return torch.zeros_like(unknown)
        same = (self.Y == self.Y[:1]).all(0)
        return same & unknown & ~same.all()

    def rsample(self, shape: int | Sequence[int] = ()) -> Tensor:
        """``shape x [batch] x m`` draws, from torch's generator. A :attr:`constant` stays put."""
        known = (
            self.distribution.without(self.constant) if self.constant.any() else self.distribution
        )
        return known.rsample((shape,) if isinstance(shape, int) else tuple(shape))

    @cached_property
    def weights(self) -> Tensor:
        """``[batch] x m x N`` quadrature weights on the ``N`` observed values, outputs fastest.

        With an unknown or zero prior mean, ``weights @ Y.flatten()`` is ``mean``.
        """
        if self.rule is None:
            raise ValueError(f"This estimate ({self.method}) is not a weighted sum of the values.")
        return self.rule()

    def predict(self, X: ArrayLike) -> Result:
        """The belief about the function at ``n x d`` points, in bounded memory for any ``n``.

        Returns:
            A result whose ``mean``, ``stddev`` and ``interval()`` are each ``n x m``. Its band
            holds at each point by itself; :meth:`paths` has their joint distribution.

        Example:
            >>> result = pn.integrate(torch.sin, pn.Uniform(0, 3), budget=12)
            >>> result.predict([1.0, 2.0]).mean.round(decimals=3).tolist()
            [[0.841], [0.909]]
        """
        posterior, X = self._function(X)
        band = posterior.predict(X)
        value = Result(band, self.model, None, None, band.variance(), "prediction", name="Value")
        return replace(value, outputs=self.outputs)

    def paths(self, X: ArrayLike, count: int, seed: int = 0) -> Tensor:
        """``count x n x m`` joint draws of the function at ``n x d`` points, fixed by ``seed``."""
        posterior, X = self._function(X)
        return posterior.paths(X, as_count(count, "count"), as_count(seed, "seed"))

    def estimate(self, quantity: Any, *, progress: bool = True) -> Result:
        """A quantity of f(X), for X from the normalised measure, from the values in hand.

        Args:
            quantity: One of :mod:`pn_torch.quantities`, or a list of them for their joint result.
            progress: Whether to show a bar if it takes more than two seconds.

        Returns:
            A result with each quantity's components in order, and the outputs fastest. One with
            a ``transform`` counts as having one output. The result's ``labels`` name them.

        Example:
            >>> result = pn.integrate(lambda X: 3 * X, pn.Gaussian(0, 1), budget=16)
            >>> round(result.estimate(pn.quantities.StdDev()).mean.item(), 2)
            3.0
        """
        first, *others = quantity if isinstance(quantity, list | tuple) and quantity else [quantity]
        if not hasattr(first, "estimate") or isinstance(first, type):
            raise TypeError(
                "Expected a quantity such as pn.quantities.StdDev(), with its brackets, or a list "
                f"of them, but got {quantity!r}."
            )
        found = first.estimate(self, *others, progress=progress)
        return replace(found, quantities=(first, *others))

    def summary(self, *quantities: Any, level: float = 0.95) -> Any:
        """A :class:`~pn_torch.quantities.Summary`: a table of the usual quantities, and any others.

        Args:
            *quantities: Further rows, such as a probability.
            level: The probability of each estimate's interval.
        """
        if self.summarize is None:
            raise ValueError(f"This result ({self.method}) has no output's distribution behind it.")
        return self.summarize(self, quantities, level)

    def directions(self, output: int | str = 0) -> list[Direction]:
        """The linear combinations of the inputs along which an output's fit varies most.

        Args:
            output: Its index or its name.

        Example:
            >>> inputs = {name: pn.Gaussian(0, 1) for name in "abc"}
            >>> pn.integrate(lambda X: (0.8 * X[:, 0] - 0.6 * X[:, 2]).tanh(), inputs).directions()
            [100% along +0.80 a -0.60 c]
        """
        result = self.source or self
        if result.posterior is None or result.measure is None:
            raise ValueError(f"This result ({self.method}) has no fit under one measure behind it.")
        return directions(result.posterior, result.measure, index_of_output(result, output))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file from which :func:`~pn_torch.load` makes this result again.

        A file that is already there is replaced only once the new one is whole.

        Raises:
            ValueError: For a result that rests on a model or a strategy of your own, for a
                prediction, or if ``path`` is a study's journal.
        """
        if self.saver is not None:
            return self.saver(self, path)
        if self.method == "prediction":
            raise ValueError(
                "A prediction cannot be saved. Save the result that made it, and call predict on "
                "the one that pn.load returns."
            )
        if self.fits:
            raise ValueError(
                "This result is one level of another, or comes from a strategy of your own, so it "
                "cannot be saved. Save the whole result, or keep the study's journal."
            )
        raise ValueError(
            f"This result ({self.method}) rests on a model, an equation or a strategy of your own, "
            "which is code and cannot be saved. Keep the model's data and its state_dict(), or "
            "the study's journal, and make the result again from those."
        )

    @property
    def names(self) -> tuple[str, ...] | None:
        """The inputs' names, in the order of the columns of ``X``, if they have any."""
        return self.inputs if self.measure is None else self.measure.names

    def _function(self, X: ArrayLike) -> tuple[Posterior, Tensor]:
        """The posterior, and the checked points."""
        if self.posterior is None and (self.model is None or self.method == "prediction"):
            raise ValueError(f"This result ({self.method}) has no function behind it.")
        posterior = self.posterior or ModelPosterior(self.model)
        X = (
            as_points(read_table(X, "X", self.names), "X", posterior.dim)
            if self.measure is None
            else self.measure.check_points(X)
        )
        if X.ndim > 2:
            raise ValueError(f"X must be n x {posterior.dim}, but has shape {tuple(X.shape)}.")
        return posterior, X.to(self.distribution.center.device)

    @property
    def worst_case_error(self) -> Tensor:
        """The rule's largest error over the unit ball of the model's kernel's Hilbert space."""
        return self.model_variance.sqrt()

    def _label(self, i: int) -> str:
        """What to call entry ``i`` of the flattened numbers."""
        if self.labels:
            return self.labels[i]
        if not self.outputs:
            return self.name if self.mean.numel() == 1 else f"{self.name} {i}"
        row, output = divmod(i, len(self.outputs))
        return f"{self.name}{f' {row}' * (self.mean.ndim > 1)} ({self.outputs[output]})"

    def __repr__(self) -> str:
        columns = [t.detach().flatten().tolist() for t in (self.mean, *self.interval(0.95))]
        count, lines = len(columns[0]), []
        # Labelled rows are each a different answer, so more of them are worth their space.
        shown = _PRINTED_ROWS * (5 if self.labels else 1)
        for i, row in enumerate(list(zip(*columns))[:shown]):
            mean, lower, upper = rounded(*row)
            same = self.constant.flatten()[i] and math.isinf(row[2] - row[1])
            rest = (
                ", from one value at every node" if same else f", 95% interval [{lower}, {upper}]"
            )
            lines.append(f"{self._label(i)}: {mean}{rest}")
        if count > shown:
            lines.append(f"... and {count - shown:,} more")
        nodes = 0 if self.X is None else self.X.shape[-2]  # a PDE's solution has seen no values
        failed = " that succeeded" * bool(len(self.diagnostics.get("failed", ())))
        details = [f"{nodes:,} evaluations{failed}"] if nodes else []
        lines.append("; ".join([*details, self.method, *filter(None, [self.reason])]))
        return "\n".join([*lines, *(f"Caution: {flag}" for flag in self.flags)])


def rounded(mean: float, lower: float, upper: float) -> list[str]:
    """The three numbers, with enough digits to show two of the interval's width."""
    size, width = max(abs(lower), abs(upper)), upper - lower
    digits = math.ceil(math.log10(size / width)) + 2 if 0 < width < math.inf else 6
    return [f"{x:#.{min(max(digits, 3), 17)}g}".rstrip(".") for x in (mean, lower, upper)]


def index_of_output(result: Result, output: int | str) -> int:
    """The place of an output of a result's fit, from that or from its name."""
    own: Any = result.source or result
    return output_index(output, result.outputs, len(own.posterior.signed))
