"""Each fidelity as a multiple of the one below, plus a difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.repeats import first_equal
from pn_torch.inference import Inference
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.kernels import AutoregressiveKernel
from pn_torch.measures import Measure
from pn_torch.methods.fidelities.levels import labelled, weighted_sum
from pn_torch.models import MultiOutputGP, PolynomialMean, as_process
from pn_torch.models.view import join_outputs, split_outputs


class Fidelity(NamedTuple):
    """A fitted level f = rho (f_below - its average) + d, for each of ``m`` outputs.

    Attributes:
        level: Its data.
        part: The fit, whose mean is the integral of f and whose model describes d.
        rho: ``m`` factors.
        below: The nearest lower level that has values.
        average: The ``m`` estimates of f's mean under the measure.
        exact: Whether the values are free of noise.
    """

    level: Table
    part: Result
    rho: Tensor
    below: Fidelity | None
    average: Tensor
    exact: bool

    def predict(self, X: Tensor) -> Tensor:
        """The fitted f less its average, ``[batch] x n x m``."""
        values = as_process(self.part.model)(Evaluation(X)).mean.unflatten(-1, (-1, len(self.rho)))
        values = values if self.below is None else values + self.rho * self.below.predict(X)
        return values - self.average

    def control(self, X: Tensor) -> Tensor:
        """As :meth:`predict`, but with the values themselves where they are known."""
        values, n = self.predict(X), len(self.level.X)
        if not self.exact:
            return values
        rows = first_equal(torch.cat([self.level.X, X]))
        table = values.new_empty(len(rows), len(self.rho))
        table[rows[n:]] = values
        table[rows[:n]] = self.level.Y.detach() - self.average
        return table[rows[n:]]

    def is_informative(self) -> Tensor:
        """``m`` flags for outputs that vary, by a known scale."""
        return self.part.distribution.half_width.isfinite() & (self.level.Y[0] != self.level.Y).any(
            0
        )


def fit_fidelities(
    levels: Sequence[Table], measure: Measure, inference: Inference
) -> list[Fidelity]:
    """Fit f_l = rho_l f_(l-1) + d_l from the bottom up.

    Each level takes the fitted one below as a control variate, so that rho is integrated out. With
    too few values to learn rho, it is 1. The nodes need not be nested: what the fit below misses
    then counts as part of d_l.
    """
    fits: list[Fidelity] = []
    below, needed = None, math.comb(measure.dim + inference.degree, inference.degree) + 2
    for level in levels:
        X, Y, Yvar, *_ = level
        rho, control = Y.new_zeros(Y.shape[-1]), None
        if below is not None and len(X.unique(dim=0)) < needed:
            rho, Y = rho + 1, Y - below.control(X)
        elif below is not None:
            control = below.control(X)
            useful = below.is_informative() & (control != control[0]).any(0)
            control = control * useful if useful.any() else None
        part = inference(level._replace(Y=Y), measure, control=control)
        average = below.average if below and not len(X) else (part.mean / measure.mass).detach()
        exact = not (inference.learn_noise or (Yvar is not None and Yvar.any()))
        fits.append(
            Fidelity(level, part, part.diagnostics.get("control", rho), below, average, exact)
        )
        below = fits[-1] if len(X) else below
    return fits


def best_fidelity(fits: Sequence[Fidelity], measure: Measure) -> Result:
    """The integral of the last level. Its error is its own plus rho times that of the one below."""
    levels, parts = [fit.level for fit in fits], [fit.part for fit in fits]
    rho = torch.stack([fit.rho for fit in fits])
    factors = torch.cat([rho[1:].flip(0).cumprod(0).flip(0), torch.ones_like(rho[:1])])
    for i, level in enumerate(levels[:-1]):
        factors[i] *= len(level.X) > 0  # a fidelity without values is passed over
    return weighted_sum(
        parts[-1].mean if len(levels[-1].X) else measure.mass * fits[-1].average,
        parts,
        factors,
        _joint_model(parts, levels, rho),
        "Fidelity",
        Y=torch.cat([level.Y for level in levels]),
        diagnostics={"rho": rho[1:]},
    )


def _joint_model(parts: Sequence[Result], levels: Sequence[Table], rho: Tensor) -> Any:
    """The levels' own GPs as one autoregressive model, with the ``L x m`` factors ``rho``."""
    models = []
    for j in range(rho.shape[-1]):
        own = [split_outputs(part.model)[j] for part in parts]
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
            covar_module=AutoregressiveKernel([model.covar_module for model in own], rho[1:, j]),
            mean_module=mean,
        )
        models.append(joint.eval())
    return join_outputs(models)
