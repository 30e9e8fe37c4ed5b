"""The result of the default inference: the integral, its cautions and its model."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.discrepancy.posterior import result_dof
from pn_torch.inference.errors import Belief
from pn_torch.inference.mixing import Derived, frame
from pn_torch.inference.model import CalibratedGP
from pn_torch.inference.result import Result
from pn_torch.methods.dense.cautions import cautions
from pn_torch.methods.dense.data import SEPARATE
from pn_torch.methods.dense.gradients import gradient_cautions
from pn_torch.methods.dense.group import Group
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.repeats import scatter_of
from pn_torch.models import FunctionalGP
from pn_torch.models.hyperparameters import scaled
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.view import join_outputs
from pn_torch.quantities.summary import summarize
from pn_torch.tensors import EPS, TINY, map_tensors


def integral_of(fit: TableFit) -> Result:
    """The result for the fit's measure. Its mean is differentiable in the table's values."""
    belief: Any = fit.posterior.integral(fit.probability)
    (X, Y, *_), mass = fit.table, map_tensors(fit.measure.mass, Tensor.detach)
    weights, residuals = Y.new_zeros(Y.shape[::-1]), torch.zeros_like(Y.detach())
    weights[:, fit.kept] = mass / max(len(fit.Y), 1)
    own, allowance = belief.stddev()[:, 0].square(), torch.zeros_like(belief.mean[:, 0])
    for (outputs, fitted, _), part, dense in zip(fit.groups, fit.parts, fit.beliefs):
        found: Any = part.integral(fit.probability)
        rows = (fit.distinct if fit.thinned and part is not dense else fit.kept).nonzero()[:, 0]
        weights[outputs[:, None], rows] = mass * found.weights
        residuals[fit.kept.nonzero(), outputs] = fitted.errors.standardized.mT
        left_out, unit = dense.left_out, dense.left_out.quadrature.unit
        own[outputs] = own[outputs].minimum((left_out.model_variance.sqrt() * unit).square())
        ratio = dense.widening * unit / dense.integral(fit.probability).stddev()[:, 0]
        allowance[outputs] = (left_out.parts["allowance"] * ratio.square()).nan_to_num(0)
    kernels, smoothness = kernels_of(fit)
    for span, part in zip(fit.spans, fit.spanned):
        if isinstance(part, Derived):  # each output is described as the nearest fitted one is
            found, outputs, rows = part.integral(fit.probability), span.outputs, fit.kept.nonzero()
            nearest, variance = span.fitted[part.nearest], belief.stddev()[:, 0].square()
            weights[outputs[:, None], rows[:, 0]] = mass * found.weights
            share = (own / variance)[nearest].nan_to_num(1).clamp_min(EPS)
            own[outputs] = (share * variance[outputs]).where(
                variance[outputs].isfinite(), own[nearest]
            )
            residuals[rows, outputs] = part.standardized(residuals[rows, span.fitted])
            allowance[outputs], smoothness[outputs] = allowance[nearest], smoothness[nearest]
            for j, like in zip(outputs.tolist(), [dict(kernels[i]) for i in nearest.tolist()]):
                kernels[j] = like

    distribution = belief.distribution(result_dof(fit.dof, fit.noisy))
    linear = all(own.family.is_linear for g in fit.groups for own, _ in g.fitted.members)
    center = mass * distribution.center
    if fit.table.gradients is None:
        center = center + (weights * (Y - Y.detach()).mT).sum(-1)
    (flags, moments), build = cautions(fit), partial(_model, fit, belief)
    return Result(
        replace(distribution.times(mass), center=center),
        ModelListGP.deferred(build) if len(Y.mT) > SEPARATE else build(),
        X,
        Y,
        own * mass**2,
        "approximate, by regression" if fit.thinned else str(belief.method),
        flags=flags + gradient_cautions(fit),
        diagnostics={
            "residuals": residuals,
            "allowance": allowance.clamp_max(1),
            "errors": belief.shares(),
            "kernels": kernels,
            "smoothness": smoothness,
            **scatter_of(fit),
        },
        rule=partial(_block_weights, weights) if linear else None,
        posterior=fit.posterior,
        measure=fit.measure,
        summarize=summarize,
        fits=tuple(fit.fitter.fits),
        moments=moments.__getitem__,
    )


def kernels_of(fit: TableFit) -> tuple[list[dict[str, float]], Tensor]:
    """For each fitted output, the weight of each family and the smoothness of the best."""
    kernels: list[dict[str, float]] = [{} for _ in range(fit.Y.shape[-1])]
    smoothness = fit.Y.new_full((len(kernels),), math.nan)
    for outputs, fitted, plain in fit.groups:
        # What a polynomial leaves may be only rounding, which is rough.
        smoothness[outputs] = (plain if fitted.best.family.is_exact else fitted.best).family.nu
        for candidate, shares in fitted.members:
            for output, share in zip(outputs.tolist(), shares.tolist()):
                name = candidate.family.name
                kernels[output][name] = kernels[output].get(name, 0.0) + share
    return kernels, smoothness


@any_grad_mode
@torch.no_grad()
def _model(fit: TableFit, belief: Belief) -> Any:
    """The posterior as a BoTorch model; a list of them for several outputs."""
    models = {}
    for j in fit.constant.tolist():
        Yvar = None if fit.Yvar is None else fit.Yvar[:, [j]]
        models[j] = FunctionalGP(fit.X, fit.Y[:, [j]], Yvar, learn_noise=fit.options.learn_noise)
    places = {j: (g, i) for g in fit.groups for i, j in enumerate(g.outputs.tolist())}
    for span, part in zip(fit.spans, fit.spanned):
        nearest = span.fitted[part.nearest] if isinstance(part, Derived) else span.outputs
        for column, (j, like) in enumerate(zip(span.outputs.tolist(), nearest.tolist())):
            models[j] = _plain_model(fit, *places[like], j)
            models[j].calibrate(
                *(part.select([column]), 0) if isinstance(part, Derived) else (part, column)
            )
    return join_outputs([models[j].eval() for j in sorted(models)], belief.correlation)


def _plain_model(fit: TableFit, group: Group, column: int, j: int) -> CalibratedGP:
    """The most probable ordinary GP for a group's column, in the units of output ``j``."""
    plain, output = group.plain, [j]
    own, fitted = frame(fit.Y[:, [j, int(group.outputs[column])]])[1]
    family: Any = plain.family
    theta = plain.theta[: len(family.root)]
    unit = plain.hypothesis.warp.unit[column] * (own / fitted)
    variance = (plain.scale[column] * unit**2).clamp(TINY, 1e300)
    Yvar = None if fit.Yvar is None else fit.Yvar[:, output]
    kernel, mean = scaled(family.module(theta), variance), family.setting.polynomial()
    model = CalibratedGP(fit.X, fit.Y[:, output], Yvar, kernel, mean, fit.options.learn_noise)
    if fit.options.learn_noise:
        model.likelihood.noise_covar.noise = (family.noise(theta) * variance).clamp_min(TINY)
    return model


def _block_weights(weights: Tensor) -> Tensor:
    """``m x n`` weights, each output's on its own values, as ``m x n m``."""
    return torch.diag_embed(weights.mT, dim1=0, dim2=2).flatten(1)
