"""A model of a positive function that is known through its logarithm."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.autograd import any_grad_mode
from pn_torch.functionals import Integral
from pn_torch.gp.repeats import first_rows
from pn_torch.inference.record import Fitter
from pn_torch.measures import Measure, MeasureLike, as_measure
from pn_torch.measures.alignment import read_data
from pn_torch.measures.bijected import with_coordinates
from pn_torch.methods.evidence.boundary import classify
from pn_torch.methods.evidence.chart import Chart
from pn_torch.methods.evidence.depth import FLOOR, Frame, TailWarp, depths
from pn_torch.methods.evidence.family import Misfit, fit_peak
from pn_torch.methods.evidence.importance import Particles
from pn_torch.methods.evidence.kernel import ChartedKernel
from pn_torch.methods.evidence.symmetry import Symmetry
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.warped import Linearization, WarpedGP, as_scalar_data, latent_at
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.tensors import ArrayLike, as_count, precision_of

#: The most nodes: a fit factorises their covariance about a hundred times.
MAX_NODES = 2000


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
        train_Yvar: Their noise variances.
        measure: The prior. If it is given, the GP works in its standard coordinates, such as
            the logarithm of a log-normal input, and has a trend for scales and funnels.
        learn_noise: Whether the values have further noise, of an unknown variance.
        steps: About how often the fit may evaluate its loss.
        symmetry: Maps that keep f, as :func:`~pn_torch.log_evidence` finds. It needs ``measure``.
        fitter: Makes the fits. :func:`~pn_torch.load` passes one that needs no search.

    Attributes:
        bulk: The depth below the best value, in nats, down to which the fit is close.
        misfit: Maps depths below the best value to the variances that the GP leaves unexplained.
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
        learn_noise: bool = False,
        steps: int = TUNING.thorough,
        symmetry: Symmetry | None = None,
        fitter: Fitter | None = None,
    ) -> None:
        super().__init__()
        measure = None if measure is None else as_measure(measure)
        own = None if measure is None else measure.names
        train_X, train_Y, train_Yvar, names = read_data(
            train_X, train_Y, train_Yvar, own, finite=False
        )
        self.input_names, self.output_names = names
        X, Y, Yvar = as_scalar_data(train_X, train_Y, train_Yvar)
        _check_logs(Y)
        self.train_X, self.train_Y, self.log_scale = X, Y, Y.max().item()
        measure = None if measure is None else with_coordinates(measure.to(X.device))
        noise = torch.zeros_like(Y[:, 0]) if Yvar is None else Yvar[:, 0]
        exact = (noise == 0) & (not learn_noise)
        rows = first_rows(X, Y.nan_to_num(neginf=0.0), exact, precision_of(train_Y), "train_X")
        chart = Chart(measure, symmetry)
        X = measure.check_points(X, "train_X") if measure else X
        values = _Values(X[rows], depths(Y[rows, 0]), noise[rows], chart)
        surface = _surface(
            values, learn_noise, as_count(steps, "steps", least=1), fitter or Fitter()
        )
        self.base, self.misfit, self.bulk = surface.base, surface.misfit, surface.frame.depth
        self._chart, self._frame = chart, surface.frame
        self.register_buffer("warp", torch.stack(surface.warp))
        self.support, self.learn_noise = _support(values, surface), learn_noise

    def unwarp(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        return TailWarp(*self.warp).inverse(latent)

    def log_possible(self, X: Tensor) -> Tensor | float:
        return 0.0 if self.support is None else log_ndtr(torch.div(*latent_at(self.support, X)))

    def at(self, X: Tensor) -> tuple[Tensor, Tensor]:
        log, slope = super().at(X)
        return self.where_possible(X, log), slope

    def where_possible(self, X: Tensor, log: Tensor) -> Tensor:
        """The logarithms ``log`` of f at points, times the chance that f is not zero there.

        A fit may rise without end beyond a boundary, and outweigh any small chance. So it passes
        the best value only as far as the point is likely to be possible.
        """
        if self.support is None:
            return log
        chance = self.log_possible(X) + torch.zeros_like(log)
        return log - log.relu() * (1 - 2 * chance.exp()).relu() + chance

    def best_nodes(self) -> Tensor:
        return self._chart.fold(self.train_X[depths(self.train_Y[:, 0]) <= self.bulk])

    def _particles(
        self, measure: Measure, log_f: Callable[[Tensor], Tensor], size: int, seed: int
    ) -> Particles:
        symmetry = self._chart.symmetry
        if symmetry is None or not symmetry.suits(measure):
            return super()._particles(measure, log_f, size, seed)

        def on_one_side(X: Tensor) -> Tensor:
            return log_f(X) + symmetry.log_ratios(measure, X).logsumexp(-1, keepdim=True)

        return symmetry.unfold(measure, super()._particles(measure, on_one_side, size, seed))

    def remoteness(self, X: Tensor) -> Tensor:
        """Nats by which to distrust ``n x d`` points: none near the best nodes, and then many."""
        U = (self._chart.standard(X) - self._frame.center) @ self._frame.whitening
        return (U.norm(dim=-1) / TUNING.trust) ** 8

    def unexplained(self, X: Tensor, log: Tensor) -> Tensor:
        # A learnt noise belongs to the values, and not to f.
        misfit = self.misfit._replace(nugget=self.misfit.nugget * (not self.learn_noise))
        possible = self.log_possible(X) + torch.zeros_like(log) > math.log(0.95)
        return misfit(-log).sqrt().where(possible, math.inf)

    def _summand(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, stddev = latent_at(self.base, X)
        log, slope = self.unwarp(mean)
        # The mean of a log-normal value would be ruled by regions without nodes. So its variance
        # counts up to 1, and a rise of more than a nat above the best value only if it is sure.
        expected = log + (slope * stddev).clamp_max(1).square() / 2
        vague, sure = (slope * stddev / TUNING.vague).square(), (mean - 2 * stddev).relu()
        ceiling = sure / (1 + sure * vague.clamp_max(1) / self.bulk) + 1
        log = self.where_possible(X, expected.minimum(ceiling))
        # No linearisation holds over many nats. Such regions move from the sum to its error.
        kept = log - vague.square() / (1 + vague)
        # Far from the best nodes, a rise would be another mode, of which the GP knows nothing.
        remoteness = self.remoteness(X).clamp_max(FLOOR)
        kept = kept - remoteness * vague.clamp_max(1).square()
        return kept, slope, kept.maximum(log - remoteness)

    def log_edge_error(self, X: Tensor) -> Tensor:
        """The log of sd(1[f > 0]) / P(f > 0) at ``n x d`` points, per unit of the support's GP."""
        assert self.support is not None
        mean, stddev = latent_at(self.support, X)
        return (log_ndtr(-mean / stddev) - log_ndtr(mean / stddev)) / 2 - stddev.log()

    @torch.no_grad()
    def tangent(self, measure: Measure, seed: int = 0) -> Linearization:
        tangent = super().tangent(measure, seed)
        if self.support is None:
            return tangent
        # Whether f is zero at two points is at most as correlated as the support's GP there.
        logs = torch.cat([self.log_edge_error(X) for X in tangent.particles.X.split(2048)])
        rule = tangent.particles.coarse((tangent.shares.log() + logs).exp())
        return tangent._replace(
            error=tangent.error + self.support.process()(Integral(rule)).variance[0]
        )


