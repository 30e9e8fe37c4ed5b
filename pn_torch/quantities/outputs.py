"""All outputs of a result on the same points, for quantities that come in one pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.posterior import Posterior
from pn_torch.inference.rules import Rule
from pn_torch.quantities.inputs import Inputs, thinned
from pn_torch.quantities.proposal import Proposal
from pn_torch.quantities.sample import Sample, Sums
from pn_torch.quantities.selection import unwarped
from pn_torch.quantities.spots import may_hide, spots_of, with_spots
from pn_torch.tensors import TINY

# The points for the posterior mean and for draws of the function: evenly, and with the tails.
_SIZES, _DRAWN = (4096, 8192), (256, 384)

# The share of the latter that come from a wide normal.
_WIDE = 0.5

#: The independent sets of points in a sum. The batches of a single set can share an error.
SCRAMBLES = 4

# The most values that are held, and the most that are handled at a time.
_HELD, _AT_ONCE = 2**25, 2**21


class Summed(NamedTuple):
    """A quantity with ``k`` components, of the posterior mean of each of ``m`` outputs.

    Attributes:
        center: ``m x k``.
        error: An ``m x k x r`` root of the variance of its sums.
        need: ``m`` numbers that are positive where these points are too few, and larger the more
            that points of its own would gain.
        stddev: The ``m x k`` sizes of the error from the function, if draws only give its shape.
    """

    center: Tensor
    error: Tensor
    need: Tensor | None = None
    stddev: Tensor | None = None


class Pass(NamedTuple):
    """How to estimate a quantity of all outputs.

    Attributes:
        outputs: The belief.
        summed: Computes the best guesses.
        drawn: The points at which to draw the function.
        of: Maps ``... x m x t`` values there to the ``... x m x k`` quantity, up to a constant.
        steep: As in :class:`~pn_torch.quantities.base.Plan`.
    """

    outputs: Outputs
    summed: Callable[[], Summed]
    drawn: Sample
    of: Callable[[Tensor], Tensor]
    steep: bool = False


class Outputs(Sums):
    """The belief about all of f(X). The values of its samples are ``m x N``.

    Args:
        posterior: The belief.
        inputs: The measure.
        table: The nodes and their ``n x m`` values, which may show what even points would miss.

    Attributes:
        shared: What several quantities use, by a key of their choice.
    """

    def __init__(
        self, posterior: Posterior, inputs: Inputs, table: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.table = table
        self.posterior, self.inputs, self.count = posterior, inputs, len(posterior.signed)
        self.shared: dict[object, Any] = {}

    @cached_property
    def either_sign(self) -> Outputs:
        """The same, without the belief that any output keeps the sign of its values so far."""
        return Outputs(unwarped(self.posterior), self.inputs, self.table)

    @cached_property
    def stddev(self) -> Tensor:
        """The ``m x 1`` errors of the means, but for those of a measure's draws; 0 if unknown."""
        if (belief := self.posterior.integral(self.inputs.measure)) is None:
            return self.drawn(True).values.new_zeros(self.count, 1)
        errors = [error for error in belief.errors if not error.cause.endswith("draws")]
        return replace(belief, errors=errors).stddev().nan_to_num(0, 0)

    def mean(self, Z: Tensor) -> Tensor:
        """The ``m x N`` best guesses at ``N x d`` coordinates."""
        parts = Z.split(max(_AT_ONCE // self.count, 256))
        values = Z.new_empty(self.count, len(Z))
        for part, own in zip(parts, values.split(len(parts[0]), -1)):
            own.copy_(self.posterior.median(self.inputs.points(part)).mT)
        return values

    @cached_property
    def _spots(self) -> Proposal | None:
        """Normals around the rows of a long table whose values lie far beyond the usual ones."""
        if self.table is None or not may_hide(self.inputs, self.table[1]):
            return None
        X, Y = (t.detach() for t in self.table)
        nodes = self.inputs.coordinates(X[:, : self.inputs.dim])
        values = self.mean(self._even(_SIZES[False] // 4, False).points)
        lower, middle, upper = values.quantile(values.new_tensor([0.01, 0.5, 0.99]), -1)

        def miss(Y: Tensor) -> Tensor:
            return ((Y - middle).abs() / (upper - lower + TINY**0.5)).amax(-1)

        usual = Y.new_ones(1) / 2
        return spots_of(self.inputs, nodes, miss(Y), usual, lambda i: miss(self.mean(nodes[i]).mT))

    def _rule(self, size: int, wide: bool, scrambles: int = 1) -> Rule:
        rule = self._even(size, wide, scrambles)
        return rule if self._spots is None else with_spots(self.inputs, rule, self._spots, 0)

    def _even(self, size: int, wide: bool, scrambles: int = 1) -> Rule:
        inputs, seeds = self.inputs, range(scrambles)
        if not wide or inputs.standard.has_draws:
            U = torch.cat(
                [inputs.sobol(size // scrambles, inputs.standard.unit_dim, i) for i in seeds]
            )
            return Rule(inputs.from_unit(U), torch.full_like(U[:, 0], 1 / size), True)
        proposal = Proposal.centered(inputs).watching(_WIDE)
        rules = [proposal.draw(inputs, size // scrambles, i)[1] for i in seeds]
        weights = torch.cat([rule.weights for rule in rules])
        return Rule(torch.cat([rule.points for rule in rules]), weights / weights.sum(), True)

    def sample(self, wide: bool) -> Sample:
        """Points for the posterior mean. ``wide`` ones reach into the tails, and have weights."""
        finite = self.inputs.finite
        if (key := (wide and finite is None)) not in self.shared:
            size = min(_SIZES[wide], 2 ** int(math.log2(max(_HELD / self.count, 1024))))
            rule = self._rule(size, wide, SCRAMBLES) if finite is None else finite
            self.shared[key] = Sample(*rule, self.mean(rule.points))
        return self.shared[key]

    def drawn(self, wide: bool) -> Sample:
        """Fewer such points, at which to draw the function."""
        if (key := ("drawn", wide)) not in self.shared:
            if (finite := self.inputs.finite) is None:
                points, weights, _ = self._rule(_DRAWN[wide], wide)
            else:
                rows, weights = thinned(finite.weights, 1 + 0 * finite.weights, _DRAWN[wide], False)
                points, weights = finite.points[rows], weights / weights.sum()
            self.shared[key] = Sample(points, weights, True, self.mean(points))
        return self.shared[key]

    def summed(
        self, of: Callable[[Tensor, Tensor], Tensor], wide: bool, smooth: bool = True
    ) -> Summed:
        """``of`` maps ``m x N`` values and their weights to ``m`` or ``m x k`` numbers."""
        sample, centers, errors = self.sample(wide), [], []
        for values in sample.values.split(max(_AT_ONCE // len(sample.weights), 1)):

            def on(rows: slice, weights: Tensor, values: Tensor = values) -> Tensor:
                return of(values[:, rows], weights).flatten()

            centers.append(on(slice(None), self.weights(sample, smooth)).view(len(values), -1))
            errors.append(self.error(sample, on, smooth).unflatten(0, centers[-1].shape))
        return Summed(torch.cat(centers), torch.cat(errors))
