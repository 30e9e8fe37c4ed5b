"""Cross-validation that refits the metric, for nodes that are few beside the inputs.

A node's own gradient then stretches the metric along that node. Leaving the node out under the same
metric would hide errors, and most of all a bias: a convex function is underrated wherever its
curvature has not been seen.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.families.gradients.process import GivenBoth
from pn_torch.families.gradients.sample import Sample
from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Residuals
from pn_torch.tensors import TINY

_FOLDS = 4

# A curvature counts from so many squared standard errors.
_SIGNIFICANT = 4.0


class Folds(NamedTuple):
    """The outcome.

    Attributes:
        rows: Those of each fold.
        curvature: The ``k`` multiples of ``|z|^2 / 2`` that the prior mean should hold.
        residuals: Those of the values, with that mean.
    """

    rows: list[Tensor]
    curvature: Tensor
    residuals: Residuals


def cross_validated(sample: Sample, fit: Callable[[Sample, Sample], GivenBoth]) -> Folds:
    """Predict each fold from the others, with ``|z|^2 / 2`` as a control variate.

    Args:
        sample: The data.
        fit: Maps a sample, and the one from which to take the metric, to the process.
    """
    folds = [sample.seen_first[i::_FOLDS] for i in range(_FOLDS)]
    Z, (value, gradient) = sample.Z, sample.unit_quadratic(sample.Z)
    values = torch.cat([sample.values, value.unsqueeze(0)])
    gradients = torch.cat([sample.gradients, gradient.unsqueeze(0)]).where(sample.known, math.nan)
    errors, variances = torch.zeros_like(values), torch.zeros_like(value)
    for i, rows in enumerate(folds):
        rest = torch.cat(folds[:i] + folds[i + 1 :])
        own = Sample.of(Z[rest], values[:-1, rest], gradients[:-1, rest])
        both = replace(Sample.of(Z[rest], values[:, rest], gradients[:, rest]), rank=own.rank)
        process = fit(both, own)
        predicted = process(Evaluation(Z[rows]))
        errors[:, rows] = values[:, rows] - predicted.mean
        variances[rows] = predicted.model_variance + process.observation.noise + process.noise
    scaled, control = (errors / variances.sqrt()).tensor_split([-1])
    size = control.square().sum() + TINY
    curvature = scaled @ control[0] / size
    doubt = (scaled - curvature.unsqueeze(-1) * control).square().mean(-1) / size
    curvature = curvature * (1 - _SIGNIFICANT * doubt / (curvature.square() + TINY)).relu()
    return Folds(
        folds, curvature, Residuals(errors[:-1] - curvature.unsqueeze(-1) * errors[-1], variances)
    )
