"""Nodes that minimise the Bayes risk under the fitted posterior."""

from __future__ import annotations

import os
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ZeroMean
from torch import Tensor

from pn_torch.design.acquisition import qBayesRisk
from pn_torch.design.acquisition.greedy import rank_one_greedy
from pn_torch.design.acquisition.space import nearest
from pn_torch.gp.prior import Prior
from pn_torch.gp.repeats import is_new
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.measures import Empirical
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.reach import within_reach
from pn_torch.models.base import FrozenModel
from pn_torch.tensors import TINY

# The points that stand for the measure, which are also the candidates. They are chosen from so many
# times more, where the error is largest.
_TARGET, _SURPLUS = int(os.environ.get("TARGET", 768)), 8

# A new value is taken to leave this share of the variance at its node. No model is so good that
# the slope between two close nodes would be worth a node.
_DISTRUST = float(os.environ.get("DIS", 0.05))

# The most outputs that choose nodes in one stage.
_TURNS = 4


@torch.no_grad()
def risk_nodes(fit: TableFit, pending: Tensor, count: int, seed: int) -> Tensor:
    """At most ``count`` nodes beside the fit's and ``pending``.

    The outputs whose values are predicted worst take turns. One that is known to rounding has
    nothing to go by, and leaves its turn to the others.
    """
    outputs = [
        (doubt, group, column)
        for group in fit.groups
        for column, doubt in enumerate(group.fitted.errors.doubt.tolist())
        if doubt > _SETTLED
    ]
    outputs = sorted(outputs, key=lambda entry: -entry[0])[: min(_TURNS, count)]
    X = pending
    for turn, (_, group, column) in enumerate(outputs):
        share = (count - len(X) + len(pending)) // (len(outputs) - turn)
        X = torch.cat([X, _for_output(fit, group.fitted, column, X, share, seed + turn)])
    return X[len(pending) :]


_SETTLED = 1e-6


def _for_output(
    fit: TableFit, fitted: Fitted, column: int, pending: Tensor, count: int, seed: int
) -> Tensor:
    """Nodes one at a time, each where it lowers the variance of one integral most."""
    family: Any = fitted.best.family
    taken, size = torch.cat([fit.X, pending]), max(_TARGET, 6 * count)

    def stddev(X: Tensor) -> Tensor:
        return fitted.predict(X).scale[:, column]

    surplus = _SURPLUS if fit.measure.dim <= 4 else 2
    rule = inner_rule(family.chart.measure, taken, surplus * size, stddev, seed + 1)
    rule = rule.thinned(stddev(rule.points), size)
    X = torch.cat([nearest(fit.probability, rule.points), pending])
    allowed = within_reach(fit.probability, fit.X, fitted.data.Y[:, column], X) & is_new(X, taken)
    if not allowed.any():
        return X[:0]
    return X[_greedy(fitted, column, rule, X, allowed, min(count, int(allowed.sum())))]


def _greedy(
    fitted: Fitted, column: int, rule: Rule, X: Tensor, allowed: Tensor, count: int
) -> Tensor:
    """The indices of the best rows of ``X``: the rule's points, and then the pending ones."""
    at = fitted.at(X)
    # The function is measured in its own standard deviations, which span decades beside a pole.
    unit = at.stddev()[column].clamp_min(TINY)
    table = _Table(at.covariance(at, column, unit).fill_diagonal_(1.0).nan_to_num_(0).clamp_(-1, 1))
    rows, size = torch.arange(len(X)).to(X).unsqueeze(-1), len(rule.points)
    links = table.matrix[:, :size].square() * rule.weights + TINY
    around = links @ unit[:size] / links.sum(-1)
    noise = (
        _DISTRUST * (around / unit).clamp(1, 1e6).square()
        + (fitted.noise[column].sqrt() / unit).clamp_max(1e6).square()
    )
    risk = qBayesRisk(
        FrozenModel(Prior(table, ZeroMean(), 1, X.new_zeros(1))),
        Empirical(rows[:size], rule.weights * unit[:size] / unit.max() + TINY),
        X_pending=rows[size:],
        noise=lambda chosen: noise[chosen[..., 0].long()],
    )
    return rank_one_greedy(risk, rows[allowed], count)[:, 0].long()


class _Table(Kernel):
    """A covariance matrix, as a kernel on its indices."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return self.matrix[x1.long(), x2.long().mT]
