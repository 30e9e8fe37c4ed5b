"""Quantities of a run's own value, noise included, and not of its mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.inference.atoms import Atoms, Range, as_range, recognised
from pn_torch.inference.limited import Limited
from pn_torch.inference.posterior import Wrapped
from pn_torch.inference.rules import Rule
from pn_torch.measures import BATCHES
from pn_torch.quantities.draws import Sampled
from pn_torch.quantities.inputs import Inputs
from pn_torch.quantities.joint import FEW, joint
from pn_torch.quantities.output import Effort, Output
from pn_torch.quantities.rare import Proposal
from pn_torch.quantities.scatter import Scatter
from pn_torch.quantities.transformed import Transformed
from pn_torch.tensors import EPS

if TYPE_CHECKING:
    from pn_torch.quantities.base import Quantity

# The draws are split among so many independent rules, so that they hold the error of the sums too.
_RULES = 8

# For a few outputs and for many: the points in a rule, and the draws on each.
_SIZES = (1024, 64), (256, 32)

# The share of the points that come from a wide normal, and the width of the noise's normal scores.
_WIDE, _WIDER = 0.3, 1.6

# The most values that are used, and those for each draw of the noise at a point.
_ROWS, _PER_REPEAT = 2048, 64

# Noise changes a quantity in proportion to its variance. That is lost in the error of n values if
# the residuals are below this over sqrt(n) of the values' standard deviation.
_FAINT = 0.25

# Fewer values say nothing of the noise's law.
_FEWEST = 6


@any_grad_mode
@torch.no_grad()
def joint_with_noise(
    integral: Any,
    quantities: Sequence[Quantity],
    inputs: Inputs,
    effort: Effort,
    outputs: Sequence[int],
    progress: bool = True,
) -> tuple[Sampled, list[int], dict[Any, int]]:
    """:func:`~pn_torch.quantities.joint.joint`, with new draws for what is asked ``with_noise``.

    They take the ranks of those without noise, and so stay coupled to the other numbers.
    """
    found, sizes, moments = joint(integral, quantities, inputs, effort, outputs, progress)
    if not any(q.with_noise for q in quantities) or not (table := _table(integral, inputs.dim)):
        return found, sizes, moments
    jobs: dict[Any, list[tuple[Quantity, Tensor]]] = {}
    start = 0
    for quantity, size in zip(quantities, sizes):
        sources = [quantity.transform] if quantity.transform else outputs
        columns = torch.arange(start, start := start + size * len(sources)).view(size, -1)
        for source, own in zip(sources, columns.mT.to(found.center.device)):
            if quantity.with_noise and not (quantity.is_linear and quantity.transform is None):
                jobs.setdefault(source, []).append((quantity, own))
    draws, known, changed = found.draws.clone(), found.spread.isfinite(), []
    for source, asked in jobs.items():
        runs = _Runs(integral, inputs, source, *table, many=len(jobs) > FEW)
        columns = torch.cat([own for _, own in asked])
        if runs.is_faint or not known[columns].any():
            continue
        if len(runs.y) < _FEWEST or not runs.y.diff().any():
            known[columns] = False
            continue
        new = runs.draws([quantity for quantity, _ in asked])
        order = new[:, 0].argsort()[torch.linspace(0, len(new) - 1, len(draws)).round().long()]
        draws[:, columns] = new[order[draws[:, columns[0]].argsort().argsort()]]
        changed += columns.tolist()
    drawn: Any = Sampled.of(draws, found.bounds, known)
    # The median stays on the values' atoms, and no heavy tail among the draws can move it.
    center, unit = found.center.clone(), found.unit * torch.ones_like(found.center)
    center[changed], unit[changed] = draws[:, changed].median(0).values, drawn.unit[changed]
    return (
        replace(found, center=center, spread=drawn.spread, unit=unit, draws=draws),
        sizes,
        moments,
    )


def _table(integral: Any, dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """The best simulator's nodes, values, fitted means and residuals, if it may have noise."""
    X, Y, diagnostics = integral.X.detach(), integral.Y.detach(), integral.diagnostics
    if levels := diagnostics.get("levels"):
        top = X[:, -1] == len(levels) - 1
        X, Y, diagnostics = X[top, :dim], Y[top], levels[-1].diagnostics
    if "scatter" not in diagnostics or not len(X):
        return None
    if (residuals := diagnostics["scatter"]) is None:
        raise ValueError(
            "with_noise needs runs at one decision, and those of pn.maximize and pn.minimize are "
            "at many. Call pn.propagate with the decision fixed at result.best."
        )
    if residuals.shape != Y.shape:  # so many values hardly move their own fit
        residuals = torch.full_like(Y, math.nan)
    known = residuals.isfinite().any(-1)
    rows = (known | ~known.any()).nonzero()[:, 0]
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:_ROWS].tolist()]
    X, Y, residuals = X[rows], Y[rows], residuals[rows]
    mean = integral.posterior.mean(X)
    return X, Y, mean, residuals.where(residuals.isfinite(), Y - mean)