class _Values(NamedTuple):
    """``n x d`` distinct nodes, their depths and noise variances, and their coordinates."""

    X: Tensor
    depth: Tensor
    noise: Tensor
    chart: Chart

    @property
    def Z(self) -> Tensor:
        return self.chart.standard(self.X)

    def model(self, kernel: Kernel, rows: Tensor, latent: Tensor, noise: Tensor) -> FunctionalGP:
        """A GP on the user's inputs, from a kernel on the coordinates."""
        if self.chart.measure is not None:
            kernel = ChartedKernel(kernel, self.chart.measure, self.chart)
        return FunctionalGP(self.X[rows], latent, noise, kernel, ZeroMean())


class _Surface(NamedTuple):
    """A fit to the ``kept`` ones of ``n`` values, and the depths that it expects of them all."""

    base: FunctionalGP
    warp: TailWarp
    misfit: Misfit
    frame: Frame
    kept: Tensor
    expected: Tensor


def _surface(values: _Values, learn_noise: bool, steps: int, fit: Fitter) -> _Surface:
    """The fit to the values that are neither minus infinity nor at the foot of a cliff."""
    Z, depth = values.Z, values.depth
    frame = Frame.of(Z, depth.where(depth < FLOOR, math.inf))

    def fitted(kept: Tensor) -> _Surface:
        own, noise = depth[kept], values.noise[kept]
        exact = not (learn_noise or noise.any())
        chart = values.chart.fitted(values.X[kept], own, frame, steps) if exact else values.chart
        inputs = chart(values.X[kept])
        kernel, warp, misfit = fit_peak(inputs, own, noise, frame, learn_noise, steps, fit)
        latent, slope = warp.forward(own)
        noise = (noise + misfit(own)) * slope.square()
        base = values._replace(chart=chart).model(kernel, kept, latent, noise)
        expected = -warp.inverse(latent_at(base, values.X)[0])[0]
        return _Surface(base, warp, misfit, frame, kept, expected)

    first = fitted(depth < TUNING.cutoff * frame.depth)
    # A deep value that the fit overrules lies at the foot of a cliff.
    least = (first.expected / 2).clamp_min(frame.depth - Z.shape[-1])
    cliff = first.kept & (depth - first.expected > least)
    near = first.expected < frame.depth / 2
    return fitted(first.kept & ~cliff) if (cliff & near).any() else first


def _support(values: _Values, surface: _Surface) -> FunctionalGP | None:
    """A GP that is positive where f is, if f drops to zero near its peak."""
    kept = surface.kept
    if not (~kept & (surface.expected < 3 * surface.frame.depth)).any():
        return None
    kernel, *sites = classify(values.Z, kept, surface.frame)
    return values.model(kernel, torch.ones_like(kept), *sites)


def _check_logs(Y: Tensor) -> None:
    if (bad := Y.isnan() | Y.isposinf()).any():
        row = int(bad.nonzero()[0, 0])
        raise ValueError(f"train_Y must be finite or -inf, but has {Y[row].item()} in row {row}.")
    if Y.isneginf().all():
        raise ValueError("Every value in train_Y is -inf, so the scale is unknown.")
    if len(Y) > MAX_NODES:
        raise ValueError(f"LogGP takes at most {MAX_NODES:,} nodes, but there are {len(Y):,}.")
