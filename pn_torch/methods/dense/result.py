"""The result of the default inference: the integral, its cautions and its model."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.inference.calibrated import KnownIntegral
from pn_torch.inference.distribution import Distribution, t_factor
from pn_torch.inference.model import CalibratedGP
from pn_torch.inference.result import Result
from pn_torch.inference.table import Table
from pn_torch.methods.dense.cautions import cautions
from pn_torch.methods.dense.data import known_errors
from pn_torch.methods.dense.inference import Group, TableFit
from pn_torch.methods.dense.integral import Quadrature
from pn_torch.methods.dense.moments import finite_moments
from pn_torch.methods.dense.regression import Regression
from pn_torch.models import FunctionalGP
from pn_torch.models.hyperparameters import scaled
from pn_torch.models.view import join_outputs
from pn_torch.quantities.summary import summarize
from pn_torch.tensors import EPS, TINY, map_tensors, sum_of

# The relative error of the 1-D rule for a density.
_LINE_RULE = 1e-10

# A variance that comes from residuals rests on few of them, and has about this many degrees of
# freedom. They shape the tails; the 95% half-width does not depend on them.
_RESIDUAL_DOF = 3.0

# Residuals have heavy tails, so this many count as one degree of freedom in the half-width, which
# is Satterthwaite's count for a kurtosis of 9. Noise lightens them. The count stops at the last.
_RESIDUALS_PER_DOF, _NOISY_PER_DOF, _FEWEST_DOF = 4.0, 3.0, 2.0

# The parts of the variance that more rows between the same outermost nodes would lower.
_BETWEEN = ("model", "allowance", "members", "grid")

# A regression is not used if its variance is so many times that of its centres' own rule.
_WORSE = 1.5


class Integrals:
    """The integrals of a fit's ``m`` outputs against its probability measure.

    Attributes:
        mean: The ``m`` estimates.
        rows: A mask of the ``n`` rows of the table that have a weight.
        weights: ``m x n`` weights on them.
        unit: The ``m`` units of the variances.
        variance: The ``m`` sums of all parts. It is infinite where nothing is known.
        allowance: The part that allows for a wrong model.
        sampling: The part from draws that stand for the measure.
        model_variance: The best member's own.
        residuals: ``n x m`` standardised leave-one-out residuals.
        quadratures: Each group's integrals.
    """

    @torch.no_grad()
    def __init__(self, fit: TableFit) -> None:
        (n, m), Y, self.rows = fit.Y.shape, fit.Y, fit.kept
        self.mean, self.weights = Y.mean(0).nan_to_num(0), Y.new_full((m, n), 1 / max(n, 1))
        self.unit, self.variance = (
            Y.new_ones(m),
            Y.new_full((m,), 0.0 if fit.exhausted else math.inf),
        )
        self.allowance, self.model_variance = Y.new_zeros(m), self.variance.clone()
        self.sampling = Y.new_zeros(m)
        self.residuals, self.method = torch.zeros_like(Y), Method.CLOSED_FORM
        self.quadratures = [
            Quadrature(g.fitted, fit.probability, g.plain, fit.coverage.grids) for g in fit.groups
        ]
        for (outputs, fitted, _), own in zip(fit.groups, self.quadratures):
            self.mean[outputs], self.weights[outputs] = own.mean, own.weights
            self.unit[outputs], self.variance[outputs] = own.unit, sum_of(own.parts.values())
            self.allowance[outputs] = own.parts["allowance"]
            self.sampling[outputs] = own.parts.get("draws", 0.0)
            self.model_variance[outputs] = own.model_variance
            self.residuals[:, outputs] = fitted.errors.standardized.mT
            self.method = max(self.method, own.method)
        digits = _LINE_RULE if self.method is Method.LINE_RULE else 2 * EPS
        size = self.mean.abs().maximum((self.weights * Y.mT).norm(dim=-1).nan_to_num(posinf=0))
        self.variance += (max(fit.table.precision, digits) * size / self.unit).square()
        self.variance = self.variance.nan_to_num(math.inf, math.inf).clamp_min(TINY)

    @torch.no_grad()
    def with_all_rows(self, fit: TableFit) -> Integrals:
        """The same from every row of a thinned table, by a :class:`Regression`."""
        table = Table(*map_tensors(tuple(fit.table), lambda t: t.detach()[fit.distinct]))
        errors, centres = known_errors(table, fit.charts.own.lengthscale), fit.kept[fit.distinct]
        new = copy.copy(self)
        new.rows, new.weights = fit.distinct, torch.zeros_like(table.Y.mT)
        new.weights[:, centres] = self.weights
        new.mean, new.variance = self.mean.clone(), self.variance.clone()
        new.allowance, new.model_variance = self.allowance.clone(), self.model_variance.clone()
        for (outputs, _, plain), own in zip(fit.groups, self.quadratures):
            rule = Regression(plain, table.X, table.Y[:, outputs], errors[:, outputs], centres)
            if rule.gain > _WORSE:  # it extrapolates far, which the centres alone do better
                continue
            new.weights[outputs] = rule.weights
            new.mean[outputs] = plain.hypothesis.warp.values(rule.weights @ rule.values)
            between = sum_of(own.parts[name] for name in _BETWEEN if name in own.parts)
            rest = (self.variance[outputs] - between).clamp_min(0) + rule.discretization
            new.variance[outputs] = rest + rule.sampling.maximum(rule.gain * between)
            new.allowance[outputs] *= rule.gain
            new.model_variance[outputs] *= rule.gain
        return new


def integral_of(fit: TableFit) -> Result:
    """The result for the fit's measure. Its mean is differentiable in the table's values."""
    own, (X, Y, *_), mass = Integrals(fit), fit.table, fit.measure.mass
    found = own.with_all_rows(fit) if fit.thinned and fit.control is None else own
    mass = mass.detach() if isinstance(mass, Tensor) else mass
    flags, unknown, moments = cautions(fit, found.quadratures)
    variance = found.variance.masked_fill(unknown, math.inf)
    weights = Y.new_zeros(Y.shape[::-1])
    weights[:, found.rows] = mass * found.weights
    center = mass * found.mean + (weights * (Y - Y.detach()).mT).sum(-1)

    free = max(fit.dof, 1)
    dof = free if fit.noisy else min(free, _RESIDUAL_DOF)
    spread = _spread(fit, variance, own.sampling, dof)
    matrix = partial(_scale_matrix, spread, found.residuals)
    distribution = Distribution(center, spread, matrix, dof, unit=mass * found.unit)
    residuals = torch.zeros_like(Y.detach())
    residuals[fit.kept] = found.residuals
    own_spread = _spread(fit, own.variance.masked_fill(unknown, math.inf), own.sampling, dof)
    own_variance = Distribution(own.mean, own_spread, None, dof, unit=own.unit).variance()
    explored = bool(fit.groups) and not any(fit.coverage.messages())
    return Result(
        distribution,
        _model(fit, own, own_variance),
        X,
        Y,
        (found.model_variance.sqrt() * mass * found.unit).square(),
        "approximate, by regression" if fit.thinned else str(found.method),
        flags=flags,
        diagnostics={
            "residuals": residuals,
            "allowance": (found.allowance / variance).nan_to_num(0),
            **_kernels(fit),
        },
        rule=partial(_block_weights, weights),
        posterior=fit.posterior,
        measure=fit.measure,
        summarize=summarize,
        moments=partial(finite_moments, fit.probability, fit.X, fit.Y, explored, moments),
    )


def _spread(fit: TableFit, variance: Tensor, sampling: Tensor, dof: float) -> Tensor:
    """The squared scales for ``dof`` degrees of freedom that give the right 95% half-widths.

    Those are Student's: for the values' own degrees in the ``sampling`` part of the variance, and
    for fewer in the part that comes from residuals.
    """
    free = max(fit.dof, 1)
    fewer = max(
        free / (_NOISY_PER_DOF if fit.noisy else _RESIDUALS_PER_DOF), min(free, _FEWEST_DOF)
    )
    squares = (variance - sampling) * t_factor(fewer) ** 2 + sampling * t_factor(free) ** 2
    return squares / t_factor(dof) ** 2


def _kernels(fit: TableFit) -> dict[str, Any]:
    """For each output, the weight of each family and the smoothness of the best."""
    kernels: list[dict[str, float]] = [{} for _ in range(fit.Y.shape[-1])]
    smoothness = fit.Y.new_full((len(kernels),), math.nan)
    for outputs, fitted, _ in fit.groups:
        smoothness[outputs] = fitted.best.family.nu
        for candidate, shares in fitted.members:
            for output, share in zip(outputs.tolist(), shares.tolist()):
                name = candidate.family.name
                kernels[output][name] = kernels[output].get(name, 0.0) + share
    return {"kernels": kernels, "smoothness": smoothness}


@torch.no_grad()
def _model(fit: TableFit, found: Integrals, variance: Tensor) -> Any:
    """The posterior as a BoTorch model; a list of them for several outputs."""
    models = {}
    for j in fit.constant.tolist():
        Yvar = None if fit.Yvar is None else fit.Yvar[:, [j]]
        models[j] = FunctionalGP(fit.X, fit.Y[:, [j]], Yvar, learn_noise=fit.options.learn_noise)
    for group in fit.groups:
        for column, j in enumerate(group.outputs.tolist()):
            models[j] = model = _plain_model(fit, group, column)
            known = KnownIntegral(
                fit.probability, found.mean[j], variance[j], found.weights[j], found.method
            )
            model.calibrate(group.fitted, column, known if variance[j].isfinite() else None)
    return join_outputs([models[j].eval() for j in sorted(models)])


def _plain_model(fit: TableFit, group: Group, column: int) -> CalibratedGP:
    """The most probable ordinary GP for one output, in the user's units."""
    plain, output = group.plain, group.outputs[column : column + 1]
    family: Any = plain.family
    theta = plain.theta[: len(family.root)]
    variance = (plain.scale[column] * plain.hypothesis.warp.unit[column] ** 2).clamp(TINY, 1e300)
    Yvar = None if fit.Yvar is None else fit.Yvar[:, output]
    kernel, mean = scaled(family.module(theta), variance), family.setting.polynomial()
    model = CalibratedGP(fit.X, fit.Y[:, output], Yvar, kernel, mean, fit.options.learn_noise)
    if fit.options.learn_noise:
        model.likelihood.noise_covar.noise = (family.noise(theta) * variance).clamp_min(TINY)
    return model


def _scale_matrix(spread: Tensor, residuals: Tensor) -> Tensor:
    """The errors of two integrals are as correlated as their leave-one-out residuals."""
    directions = torch.nn.functional.normalize(residuals, dim=0, eps=TINY)
    roots = directions * spread.nan_to_num(posinf=0).sqrt()
    return (roots.mT @ roots).diagonal_scatter(spread)


def _block_weights(weights: Tensor) -> Tensor:
    """``m x n`` weights, each output's on its own values, as ``m x n m``."""
    return torch.diag_embed(weights.mT, dim1=0, dim2=2).flatten(1)
