"""Noise or roughness? No fit can tell them apart, but a second value at one node does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pn_torch.families import Nugget
from pn_torch.gp.repeats import conflicts, first_equal, is_new
from pn_torch.inference.data import spread_of
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.strategy import History
from pn_torch.inference.table import Table
from pn_torch.measures import Draws, Empirical, Measure
from pn_torch.measures.scores import scored
from pn_torch.methods.dense.group import Group
from pn_torch.methods.dense.held_out import residuals_of
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.options import Inference
from pn_torch.methods.dense.pool import balanced_subset

# n values look rough if their residuals exceed this over n^2 of their spread, while families with
# at most one derivative have this share of the fit.
_RESOLVED, _ROUGH = 16.0, 0.3

# Or, under any family, if they exceed this share of it for each input.
_PER_INPUT = 0.025

# Counts agree by chance, so they get two repeats, and one more for each doubling of so many values.
_CHANCE_ROWS = 32

# The most repeats that part noise from roughness, and the values that each of them needs.
_CHECKS, _PER_CHECK = 3, 8

# Outside these shares of the noise that recur, one repeat is enough.
_SETTLED = 0.05, 0.7

#: A sum over a finite support claims no error at all, so there flags get so many, counts half.
ON_SUPPORT = 8

# The largest denominator of a fraction that may recur by chance.
_TRIALS = 1000

# Repeats within these shares of their own size and of the values' spread differ by rounding.
_JITTER = 1e-4, 1e-2

# Noisy values whose residuals exceed this share of their spread are best at representative nodes.
_SCATTERED = 0.1

# So are a table's rows, if an ordinary GP leaves this share of the values' variance unexplained.
_UNEXPLAINED = 0.5


def with_repeats(options: Inference, *tables: Table) -> tuple[Inference, list[Table]]:
    """What to fit in a run, where repeats that disagree show noise and not a mistake.

    A sum on a GPU or on threads may change its last digits. That only lowers a table's precision.
    """
    found = []
    for table in tables:
        X, Y = table.X.detach(), table.Y.detach()
        exact = (torch.zeros_like(Y) if table.Yvar is None else table.Yvar).sum(-1) == 0
        first, apart = conflicts(X, Y, exact, table.precision)
        if apart.any():
            gaps = (Y - Y[first]).abs()
            relative = (gaps / Y.abs())[apart].max().item()
            if relative < _JITTER[0] and (gaps < _JITTER[1] * spread_of(Y))[apart].all():
                table = table._replace(precision=relative)
            else:
                options = replace(options, learn_noise=True)
        found.append(table)
    return options, found


def may_repeat(history: History) -> bool:
    """Whether no noise is given, and no repeat is still being evaluated."""
    done, first = len(history.Y), first_equal(torch.cat([history.done.X, history.pending.X]))
    return history.Yvar is None and bool((first[done:] >= done).all())


@torch.no_grad()
def repeats(fit: TableFit, others: Tensor, last: bool = True) -> Tensor:
    """The rows of the fit's table to evaluate again; none unless an output looks rough.

    They are those that an ordinary GP foresees worst, where noise is the least likely to recur.
    Once there is noise, they show whether it explains all that the fit takes for it.

    Args:
        fit: That of the first rows of a run.
        others: The run's other nodes, among which there may be repeats.
        last: Whether no later stage can wait to see if more nodes resolve the function.
    """
    X, rows = fit.table.X, fit.kept.nonzero()[:, 0]
    if fit.noisy:
        return _of_noise(fit, others) if last else rows[:0]
    for group, column in _rough(fit, last):
        y = group.fitted.data.Y[:, column]
        again = first_equal(torch.cat([X, others])).bincount()[rows] > 1
        _, labels, counts = y.unique(return_inverse=True, return_counts=True)
        tied = (counts[labels] > 1) | (y == y.round()).all()
        most = 2 + max((len(y) // _CHANCE_ROWS).bit_length() - 1, 0)
        if (again & ~tied).any() or (left := most - int(again.sum())) <= 0:
            continue
        order = (group.plain.left_out.values[column].abs() * ~again).argsort(descending=True)
        # A few 0/1 values are easily split in two, so it takes more to single out an unlucky one.
        if len(counts) == 2 and not last:
            return rows[order[: int(not again.any())]]
        if not tied[order[0]]:
            return rows[order[:1]]
        # A plateau's value may be one of a noisy few, and any other value settles the rest.
        return rows[torch.cat([order[:1], order[1:][tied[order[1:]].argsort(stable=True)]])[:left]]
    return rows[:0]


def _of_noise(fit: TableFit, others: Tensor) -> Tensor:
    """The row whose noise looks largest; then the next ones, if it is open how much would recur."""
    rows, nodes = fit.kept.nonzero()[:, 0], first_equal(torch.cat([fit.table.X, others]))
    again, made = nodes.bincount()[nodes[rows]] > 1, len(nodes) - len(nodes.unique())
    count = min(_CHECKS if made else 1, len(rows) // _PER_CHECK) - made
    for _, fitted, _ in fit.groups if count > 0 else ():
        share = fitted.errors.recurring.unsqueeze(-1)
        is_open = (_SETTLED[0] < share) & (share < _SETTLED[1]) | (not made)
        sizes, order = (fitted.errors.scatter.abs() * ~again * is_open).amax(0).topk(count)
        if sizes[0] > 1:
            return rows[order[sizes > 1]]
    return rows[:0]


def repeats_on_support(fit: TableFit) -> Tensor:
    """The rows to evaluate again once every point of a measure has been tried.

    Few values cannot look rough, so only a fit that foresees them all spares a repeat. One is
    enough for a value that cannot recur by chance.
    """
    Y, rows, made = fit.Y, fit.kept.nonzero()[:, 0], int((~fit.distinct).sum())
    fits = [group.fitted for group in fit.groups]
    foreseen = fits and all(f.size > ON_SUPPORT and _misses(f).max() < _JITTER[0] for f in fits)
    if foreseen or fit.noisy or not len(Y):
        return rows[:0]
    ordered, order = Y.sort(0)
    gaps = ordered.diff(dim=0, prepend=ordered[:1] - 1, append=ordered[-1:] + 1) != 0
    alone = gaps[1:].scatter(0, order, gaps[1:] & gaps[:-1])
    for row, j in alone.nonzero()[:_CHANCE_ROWS].tolist():
        y = Y[row, j].item()  # a simple fraction may be a count over a number of trials
        if not math.isclose(Fraction(y).limit_denominator(_TRIALS), y, rel_tol=1e-12):
            return rows[[row]][made:]
    order = (Y - Y.median(0).values).abs().sum(-1).argsort(descending=True, stable=True)
    count = ON_SUPPORT // (1 if gaps[1:].sum(0).max() <= 2 else 2)
    return rows[order].repeat(count)[made:count]


def _rough(fit: TableFit, last: bool) -> Iterator[tuple[Group, int]]:
    """The fitted outputs whose values could be noisy."""
    for group in fit.groups:
        fitted = group.fitted
        families = [(member.candidate.family, member.share) for member in fitted.members]
        share = sum(own * (f.nu <= 1.5 or isinstance(f, Nugget)) for f, own in families)
        misses, resolved = _misses(fitted), _RESOLVED / fitted.size**2
        rough = (share > _ROUGH) & (misses > resolved)
        # The next stage would chase noise that passes for a peak or a jump.
        best = fitted.best.family
        now = last or fit.exhausted or best.is_local or best.is_floor or isinstance(best, Nugget)
        # With short lengthscales a smooth kernel passes through noise too, but predicts none.
        most = min(_PER_INPUT * fitted.dim, 2 * _SCATTERED) if last else _UNEXPLAINED**0.5
        rough = rough & now | (misses > max(most, 4 * resolved))
        yield from (
            (group, j) for j in (rough | (fitted.errors.breaks > 0)).nonzero()[:, 0].tolist()
        )


def is_scattered(fit: TableFit) -> bool:
    """Whether noise outweighs whatever a choice of nodes could resolve, in every output.

    What the features of a table's rows leave unexplained, as a label's luck, repeats but is noise.
    """
    if fit.options.learn_noise:
        fits = (group.fitted for group in fit.groups)
        return all(not f.best.family.is_local and (_misses(f) > _SCATTERED).all() for f in fits)
    rough = _rough(fit, True) if _is_table(fit.probability) else ()
    return any(g.plain.left_out.values[j].square().mean() > _UNEXPLAINED for g, j in rough)


def _is_table(measure: Measure) -> bool:
    return isinstance(measure, Empirical) and not isinstance(measure, Draws)


def scatter_of(fit: TableFit) -> dict[str, Tensor]:
    """If the values may be noisy, a diagnostic with their ``n x m`` leave-one-out residuals.

    They may be if they look it and no repeat has agreed. What was not left out has NaN.
    """
    unsettled = _rough(fit, True) if fit.distinct.all() and not fit.exhausted else ()
    if not (fit.noisy or any(_misses(g.fitted)[j] > _SCATTERED for g, j in unsettled)):
        return {}
    return {"scatter": residuals_of(fit)}


def representative(measure: Measure, taken: Tensor, total: int, seed: int) -> Tensor:
    """``total`` Sobol points, less the nearest to each ``taken`` node. Noise wants even weights."""
    if isinstance(measure, Empirical):
        return balanced_subset(measure, taken, (total - len(taken)) * _is_table(measure), seed)
    X = measure.sample(total, seed, "sobol")
    Z, known = map(scored(measure).standardize, (X, taken))
    distances = torch.cdist(*(torch.special.ndtr(t.nan_to_num(0)) for t in (known, Z)))
    X = X[np.setdiff1d(range(total), linear_sum_assignment(distances.cpu().square())[1]).tolist()]
    return X[is_new(X, taken)]


def _misses(fitted: Fitted) -> Tensor:
    """The root mean squares of the leave-one-out residuals, over the values' spreads."""
    Y = fitted.data.Y
    residuals = fitted.errors.residuals.mT * fitted.warp.slope(Y) / spread_of(Y)
    return residuals.square().mean(0).sqrt()
