"""Nodes that minimise the Bayes risk under the fitted posterior."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from pn_torch.design.acquisition import qBayesRisk
from pn_torch.design.acquisition.greedy import rank_one_greedy
from pn_torch.design.acquisition.space import nearest
from pn_torch.gp.repeats import is_new
from pn_torch.inference.calibrated import Calibrated
from pn_torch.inference.rules import inner_rule
from pn_torch.methods.dense.inference import Group, TableFit
from pn_torch.methods.dense.reach import within_reach
from pn_torch.models.base import FrozenModel

# The points that stand for the measure, which are also the candidates, and how many they are from.
_TARGET, _POOL = int(os.environ.get("TARGET", 1024)), 8192


@torch.no_grad()
def risk_nodes(
    fit: TableFit, group: Group, column: int, pending: Tensor, count: int, seed: int
) -> Tensor:
    """At most ``count`` nodes, one at a time, for the integral of one of a group's outputs."""
    fitted = group.fitted
    measure = fitted.best.family.chart.measure

    def stddev(X: Tensor) -> Tensor:
        return fitted.predict(X).scale[:, column]

    size = max(_TARGET, 4 * count)
    rule = inner_rule(
        measure,
        torch.cat([fit.X, pending]),
        2 * size if measure.dim == 1 else 8 * size,
        stddev,
        seed + 1,
    )
    rule = rule.thinned(stddev(rule.points), size)
    pool = nearest(fit.probability, rule.points) if not within_reach else rule.points
    pool = pool[within_reach(fit, group.outputs[column], pool)]
    pool = pool[is_new(pool, torch.cat([fit.X, pending]))]
    noise = group.fitted.noise[column : column + 1]
    process = Calibrated(fitted, column, fit.X, noise)
    risk = qBayesRisk(FrozenModel(process), rule.as_measure(), X_pending=pending)
    return rank_one_greedy(risk, pool, min(count, len(pool))) if len(pool) else pool
