"""From collocation data to a solution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean

from pn_torch.functionals import Evaluation, Functional
from pn_torch.inference.fit import fit
from pn_torch.inference.posterior import Fitted
from pn_torch.methods.pde.allowance import Allowance
from pn_torch.methods.pde.check import Check
from pn_torch.methods.pde.collocation import Collocation
from pn_torch.methods.pde.families import Radial, families
from pn_torch.methods.pde.problem import Part
from pn_torch.methods.pde.residual import Residual
from pn_torch.methods.pde.score import Criterion
from pn_torch.methods.pde.solution import PDESolution, Widened
from pn_torch.methods.pde.stretch import Stretch
from pn_torch.methods.pde.tuning import TUNING
from pn_torch.models.hyperparameters import scaled
from pn_torch.tensors import EPS, TINY


def solved(
    parts: Sequence[Part], data: Collocation, check: Check, stretch: Stretch | None
) -> tuple[PDESolution, Fitted | None]:
    """The solution under the default prior, and its fit if the data allow one."""
    residual = Residual(check, parts)
    rows = Functional([block for own in check.rows for block in own.blocks])
    between = replace(data, functional=rows, Y=torch.cat(residual.values).unsqueeze(-1))
    if not (data.is_constant and between.is_constant):
        # The nodes may see only the far tail of a narrow source.
        return _fitted(residual, replace(data, least=EPS * between.Y.abs().max().item()), stretch)
    size = data.Y.detach().abs().max()
    kernel = Radial(data, data.order + 0.5).module(torch.zeros_like(data.widths))
    return plain(data, scaled(kernel, torch.where(size > 0, size, 1.0) ** 2), None), None


def plain(data: Collocation, kernel: Kernel, mean: Mean | None) -> PDESolution:
    """The solution under a given prior, with no allowance."""
    prior = PDESolution(data.probes[:0], [], covar_module=kernel, mean_module=mean)
    return prior.condition(data.functional, data.values).eval()


def _fitted(
    residual: Residual, given: Collocation, stretch: Stretch | None
) -> tuple[PDESolution, Fitted]:
    with torch.no_grad():
        data = given.detached()
        subsets = data.thinned(TUNING.searched), data
        priors = families(data, residual.check, stretch)
        criterion = Criterion(priors[0], subsets, residual)
        fitted = fit(
            priors,
            data,
            lambda fitted: Allowance(fitted, criterion.weights, residual),
            score=criterion,
            average=criterion.choose,
            subsets=subsets,
            effort=TUNING.effort,
        )
        best, probes = fitted.best, Evaluation(data.probes)
        own = (fitted.warp.unit**2 * best.scale)[0] + TINY / EPS
        ratios = fitted.predict(data.probes).variance()[:, 0] / (own * best(probes).model_variance)
        inflation = ratios.quantile(0.9).clamp_min(1).sqrt()
    family: Any = best.family
    solution = plain(given, scaled(family.module(best.theta), own * inflation**2), family.mean)
    solution.inflation = inflation.item()
    solution.stand_for(partial(Widened, fitted, given))
    return solution, fitted