def atoms_of_runs(Y: Tensor, declared: Range | None = None) -> Atoms:
    """The steps and the limits of ``n x m`` noisy values, whose law has any plateau already."""
    single = torch.finfo(torch.float32).eps * bool((Y.float() == Y).all())
    atoms = recognised(Y[:, :0], Y, max(single, EPS), declared)
    return atoms._replace(margins=atoms.margins * atoms.is_flag)


class _Runs:
    """Future runs of one ``source``, which is an output's index or a transform."""

    def __init__(
        self,
        integral: Any,
        inputs: Inputs,
        source: Any,
        X: Tensor,
        Y: Tensor,
        mean: Tensor,
        residuals: Tensor,
        many: bool,
    ) -> None:
        self.inputs, self.X, (self.size, self.count) = inputs, X, _SIZES[many]
        if callable(source):
            view = self.posterior = Transformed(integral.posterior, source, integral.Y)
            self.y, self.mean, predicted = map(view, (Y, mean, Y - residuals))
        else:
            self.posterior = Output(integral.posterior, X, inputs, source).posterior
            self.y, self.mean, predicted = (t[:, source] for t in (Y, mean, Y - residuals))
        self.residuals = self.y - predicted
        # The mean keeps to the limits of the values, but only those have their steps.
        whole, declared = integral.posterior, None
        while isinstance(whole, Wrapped) and not isinstance(whole, Limited):
            whole = whole.inner
        if isinstance(whole, Limited) and not callable(source):
            declared = as_range(whole.atoms.limits[:, source])
        self.atoms = atoms_of_runs(self.y.unsqueeze(-1), declared)
        # Flags that have never changed say nothing of whether noise can change them.
        if callable(source) and not self.y.diff().any():
            self.is_faint = bool(_are_faint(Y, residuals).all())
        else:
            self.is_faint = bool(_are_faint(self.y, self.residuals))

    def _rule(self, seed: int, random: np.random.Generator) -> Rule:
        inputs = self.inputs
        if not inputs.standard.has_draws:
            return Proposal.centered(inputs).watching(_WIDE).draw(inputs, self.size, seed)[1]
        # Half of the batches err from the whole as that does from the measure behind the draws.
        Z = inputs.from_unit(inputs.sobol(2 * self.size, inputs.standard.unit_dim, seed))
        Z = Z.unflatten(0, (BATCHES, -1))[random.permutation(BATCHES)[::2].tolist()].flatten(0, 1)
        return Rule(Z, torch.ones_like(Z[:, 0]), True)

    def draws(self, quantities: Sequence[Any]) -> Tensor:
        """``S x K`` draws of the quantities' components."""
        random, n, count = np.random.default_rng(0), len(self.y), self.count
        rules = [self._rule(seed, random) for seed in range(_RULES)]
        X = torch.cat([self.X, *(self.inputs.points(rule.points) for rule in rules)])
        mean = self.posterior.mean(X)[:, 0]
        errors = self.posterior.paths(X, count, 0, self.size // 4)[..., 0] - mean
        # The residuals already hold the error by which a typical point exceeds a node.
        variances = errors.square().mean(0)
        counted = (variances[n:].median() - variances[:n].median()).relu()
        errors[:, n:] *= (1 - counted / variances[n:]).nan_to_num(0).relu().sqrt()
        at_nodes = errors[:, :n].repeat(_RULES, 1)
        scatter = Scatter(self.X, self.y, self.mean, self.residuals, at_nodes, random)
        repeats, parts = min(1 + n // _PER_REPEAT, _RULES), []
        for i, rule in enumerate(rules):
            rows = torch.arange(self.size, device=X.device).repeat(repeats)
            shares = (random.permutation(len(rows)) + random.random(len(rows))) / len(rows)
            normal = _WIDER * torch.special.ndtri(X.new_tensor(shares))
            weights = rule.weights[rows] * (normal.square() * (_WIDER**-2 - 1) / 2).exp()
            rows, own = rows + n + i * self.size, slice(i * count, (i + 1) * count)
            model = scatter.unmatched(X[rows], mean[rows], errors[:, rows], normal, own)
            parts.append((model, own, weights))

        @cache
        def values(signed: bool) -> list[Tensor]:
            matched = (scatter.matched(model, own, signed) for model, own, _ in parts)
            return [self.atoms(y.unsqueeze(-1))[..., 0] for y in matched]

        def of(quantity: Any, signed: bool) -> Tensor:
            pairs = zip(values(signed), parts)
            return torch.cat([quantity._checked(y, weights) for y, (*_, weights) in pairs])

        found = [of(quantity, True) for quantity in quantities]
        for quantity, drawn in zip(quantities, found):
            if (drawn == drawn[0]).all():  # that no run has changed its sign does not rule it out
                free = of(quantity, False)
                half = free[:, 0].argsort()[::2]  # by rank, so that all draws shape the tail
                drawn[half] = free[half]
        return torch.cat(found, -1)


def _are_faint(Y: Tensor, residuals: Tensor) -> Tensor:
    return residuals.norm(dim=0) <= _FAINT * Y.std(0).nan_to_num(0)
