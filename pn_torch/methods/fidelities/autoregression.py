"""Each fidelity as a multiple of the one below, plus a difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.inference.combined import Sum
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.kernels import AutoregressiveKernel
from pn_torch.measures import Measure
from pn_torch.methods.dense import Inference, integral_of
from pn_torch.methods.dense.inference import atoms_of
from pn_torch.methods.fidelities.levels import LevelFit, labelled, weighted_sum
from pn_torch.methods.fidelities.plateaus import off_plateau
from pn_torch.models import MultiOutputGP, PolynomialMean
from pn_torch.models.hyperparameters import scaled
from pn_torch.models.view import join_outputs, split_outputs

# A level's kernel in the joint model is widened to cover its band at this share of so many points.
_COVERED, _PROBES = 0.8, 128


class Fidelity:
    """A fitted level f = rho (f_below - its average) + d, for each of ``m`` outputs.

    The fitted level below is a control variate, so that rho is integrated out. With too few values
    to learn rho, it is ``guess``. The nodes need not be nested: what the fit below misses then
    counts as part of d.

    Args:
        level: Its data.
        below: The nearest lower level that has values.
        measure: What is integrated against.
        inference: The options of its fit.
        guess: What rho is expected to be.

    Attributes:
        fit: Its fit.
        part: The fit's result, whose mean is the integral of f. Its error is that of d alone.
        own: The belief about f with the error of d alone.
        rho: The ``m`` factors.
        fixed: The multiple of the level below that was taken off its values before the fit.
        average: The ``m`` estimates of f's mean under the measure.
        posterior: The belief about f, with the errors of the levels below.
    """

    def __init__(
        self,
        level: Table,
        below: Fidelity | None,
        measure: Measure,
        inference: Inference,
        guess: float = 1.0,
    ) -> None:
        self.level, self.below = level, below
        self._last: tuple[Tensor, Tensor] | None = None
        X, Y, ones = level.X, level.Y, level.Y.new_ones(level.Y.shape[-1])
        needed = math.comb(measure.dim + inference.degree, inference.degree) + 2
        fixed, control = below is not None and len(X.unique(dim=0)) < needed, None
        if below is not None and fixed:
            Y = Y - guess * below.variation(X).detach()
        elif below is not None:
            values = below.variation(X)
            useful = below.is_informative() & (values != values[0]).any(0)
            control = partial(below.variation, used=useful) if useful.any() else None
        self.fit = LevelFit(inference, level._replace(Y=Y), measure, control)
        self.part = integral_of(self.fit)
        self.own = off_plateau(self.fit, below.level) if below else self.fit.posterior
        self.fixed = fixed * guess
        self.rho = self.fit.control_factors() if control else self.fixed * ones
        self.average: Tensor = (
            below.average if below and not len(X) else (self.part.mean / measure.mass).detach()
        )
        self._chain: list[Fidelity] = [*(below._chain if below else ()), self]
        self.posterior = _last(self._chain)

    def variation(self, X: Tensor, used: Tensor | float = 1.0) -> Tensor:
        """The fitted f less its average, ``[batch] x n x m``, times the ``m`` flags ``used``."""
        # Each kernel of every level above asks for the same points, so without this memory the
        # time would grow exponentially with the number of levels.
        if self._last is None or not _interchangeable(self._last[0], X):
            values = self.posterior.mean(X.flatten(end_dim=-2)) - self.average
            self._last = X, values.reshape(*X.shape[:-1], len(self.average))
        return self._last[1] * used

    def is_informative(self) -> Tensor:
        """``m`` flags for outputs that vary, by a known scale."""
        varies = (self.level.Y[0] != self.level.Y).any(0)
        return varies & self.part.distribution.half_width.isfinite()

    @torch.no_grad()
    def kernels(self) -> list[Kernel]:
        """For each output, the ordinary GP's kernel for d, as wide as the level's own band."""
        kernels = [model.covar_module for model in split_outputs(self.part.model)]
        probes = self.fit.probability.sample(_PROBES, seed=0, method="sobol")
        for outputs, fitted, plain in self.fit.groups:
            own, warp, at = plain(Evaluation(probes)), plain.hypothesis.warp, fitted.at(probes)
            squares = at.stddev().square() + (at.mean - warp.values(own.mean.mT).mT).square()
            ratios = (squares / own.model_variance).nan_to_num().quantile(_COVERED, dim=-1)
            for j, scale in zip(outputs.tolist(), ratios):
                kernels[j] = scaled(kernels[j].base_kernel, scale.maximum(kernels[j].outputscale))
        return kernels


def _interchangeable(first: Tensor, second: Tensor) -> bool:
    """Whether points are the same, or equal while no gradient could tell them apart."""
    return first is second or (not torch.is_grad_enabled() and first.equal(second))


def combination(fits: Sequence[Fidelity], weights: Tensor) -> Sum:
    """The sum of levels with ``L x m`` weights, as one of their own fits, which are independent.

    A level's error is its own plus rho times that of the one below.
    """
    means, errors, offset = list(weights), list(weights), torch.zeros_like(weights[0])
    for i, fit in reversed(list(enumerate(fits))):
        if fit.below is not None:
            j = fits.index(fit.below)
            means[j] = means[j] + fit.fixed * means[i]
            errors[j] = errors[j] + fit.rho * errors[i]
            offset = offset - fit.fixed * bool(len(fit.level.X)) * means[i] * fit.below.average
    parts = [fit.own for fit in fits]
    return Sum(parts, torch.stack(means), torch.stack(errors), offset)


def _last(fits: Sequence[Fidelity]) -> Sum:
    ones = torch.ones_like(fits[-1].rho)
    return combination(fits, torch.stack([ones * (fit is fits[-1]) for fit in fits]))


class Best:
    """The last of the levels f_l = rho_l f_(l-1) + d_l. One without values is passed over.

    Attributes:
        fits: The levels, from the bottom up.
        posterior: The belief about the last.
        fitted: The same. All of its errors are those of the fits.
    """

    def __init__(self, levels: Sequence[Table], measure: Measure, inference: Inference) -> None:
        self.measure, self.fits, below = measure, list[Fidelity](), None
        for level in levels:
            self.fits.append(Fidelity(level, below, measure, inference))
            below = self.fits[-1] if len(level.X) else below
        self.posterior = self.fitted = _last(self.fits)

    def result(self) -> Result:
        """Its integral."""
        top, rho = self.fits[-1], torch.stack([fit.rho for fit in self.fits])
        atoms = atoms_of(top.level, top.fit.probability, top.fit.options.output_range)
        return weighted_sum(
            top.part.mean if len(top.level.X) else self.measure.mass * top.average,
            [fit.part for fit in self.fits],
            self.fitted.errors,
            self.posterior,
            _joint_model(self.fits, rho),
            "Fidelity",
            atoms.only_limits() if top.fit.noisy else atoms,
            Y=torch.cat([fit.level.Y for fit in self.fits]),
            diagnostics={"rho": rho[1:]},
        )


def _joint_model(fits: Sequence[Fidelity], rho: Tensor) -> Any:
    """The levels' own GPs as one autoregressive model, with the ``L x m`` factors ``rho``."""
    models, levels, kernels = [], [fit.level for fit in fits], [fit.kernels() for fit in fits]
    for j in range(rho.shape[-1]):
        own = [split_outputs(fit.part.model)[j] for fit in fits]
        nuggets = [model.likelihood.noise.detach() * model.learn_noise for model in own]
        noise = [
            nugget + (torch.zeros_like(level.Y) if level.Yvar is None else level.Yvar)[:, j]
            for level, nugget in zip(levels, nuggets)
        ]
        mean: PolynomialMean = max((model.mean_module for model in own), key=lambda m: m.degree)
        joint = MultiOutputGP(
            labelled([level.X for level in levels]),
            torch.cat([level.Y[:, j] for level in levels]),
            train_Yvar=torch.cat(noise),
            covar_module=AutoregressiveKernel([level[j] for level in kernels], rho[1:, j]),
            mean_module=mean,
        )
        models.append(joint.eval())
    return join_outputs(models)
