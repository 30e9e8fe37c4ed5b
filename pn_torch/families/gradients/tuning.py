"""The kernel's parameters, from the joint likelihood of values and gradients.

The gradients' covariance gives the kernel its metric, and so must not also vouch for it. Unless the
nodes are many more than the inputs, two blocks of them are scored, each under the metric from the
nodes outside it. Blocks also bound the cost.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from pn_torch.families.gradients.kernel import DifferentiableKernel, Parameters
from pn_torch.families.gradients.process import joint_covariance
from pn_torch.families.gradients.sample import Derivatives, Sample, Spread
from pn_torch.inference.gram import AutogradGram
from pn_torch.inference.likelihood import Likelihood, Model
from pn_torch.optimize import descend
from pn_torch.tensors import Array, on_host

# The prior mean and standard deviation, the limits and the search's unit of each shared parameter.
# All but the two powers are logarithms.
_SHARED = {
    "trace of the metric": (-1.2, 2.0, -9.0, 7.0, 1.0),
    "alpha": (0.7, 2.0, -3.0, 6.0, 2.0),
    "power of the covariance": (0.7, 0.3, 0.1, 1.3, 0.25),
    "diagonal of the metric": (-2.5, 4.0, -25.0, 4.0, 2.0),
    "radial over product": (0.0, 5.0, -25.0, 25.0, 2.0),
    "rate": (-1.5, 2.0, -9.0, 7.0, 1.0),
    "power of the shares": (0.25, 0.25, 0.0, 1.0, 0.25),
    "sum of the odds": (0.0, 3.0, -25.0, 8.0, 2.0),
    "linear": (0.0, 4.0, -20.0, 20.0, 3.0),
    "nugget": (-9.0, 8.0, -35.0, 25.0, 4.0),
    "noise": (-7.0, 8.0, -30.0, 8.0, 3.0),
}

# The prior standard deviations of each input's own log weight and log rate, and their limit.
_OWN, _OWN_LIMIT = (1.5, 0.7), 12.0

# The logarithms of the nugget and the noise that are tried first.
_STARTS = ((-3.0, -2.0), (-7.0, -6.0), (-13.0, -11.0), (-22.0, -20.0), (1.0, -6.0))

# A block has about this many observations, from this many nodes or more.
_OBSERVATIONS, _NODES = 480, 16

_EVALUATIONS, _TOLERANCE = 30, 1.0


def kernel_at(theta: Tensor, spread: Spread, open: Tensor) -> DifferentiableKernel:
    """The kernel, scaled so that the variances of its stationary parts' gradient add up to 1."""
    trace, alpha, power, diagonal, balance, rate, share_power, odds, linear, nugget, noise = theta[
        : len(_SHARED)
    ]
    own_weights, own_rates = theta[len(_SHARED) :].chunk(2)
    shares = spread.shares * own_weights.exp()
    metric = spread.vectors * (power * spread.values.log()).softmax(0) @ spread.vectors.mT
    metric = metric + (diagonal.exp() * metric.diagonal() + spread.unseen * shares).diag()
    rates = (own_rates + share_power * (len(shares) * spread.shares).log()).exp()
    odds = (odds + (shares / rates).log().log_softmax(0)).exp()
    rates = rate.exp() * rates
    return DifferentiableKernel(
        Parameters(
            balance.sigmoid() / trace.exp(),
            metric * (trace.exp() / metric.trace()),
            alpha.exp(),
            (-balance).sigmoid() / (odds / (1 + odds) @ rates),
            odds,
            rates,
            linear.exp() * shares * open,
            nugget.exp(),
            noise.exp(),
        )
    )


@torch.no_grad()
def tuned(sample: Sample) -> Tensor:
    """The most probable theta."""
    d = sample.Z.shape[-1]
    own = [
        (0.0, width, -_OWN_LIMIT, _OWN_LIMIT, 1 + d**0.5 / 2) for width in _OWN for _ in range(d)
    ]
    mean, width, lower, upper, unit = np.array([*_SHARED.values(), *own]).T
    models = _blocks(sample, len(mean))

    def at(steps: Array) -> tuple[float, list[Likelihood]]:
        with suppress(NanError, NotPSDError):
            found = [Likelihood(model, mean + unit * steps) for model in models]
            return sum(f.loss for f in found) + np.square(unit * steps / width).sum() / 2, found
        return math.inf, []

    def evaluate(steps: Array) -> tuple[float, Array]:
        loss, found = at(steps)
        gradient = sum(f.gradient() for f in found) + unit * steps / width**2
        return loss, np.nan_to_num(unit * gradient)

    starts, noises = np.zeros((len(_STARTS), len(mean))), slice(len(_SHARED) - 2, len(_SHARED))
    starts[:, noises] = (np.array(_STARTS) - mean[noises]) / unit[noises]
    bounds = [(end - mean) / unit for end in (lower, upper)]
    with np.errstate(all="ignore"):
        start = min(starts, key=lambda steps: at(steps)[0])
        steps = descend(evaluate, start, _EVALUATIONS, bounds, 0.7, _TOLERANCE, 5)[0]
    return sample.Z.new_tensor(mean + unit * steps)


def _blocks(sample: Sample, parameters: int) -> list[Model]:
    order, seen, width, most = sample.seen_first, sample.seen, sample.width, _OBSERVATIONS
    if seen < 2 or (not sample.needs_folds and len(order) + seen * width <= most):
        rows = order[:most]
        return [_model(sample.rows(rows), sample.spread, True, parameters)]
    size, models = max(most // (width + 1), _NODES), []
    for first in (0, 1):
        rows = torch.cat([order[first:seen:2][:size], order[seen + first :: 2][: most // 4]])
        others = sample.rows(order[~torch.isin(order, rows)]).spread
        # Where a block has only some derivatives, a sum of inputs shows best along the axes.
        models.append(_model(sample.rows(rows), others, not first, parameters))
    return models


def _model(block: Sample, spread: Spread, turned: bool, parameters: int) -> Model:
    seen = block.derivatives(_OBSERVATIONS, spread, turned)
    values = torch.cat([seen.of(block.gradients)[seen.real], block.values.mT])
    basis = np.arange(len(values))[:, None] >= len(values) - len(block.Z)
    gram = partial(AutogradGram, partial(_covariance, block, spread), seen, block.Z)
    flat = np.zeros((parameters, parameters))
    return Model(gram, basis * 1.0, on_host(values), None, np.zeros(len(block.values)), flat)


def _covariance(block: Sample, spread: Spread, theta: Tensor, seen: Derivatives) -> Tensor:
    matrix = joint_covariance(kernel_at(theta, spread, block.open), block.Z, seen)
    if seen.real.all():
        return matrix
    real = torch.nn.functional.pad(seen.real, (0, len(block.Z)), value=True)
    return matrix[real][:, real]
