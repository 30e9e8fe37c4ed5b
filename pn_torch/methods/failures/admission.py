"""A result that admits what is not known where runs fail, and says where that is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.discrepancy.unexplored import among_successes, where_runs_succeed
from pn_torch.inference.calibrated import Calibrated
from pn_torch.inference.distribution import Distribution, half_width_factor, t_factor
from pn_torch.inference.failures import Admitting, Failures, admitting
from pn_torch.inference.model import CalibratedGP
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes, Strategy
from pn_torch.measures.substitution import has_region
from pn_torch.methods.dense.data import SEPARATE
from pn_torch.methods.failures.learning import learnt
from pn_torch.models.base import FrozenModel
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.view import join_outputs, split_outputs
from pn_torch.tensors import TINY, map_tensors

#: Why a run failed that raised nothing.
NOT_FINITE = "The value was not finite."


def estimate(strategy: Strategy, history: History) -> Result:
    """The strategy's result, with the error for the region where its runs fail."""
    if strategy.tolerated_risk is None or not len(history.failed.X):
        return strategy.estimate(history)
    failures = learnt(strategy.measure, history.done, history.Y, history.failed)
    return admitted(strategy.estimate(replace(history, failures=failures)), failures)


@torch.no_grad()
def admitted(
    result: Result, failures: Failures | None, summed: Callable[[Admitting], Tensor] | None = None
) -> Result:
    """The result for an integral, with that error. One that has it already stays as it is.

    Args:
        result: From the runs that succeeded.
        failures: The belief about the others.
        summed: Gives the error's ``... x m`` integrals, if the result has no one measure.
    """
    if failures is None or result.failures is not None:
        return result
    result, measure = replace(result, failures=failures), result.measure
    if failures.region is None or result.posterior is None or not (summed or measure):
        return result
    whole, posterior = admitting(result.posterior, failures)
    if where_runs_succeed(result.posterior, failures.chance) is not result.posterior:
        result = replace(result, flags=tuple(map(among_successes, result.flags)))
    if summed:
        sizes = summed(posterior)
    else:
        measure = map_tensors(measure, Tensor.detach)
        sizes = measure.mass * posterior.summed(measure.normalized())
    own, sizes = result.distribution, sizes.view_as(result.distribution.center)
    scale = half_width_factor(own.dof) / t_factor(own.dof) * sizes
    known = own.spread.isfinite()
    unit = own.scale.hypot(scale).clamp_min(TINY).where(known, 1.0)
    spread = own.spread.where(~known, 1.0)
    matrix = partial(_matrix, own, scale, unit, posterior.loadings)
    share, diagnostics = (scale / unit).square() * known, dict(result.diagnostics)
    others = {cause: part * (1 - share) for cause, part in diagnostics.get("errors", {}).items()}
    diagnostics["errors"] = others | {"failures": share}
    build = partial(_model, result.model, posterior)
    return replace(
        result,
        distribution=replace(own, spread=spread, matrix=matrix, unit=unit),
        model=ModelListGP.deferred(build) if _is_long(result) else build(),
        posterior=whole,
        diagnostics=diagnostics,
    )


def _is_long(result: Result) -> bool:
    return isinstance(result.model, ModelListGP) and result.mean.numel() > SEPARATE


def _matrix(own: Distribution, scale: Tensor, unit: Tensor, loadings: Tensor) -> Tensor:
    """The correlations of the sum of both errors, with the outputs fastest."""
    known, flat = own.spread.isfinite().flatten(), unit.flatten()
    root = ((scale / unit).view(-1, len(loadings), 1) * loadings).flatten(0, 1)
    matrix = own.scale_matrix() / flat / flat.unsqueeze(-1) + root @ root.mT
    matrix = matrix.where(known & known.unsqueeze(-1), 0.0)
    return matrix.diagonal_scatter(own.spread.flatten().where(~known, 1.0))


def _model(model: Any, posterior: Admitting) -> Any:
    """The same model for the new posterior, if it stood for the old one."""
    models = [copy.copy(own) for own in split_outputs(model)]
    nodes, noises = posterior.failures.succeeded, posterior.noise.split(1)
    for j, own in enumerate(models):
        if isinstance(own, CalibratedGP):
            own.calibrate(posterior, j)
        elif isinstance(own, FrozenModel):
            models[j] = FrozenModel(Calibrated(posterior, j, nodes, noises[j]))
        else:
            return model
    return join_outputs(models, getattr(model, "correlation", None))


def reported(result: Result, failed: Nodes, total: int, reasons: Sequence[str] = ()) -> Result:
    """``result`` with the nodes that failed, of a ``total`` of runs, and a caution about them."""
    if not len(X := failed.X.detach()):
        return result
    ends = [(f"{a:.6g}", f"{b:.6g}") for a, b in torch.stack(X.aminmax(dim=0), -1).tolist()]
    if result.names:
        sides = [f"= {a}" if a == b else f"in [{a}, {b}]" for a, b in ends]
        for i, labels in (result.measure.categories if result.measure else {}).items():
            sides[i] = "= " + " or ".join(repr(labels[x]) for x in X[:, i].unique().tolist())
        where = "with " + ", ".join(f"{name} {side}" for name, side in zip(result.names, sides))
    elif len(X) == 1:
        where = f"at ({', '.join(a for a, _ in ends)})"
    else:
        where = "within " + " x ".join(f"[{a}, {b}]" for a, b in ends)
    if "levels" in result.diagnostics:
        where = f"of fidelity {' and '.join(map(str, failed.fidelity.unique().tolist()))}, {where}"
    flag = f"{len(X):,} of {total:,} evaluations failed, {where}{_chance_in_words(result)}"
    reasons = reasons or [NOT_FINITE] * len(X)
    found = {"failed": X, "failed_fidelities": failed.fidelity, "failure_reasons": list(reasons)}
    diagnostics = {**result.diagnostics, **found}
    source = result.source and reported(result.source, failed, total, reasons)
    return replace(result, flags=(*result.flags, flag), diagnostics=diagnostics, source=source)


def _chance_in_words(result: Result) -> str:
    if (failures := result.failures) is None or not len(failures.succeeded):
        return "; the estimate extrapolates there."
    center, draws = failures.overall()
    lower, upper = draws.quantile(draws.new_tensor([0.025, 0.975])).tolist()
    chance = (
        f". A run{failures.scope} fails with a chance of {center:.2g}, "
        f"95% interval [{lower:.2g}, {upper:.2g}]"
    )
    if result.measure is not None and has_region(result.measure):
        chance = ""  # such a measure has no draws
    if failures.region is None:
        return f"{chance}. That does not seem to depend on the place, so it widens no interval."
    advice = " A quantity with given_success=True or failed_as= needs no values there."
    return (
        f"{chance}. The failures mark a region where the function is not known, and the interval "
        f"allows for that.{advice * bool(chance and result.summarize)}"
    )
