"""The family of GPs for a peak of a log-likelihood, and its fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import Observation
from pn_torch.gp.prior import Prior
from pn_torch.inference.average import best_only
from pn_torch.inference.candidate import Candidate
from pn_torch.inference.data import Data
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.fit import Effort
from pn_torch.inference.record import Fitter
from pn_torch.methods.evidence.depth import STEP, Frame, TailWarp
from pn_torch.methods.evidence.kernel import PeakKernel
from pn_torch.methods.evidence.tuning import TUNING

# Hyperparameters stay within this many widths of their medians, so nothing overflows.
_REACH = 4.5


class Misfit(NamedTuple):
    """The variance, in nats squared, that a depth t has beyond its known noise.

    It is nugget^2 + size^2 (t - 5)^4. So values far below the peak, which add nothing to the
    integral, cannot spoil its fit.
    """

    nugget: Tensor
    size: Tensor

    def __call__(self, depth: Tensor) -> Tensor:
        return STEP**2 + self.nugget**2 + self.size**2 * (depth - TUNING.negligible).relu() ** 4


@dataclass(frozen=True, eq=False)
class Peak(ProcessFamily):
    """Warped depths under a :class:`PeakKernel`, whose amplitudes are in nats and not rescaled.

    theta holds the logarithms of the ``Priors`` and of the ``d x d`` metric, in prior widths.

    Attributes:
        frame: The kernel's coordinates.
        depth: The ``n`` finite depths.
        noise: Their known variances.
        learn_noise: Whether a large nugget is to be expected.
        first: The first entries of each start.
        width: The number of the kernel's inputs, with the trend's features.
    """

    frame: Frame
    depth: Tensor
    noise: Tensor
    learn_noise: bool
    first: tuple[tuple[float, ...], ...]
    width: int
    name = "peak"

    @property
    def kind(self) -> str:  # type: ignore[override]
        return f"peak from {self.first}"

    @cached_property
    def _priors(self) -> tuple[Tensor, ...]:
        priors = TUNING.priors._replace(nugget=TUNING.noise) if self.learn_noise else TUNING.priors
        metric = [(1.0, TUNING.metric_width)] * len(self.frame.center) ** 2
        return self.depth.new_tensor([*priors, *metric]).unbind(-1)

    @cached_property
    def root(self) -> Tensor:  # type: ignore[override]
        return torch.ones_like(self._priors[0]).diag()

    def starts(self, best: tuple[ProcessFamily, Tensor] | None) -> Tensor:
        first = self.depth.new_tensor(self.first)
        return torch.nn.functional.pad(first, (0, len(self.root) - first.shape[-1]))

    def _logs(self, theta: Tensor) -> tuple[Tensor, ...]:
        """Those of the amplitudes, of misfit, nugget and knee, power, lengths, trend, metric."""
        medians, widths = self._priors
        logs = medians.log() + widths * _REACH * (theta / _REACH).tanh()
        return logs.tensor_split([3, 6, 7, 9, 10])

    def kernel(self, theta: Tensor) -> PeakKernel:
        (amplitudes, _, _, lengths, trend, strain), (center, whitening, depth) = (
            self._logs(theta),
            self.frame,
        )
        strain = strain.view_as(whitening)
        amplitudes = torch.cat([theta.new_tensor([TUNING.linear, TUNING.radial]), amplitudes.exp()])
        metric = torch.matrix_exp((strain + strain.mT) / 2)
        return PeakKernel(center, whitening, depth * amplitudes, lengths.exp(), metric, trend.exp())

    def tails(self, theta: Tensor) -> tuple[TailWarp, Misfit]:
        _, nats, power, *_ = self._logs(theta)
        size, nugget, knee = self.frame.depth * nats.exp()
        return TailWarp(knee, power[0].exp()), Misfit(nugget, size / self.frame.depth**2)

    def process(self, theta: Tensor) -> Prior:
        return Prior(self.kernel(theta), ZeroMean(), self.width, theta.new_zeros(1))

    def observation(self, theta: Tensor, seen: Observation) -> Observation:
        warp, misfit = self.tails(theta)
        latent, slope = warp.forward(self.depth)
        noise = (self.noise + misfit(self.depth)) * slope.square()
        return replace(seen, values=latent.unsqueeze(0), noise=noise)


def _score(candidate: Candidate) -> Tensor:
    """The log density of the depths, in nats, times the prior of theta."""
    family, theta = candidate.family, candidate.theta
    assert isinstance(family, Peak)
    depth = family.depth
    latent, slope = family.tails(theta)[0].forward(depth)
    # A steep warp shrinks the residuals of deep values, which must not pass for a good fit.
    shrinkage = ((depth + STEP) / (STEP - latent / slope)).log().relu()
    deep = 1 - 1 / (1 + (depth / family.frame.depth / TUNING.deep) ** 4)
    jacobian = slope.log().sum() - deep @ shrinkage
    return candidate.process.log_likelihood() + jacobian + candidate.hypothesis.log_prior(theta)


def fit_peak(
    Z: Tensor,
    depth: Tensor,
    noise: Tensor,
    frame: Frame,
    learn_noise: bool,
    steps: int,
    fit: Fitter,
) -> tuple[PeakKernel, TailWarp, Misfit]:
    """The most probable model of ``n`` finite depths, after ``steps`` trials of each start."""
    usual = (0.0,) * len(TUNING.priors), *TUNING.trended * (Z.shape[-1] > len(frame.center))
    apart = steps > TUNING.one_start
    groups = [usual, (TUNING.polynomial,)] if apart else [(*usual, TUNING.polynomial)]
    families = [Peak(frame, depth, noise, learn_noise, first, Z.shape[-1]) for first in groups]
    data, effort = Data(Evaluation(Z), -depth.unsqueeze(-1)), Effort(steps, TUNING.gain, settled=0)
    best = fit(families, data, score=_score, average=best_only, effort=effort).best
    return families[0].kernel(best.theta), *families[0].tails(best.theta)
