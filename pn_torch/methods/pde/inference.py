"""From collocation data to a solution."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean

from pn_torch.functionals import Evaluation
from pn_torch.inference.fit import fit
from pn_torch.methods.pde.allowance import Doubt
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.families import Radial, families
from pn_torch.methods.pde.score import Judge
from pn_torch.methods.pde.solution import PDESolution, Widened
from pn_torch.methods.pde.tuning import TUNING
from pn_torch.models.hyperparameters import scaled
from pn_torch.tensors import EPS, TINY


def solved(data: Collocation, kernel: Kernel | None, mean: Mean | None) -> PDESolution:
    """The solution under the user's prior, or else under the default fit."""
    if kernel is None and data.is_constant:
        warnings.warn(
            "Every value seen agrees with a constant solution, so its scale is unknown and the "
            "band is a guess. If the problem has narrow features, use more nodes.",
            stacklevel=3,
        )
        size = data.Y.detach().abs().max()
        kernel = Radial(data, data.order + 0.5).module(torch.zeros_like(data.widths))
        kernel = scaled(kernel, torch.where(size > 0, size, 1.0) ** 2)
    return _fitted(data) if kernel is None else _plain(data, kernel, mean)


def _plain(data: Collocation, kernel: Kernel, mean: Mean | None) -> PDESolution:
    prior = PDESolution(data.probes[:0], [], covar_module=kernel, mean_module=mean)
    return prior.condition(data.functional, data.values).eval()


def _fitted(given: Collocation) -> PDESolution:
    with torch.no_grad():
        data = given.detached()
        few = data.thinned(TUNING.searched)
        judge = Judge(few, data)
        fitted = fit(
            families(data),
            data,
            lambda fitted: Doubt(fitted, judge.says),
            score=judge,
            average=judge.choose,
            subsets=(few, data),
            effort=TUNING.effort,
        )
        best, probes = fitted.best, Evaluation(data.probes)
        own = (fitted.warp.unit**2 * best.scale)[0] + TINY / EPS
        ratios = fitted.predict(data.probes).variance()[:, 0] / (own * best(probes).model_variance)
        inflation = ratios.quantile(0.9).clamp_min(1).sqrt()
    family: Any = best.family
    solution = _plain(given, scaled(family.module(best.theta), own * inflation**2), family.mean)
    solution.inflation = inflation.item()
    solution.stand_for(partial(Widened, fitted))
    return solution
