"""Weighted points with the posterior mean's values there, and the sums over them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.rules import Rule
from pn_torch.measures import BATCHES, Draws, batch_error, widening_of
from pn_torch.quantities.inputs import Inputs, thinned
from pn_torch.tensors import TINY, root_sum_of_squares

# From this kurtosis on, an expansion is no guide to the output.
_HEAVY = 300.0


class Sample(NamedTuple):
    """``N x d`` coordinates with their weights, and the posterior mean's ``N`` values there."""

    points: Tensor
    weights: Tensor
    sampled: bool
    values: Tensor

    @property
    def rule(self) -> Rule:
        return Rule(*self[:3])

    def thinned(self, importance: Tensor, size: int) -> Sample:
        """About ``size`` points, denser where the ``N`` values of ``importance`` are larger."""
        rows, weights = thinned(self.weights, importance, size, self.sampled)
        return Sample(self.points[rows], weights, True, self.values[rows])

    def error(self, of: Callable[[slice, Tensor], Tensor]) -> Tensor:
        """A ``k x r`` root of the sampling variance of ``of(rows, weights)``, from its batches."""
        if not self.sampled:
            return of(slice(None), self.weights).reshape(-1, 1)[:, :0]
        ends = [len(self.weights) * i // BATCHES for i in range(BATCHES + 1)]
        batches = [of(rows, BATCHES * self.weights[rows]) for rows in map(slice, ends, ends[1:])]
        return batch_error(torch.stack(batches, -1).reshape(-1, BATCHES), -1)


class Sums:
    """How a sample is summed under some ``inputs``."""

    inputs: Inputs

    def weights(self, sample: Sample, smooth: bool = True) -> Tensor:
        """Those of the sample's sums. For a chain's draws they hold the control variates."""
        own = self.inputs.standard
        return own.weights_for(smooth) if isinstance(own, Draws) else sample.weights

    def error(
        self, sample: Sample, of: Callable[[slice, Tensor], Tensor], smooth: bool = True
    ) -> Tensor:
        """:meth:`Sample.error`, with that of any chains in the measure."""
        if isinstance(own := self.inputs.standard, Draws):
            return own.error_of(lambda weights: of(slice(None), weights), smooth)
        return widening_of(own) * sample.error(of)

    def resolution(self, weight: Tensor) -> Tensor:
        """The least probability that points of this ``weight`` can tell from 0."""
        own = self.inputs.standard
        return weight.clamp_min(1 / own.effective_size) if isinstance(own, Draws) else weight


def heaviness_of(sample: Sample) -> float:
    """From 0 up to 1, by the kurtosis of its values."""
    mean, stddev = frame_of(sample.values, sample.weights)
    squares = ((sample.values - mean) / stddev).square()
    return min(float((sample.weights * squares @ squares).nan_to_num(_HEAVY)) / _HEAVY, 1)


def frame_of(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of weighted values. A constant's is 1."""
    mean = values[0] + weights @ (values - values[0])
    stddev = root_sum_of_squares(weights.sqrt() * (values - mean), 0)
    return mean, torch.where(stddev > TINY, stddev, 1.0)
