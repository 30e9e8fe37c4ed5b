"""A model of a positive function that is known through its logarithm."""

from __future__ import annotations

import math

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.autograd import any_grad_mode
from pn_torch.functionals import Integral
from pn_torch.gp.repeats import first_rows
from pn_torch.kernels import StandardizedKernel
from pn_torch.measures import Measure, MeasureLike, as_measure
from pn_torch.methods.evidence.boundary import classify
from pn_torch.methods.evidence.depth import Frame, TailWarp, depths, fit_depths
from pn_torch.methods.evidence.warped import Tangent, WarpedGP, as_scalar_data, latent_at
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.tensors import ArrayLike, as_count, precision_of

#: The most nodes: a fit factorises their covariance about a hundred times.
MAX_NODES = 2000

# A value counts as minus infinity below this many nats, or this many times the frame's depth.
_BOTTOM, _FAR = 1e30, 1e3

# A prediction is vague if its standard deviation is more than this many nats.
_VAGUE = 3.0


class LogGP(WarpedGP):
    """A model of log f, for a positive and peaked f such as a likelihood.

    Logarithms go in and come out: ``posterior(X)`` describes log f, and ``integrate_model`` the
    logarithm of the integral of f. To first order, that has the variance of the mean of log f
    under the density that is proportional to f.

    log f is a monotone warp of a GP that is a quadratic plus a smooth and a rough part, so
    Gaussian peaks are exact and heavy tails nearly so. Values far below the best count less. If f
    drops to zero near its peak, a second GP learns where.

    Args:
        train_X: ``n x d`` nodes.
        train_Y: ``n`` values of log f. Some may be minus infinity.
        train_Yvar: Their noise variances. A further one is learnt.
        measure: The prior. If it is given, the GP works in its standard coordinates, such as
            the logarithm of a log-normal input.
        steps: About how often the fit may evaluate its loss.

    Attributes:
        bulk: The depth below the best value, in nats, down to which the fit is close.
        support: ``None``, or a ``FunctionalGP`` that is positive where f is.

    Example:
        >>> X = torch.linspace(-3, 3, 12, dtype=torch.float64)
        >>> model = pn.LogGP(X, -1000 - 4 * X**2)
        >>> round(pn.integrate_model(model, pn.Gaussian(0, 1)).mean.item(), 2)  # -1000 - log 3
        -1001.1
    """

    log_values = True

    @any_grad_mode
    @torch.no_grad()
    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        *,
        measure: MeasureLike | None = None,
        steps: int = 80,
    ) -> None:
        super().__init__()
        X, Y, Yvar = as_scalar_data(train_X, train_Y, train_Yvar)
        _check_logs(Y)
        self.train_X, self.train_Y, self.log_scale = X, Y, Y.max().item()
        measure = None if measure is None else as_measure(measure).to(X.device)
        steps = as_count(steps, "steps", least=1)
        noise = torch.zeros_like(Y) if Yvar is None else Yvar
        comparable = Y.nan_to_num(neginf=0.0)
        rows = first_rows(X, comparable, noise[:, 0] == 0, precision_of(train_Y), "train_X")
        X, depth, noise = X[rows], depths(Y[rows, 0]), noise[rows, 0]
        Z = X if measure is None else measure.standardize(measure.check_points(X, "train_X"))

        def model(kernel: Kernel, rows: Tensor, values: Tensor, variances: Tensor) -> FunctionalGP:
            kernel = kernel if measure is None else StandardizedKernel(kernel, measure)
            return FunctionalGP(X[rows], values, variances, kernel, ZeroMean())

        frame = Frame.of(Z, depth.where(depth < _BOTTOM, math.inf))
        self.bulk, kept = frame.depth, depth < _FAR * frame.depth
        for last in (False, True):
            fit = fit_depths(Z[kept], depth[kept], noise[kept], frame, steps)
            self.register_buffer("warp", torch.stack(fit.warp))
            latent, slope = fit.warp.forward(depth[kept])
            self.base = model(fit.kernel, kept, latent, fit.noise * slope.square())
            # A deep value that the fit overrules lies at the foot of a cliff. Fit again without.
            expected = -self.unwarp(latent_at(self.base, X)[0])[0]
            cliff = kept & (depth - expected > (expected / 2).clamp_min(self.bulk - Z.shape[-1]))
            if last or not (cliff & (expected < self.bulk / 2)).any():
                break
            kept = kept & ~cliff
        self.support = None
        if (~kept & (expected < 3 * self.bulk)).any():
            sites = classify(Z, kept, frame)
            self.support = model(sites.kernel, torch.ones_like(kept), sites.values, sites.noise)

    def unwarp(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return TailWarp(*self.warp).inverse(latent)

    def log_possible(self, X: Tensor) -> Tensor | float:
        """The log probability that f is not zero, at ``[batch] x n x d`` points."""
        return 0.0 if self.support is None else log_ndtr(torch.div(*latent_at(self.support, X)))

    def at(self, X: Tensor) -> tuple[Tensor, Tensor]:
        log, slope = super().at(X)
        return log + self.log_possible(X), slope

    def _summand(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, stddev = latent_at(self.base, X)
        log, slope = self.unwarp(mean)
        # The mean of a log-normal value would be ruled by regions without nodes. So its variance
        # counts up to 1, and a rise of more than a nat above the best value only if it is sure.
        expected = log + (slope * stddev).clamp_max(1).square() / 2
        ceiling = (mean - 2 * stddev).relu() + 1
        log = expected.minimum(ceiling) + self.log_possible(X)
        # No linearisation holds over many nats. Such regions move from the sum to its error.
        return log - (slope * stddev / _VAGUE).pow(4).log1p(), slope, log

    def log_doubt(self, X: Tensor) -> Tensor:
        """The log of sd(1[f > 0]) / P(f > 0) at ``n x d`` points, per unit of the support's GP."""
        assert self.support is not None
        mean, stddev = latent_at(self.support, X)
        return (log_ndtr(-mean / stddev) - log_ndtr(mean / stddev)) / 2 - stddev.log()

    @torch.no_grad()
    def tangent(self, measure: Measure, seed: int = 0) -> Tangent:
        tangent = super().tangent(measure, seed)
        if self.support is None:
            return tangent
        # Whether f is zero at two points is at most as correlated as the support's GP there.
        doubt = torch.cat([self.log_doubt(X) for X in tangent.particles.X.split(2048)])
        rule = tangent.particles.coarse((tangent.shares.log() + doubt).exp())
        return tangent._replace(
            error=tangent.error + self.support.process()(Integral(rule)).variance[0]
        )


def _check_logs(Y: Tensor) -> None:
    if (bad := Y.isnan() | Y.isposinf()).any():
        row = int(bad.nonzero()[0, 0])
        raise ValueError(f"train_Y must be finite or -inf, but has {Y[row].item()} in row {row}.")
    if Y.isneginf().all():
        raise ValueError("Every value in train_Y is -inf, so the scale is unknown.")
    if len(Y) > MAX_NODES:
        raise ValueError(f"LogGP takes at most {MAX_NODES:,} nodes, but there are {len(Y):,}.")
