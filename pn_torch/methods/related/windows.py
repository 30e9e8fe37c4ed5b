"""A table that is too long for one solve, as windows of neighbouring rows that share a kernel.

The kernel is chosen on a part of the table. Each window is then a fit of its own, with its own
scale, residuals and tails, so the time and the memory are linear in the number of values.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.discrepancy.residuals import LocalAllowance
from pn_torch.functionals import Evaluation
from pn_torch.inference.average import Member
from pn_torch.inference.candidate import Candidate, Hypothesis, marginal_likelihood
from pn_torch.inference.data import Data, subset
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.table import Table
from pn_torch.measures import Empirical, Product
from pn_torch.methods.dense import TableFit
from pn_torch.methods.dense.data import distinct_rows, known_errors
from pn_torch.methods.related.rows import halves, nearest_row, scaled, split
from pn_torch.tensors import on_host

#: The most values for one fit.
DENSE = 3072

# The values on which the kernel is chosen, the most of a window's own rows, and a window's size.
_PILOT, _OWN, WINDOW = 1024, 1792, 2048


class Part(NamedTuple):
    """The belief over (x, t) that serves some rows and outputs, from some nodes of the table."""

    rows: Tensor
    outputs: Tensor
    nodes: Tensor
    whole: WithDiscrepancy


def pilot(table: Table) -> Table:
    """The part of a long table on which the kernel is chosen."""
    indices = torch.arange(len(table.X)).to(table.Y).unsqueeze(-1)
    rows = subset(Data(Evaluation(table.X), table.Y, indices), _PILOT).error
    assert rows is not None
    return table.map(lambda t: t[rows[:, 0].long()])


def windows(fit: TableFit, table: Table) -> Iterator[Part]:
    """Each window, for all outputs that vary in the ``fit``."""
    (measure, columns), like = split(fit.probability), fit.beliefs[0]
    outputs, lengthscale = torch.cat([g.outputs for g in fit.groups]), fit.charts.given.lengthscale
    errors = known_errors(table, lengthscale)

    def data(X: Tensor, Y: Tensor, errors: Tensor) -> Data:
        return Data(Evaluation(X), Y[:, outputs], errors[:, outputs])

    # The outputs share the kernel that suits them best on average, and so one factorisation.
    few = subset(data(fit.X, fit.Y, known_errors(fit.table, lengthscale)[fit.kept]), _PILOT // 2)
    plains = [_like(group.plain, few) for group in fit.groups]
    best = max(plains, key=lambda own: marginal_likelihood(own).mean().item())
    for rows, nodes in _neighbourhoods(table.X[:, -columns.shape[-1] :], columns):
        if not fit.options.learn_noise:
            nodes = nodes[distinct_rows(table.map(itemgetter(nodes)), lengthscale)]
        candidate = _like(best, data(table.X[nodes], table.Y[nodes], errors[nodes]))
        member = Member(candidate, errors.new_ones(len(outputs)))
        fitted = Fitted([member], LocalAllowance, best, [(best.family, best.theta)])
        near = nearest_row(table.X[nodes, measure.dim :], columns).unique()
        joint = Product(measure, Empirical(columns[near])).named(fit.probability.names)
        whole = WithDiscrepancy(fitted, joint, candidate, like.free, like.precision, [])
        yield Part(rows, outputs, nodes, whole)


def _like(candidate: Candidate, data: Data) -> Candidate:
    return Hypothesis(candidate.family, data).like(candidate.theta[: len(candidate.family.root)])


def _neighbourhoods(T: Tensor, columns: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Groups of neighbouring rows, each with its own nodes and then the nearest others."""
    owners, places = nearest_row(T, columns), scaled(columns, columns)
    counts, tree = owners.bincount(minlength=len(columns)), KDTree(on_host(scaled(T, columns)))
    nodes_of = owners.argsort(stable=True).split(counts.tolist())
    groups = [torch.arange(len(columns), device=T.device)]
    while groups:
        rows = groups.pop()
        if len(rows) > 1 and counts[rows].sum() > _OWN:
            groups += halves(places, rows)
            continue
        own = torch.cat([nodes_of[row] for row in rows.tolist()])
        own = own[torch.as_tensor(np.random.default_rng(0).permutation(len(own))[:DENSE])]
        near = torch.as_tensor(tree.query(on_host(places[rows].mean(0)), WINDOW)[1]).to(own)
        yield rows, torch.cat([own, near[~torch.isin(near, own)][: max(WINDOW - len(own), 0)]])
