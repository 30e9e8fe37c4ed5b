"""Any method on a region: it integrates f J on a box, and the user sees f on the region."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.autograd import refusing
from pn_torch.gp.repeats import is_new
from pn_torch.inference.distribution import Distribution
from pn_torch.inference.errors import Belief
from pn_torch.inference.model import frozen_model
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import Around, History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.measures.substitution import CORNER, Substitution, has_region
from pn_torch.methods.failures import admitted, estimate, learnt, propose
from pn_torch.methods.fidelities.levels import labelled
from pn_torch.methods.lattice import SWITCH, WithLattices

# Formulas such as x^3 / (exp(x) - 1) overflow far beyond where they matter. So a node goes about
# this far towards infinity, or so many times as far as the last that holds this share of the most.
_REACH, _LEAP, _MATTERS = 300.0, 10.0, 1e-8

# Beside the upper quartile, this share is 0. A tail that falls by hundreds of decades would make
# the fit of a logarithm seem best, for its accuracy where nothing is to be gained.
_NEGLIGIBLE = 1e-13

# The step of a central difference, as a share of the way to the nearer face.
_STEP = 2e-5

_NO_GRADIENT = (
    "This result has no whole gradient, because it does not follow the limits of the region. To "
    "treat it as a constant, detach it."
)


def check_no_range(inference: Any) -> None:
    """Refuse limits on f, which say nothing of the f J that is fitted."""
    if getattr(inference, "output_range", None):
        raise ValueError(
            "output_range cannot be used with a region that has infinite or dependent limits."
        )


def on_region(strategy: Strategy) -> Strategy:
    """One of the library's strategies for an integral, behind a change of variables if need be."""
    if not has_region(strategy.measure):
        return strategy
    check_no_range(getattr(getattr(strategy, "dense", strategy), "inference", None))
    change = Substitution(strategy.measure)
    if isinstance(strategy, WithLattices):
        dense = replace(strategy.dense, measure=change.plain)
        return Substituted(WithLattices(dense, strategy.switch), change)
    return Substituted(replace(strategy, measure=change.plain), change)  # type: ignore[type-var]


def from_tables(
    method: Callable[[list[Table], Measure], Result],
    tables: list[Table],
    measure: Measure,
    failed: Sequence[Tensor] = (),
) -> Result:
    """``method(tables, measure)``, behind a change of variables if need be.

    ``failed`` has the nodes of each table's runs that gave no value.
    """
    if not has_region(measure):
        result = method(tables, measure)
        if not failed:
            return result
        done, Y = Nodes.by_level([t.X for t in tables]), torch.cat([t.Y for t in tables])
        return admitted(result, learnt(measure, done, Y, Nodes.by_level(failed)))
    X, Y = torch.cat([table.X for table in tables]), torch.cat([table.Y for table in tables])
    change = Substitution(measure).fitted(X, Y)
    plain, jacobians = zip(*(_plain_table(table, change) for table in tables))
    lost = [Z[jacobian.isfinite()] for Z, jacobian in map(change.inverse, failed)]
    return _restored(
        from_tables(method, list(plain), change.plain, lost), tables, jacobians, change
    )


def _plain_table(table: Table, change: Substitution) -> tuple[Table, Tensor]:
    """The rows that lie in the region, as values of f J, and every row's J."""
    Z, jacobian = change.inverse(table.X.detach())
    inside = jacobian.isfinite()
    factor = jacobian[inside, None]
    Yvar = None if table.Yvar is None else table.Yvar[inside] * factor.square()
    Y = table.Y[inside] * factor
    if len(Y) and change.open.any():
        Y = Y - Y.detach() * (Y.abs() < _NEGLIGIBLE * Y.abs().quantile(0.75, dim=0))
    plain = table._replace(X=Z[inside], Y=Y, Yvar=Yvar)
    if table.gradients is not None:
        given = table.Y.detach()[inside], table.gradients[inside]
        plain = plain._replace(gradients=_plain_gradients(plain.X, *given, change))
    return plain, jacobian


@torch.no_grad()
def _plain_gradients(Z: Tensor, Y: Tensor, gradients: Tensor, change: Substitution) -> Tensor:
    """d(f J)/dz = J (dx/dz)^T df/dx + f dJ/dz, by central differences: a limit may be any code."""
    jacobian = change.inverse(change.points(Z))[1].unsqueeze(-1)
    lower, upper = change.plain.bounds
    margins = (Z - lower).abs().minimum((upper - Z).abs())
    found = []
    for axis, margin in zip(torch.eye(Z.shape[-1]).to(Z), margins.mT):
        ends = [Z + side * _STEP * margin.unsqueeze(-1) * axis for side in (1, -1)]
        above, below = map(change.points, ends)
        moved = (above - below).unsqueeze(1)
        slope = (gradients * moved).where(moved != 0, 0).sum(-1)
        growth = (change.inverse(above)[1] - change.inverse(below)[1]).unsqueeze(-1)
        found.append((jacobian * slope + Y * growth) / ((ends[0] - ends[1]) @ axis).unsqueeze(-1))
    return torch.stack(found, -1)


def _plain_history(history: History, change: Substitution) -> tuple[History, Tensor]:
    """The history on the plain measure, and the Jacobians at the nodes that have values."""
    table, jacobian = _plain_table(history.table._replace(gradients=history.gradients), change)
    done = Nodes(table.X, history.done.fidelity[jacobian.isfinite()])
    pending, failed = (
        nodes._replace(X=change.inverse(nodes.X)[0]) for nodes in (history.pending, history.failed)
    )
    plain = History(done, table.Y, table.Yvar, pending, failed, history.precision)
    return replace(plain, gradients=table.gradients), jacobian


def _within_reach(Z: Tensor, plain: History, change: Substitution) -> Tensor:
    """``Z``, with any point that is needlessly far towards infinity reflected back."""
    for face, side, flags in zip((CORNER, CORNER + 1), (1, -1), change.open):
        margin = change.scale / (change.scale + _REACH)
        if len(plain.Y):
            gaps = (plain.done.X - face).abs()
            parts = gaps.unsqueeze(-1) * plain.Y.abs().unsqueeze(-2)
            matters = (parts >= _MATTERS * parts.amax(0)).any(-1)
            margin = margin.minimum(gaps.where(matters, 1.0).amin(0) / _LEAP)
        gap = side * (Z - face)
        Z = torch.where(flags & (gap < margin), face + side * (2 * margin - gap), Z)
    return Z


class Substituted(Around):
    """``inner``, which works on the plain measure of ``change``, in the user's coordinates."""

    def __init__(self, inner: Strategy, change: Substitution) -> None:
        super().__init__(inner, change.measure)
        self.change, self.kind = change, inner.kind  # type: ignore[misc]
        self._switch = inner.switch if isinstance(inner, WithLattices) else SWITCH

    def _suited(self, history: History, count: int) -> Substitution:
        """The change of variables for a run of ``count`` nodes. That of lattices cannot move."""
        return (
            self.change.fitted(history.done.X, history.Y) if count < self._switch else self.change
        )

    def repeats(self, history: History, remaining: float | None) -> Tensor:
        plain, jacobian = _plain_history(history, self._suited(history, len(history.taken.X)))
        return jacobian.isfinite().nonzero()[self.inner.repeats(plain, remaining), 0]

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = torch.column_stack(history.taken)
        change = self._suited(history, len(taken))
        plain = _plain_history(history, change)[0]
        while True:
            Z, fidelity = propose(self.inner, plain, least, remaining)
            # Lattices cannot move, and nodes that ignore the values must allow for any tail.
            held = self.adaptive and len(taken) < self._switch
            X = change.points(_within_reach(Z, plain, change) if held else Z)
            new = is_new(torch.column_stack([X, fidelity]), taken)
            if new.any() or not len(X):
                return Nodes(X[new], fidelity[new])
            # The way there and back rounds, so the method did not know these nodes for its own.
            pending = Nodes(*map(torch.cat, zip(plain.pending, (Z, fidelity))))
            plain = replace(plain, pending=pending)

    def estimate(self, history: History) -> Result:
        change = self._suited(history, len(history.Y))
        plain, jacobian = _plain_history(history, change)
        (X, fidelity), result = history.done, estimate(self.inner, plain)
        levels = [fidelity == level for level in range(len(self.costs))]
        tables = [Table(X[rows], history.Y[rows], None, history.precision) for rows in levels]
        return _restored(result, tables, [jacobian[rows] for rows in levels], change)


def _restored(
    result: Result, tables: Sequence[Table], jacobians: Sequence[Tensor], change: Substitution
) -> Result:
    """The result for f J on the plain measure as that for f, given each level's table and J."""
    X, Y = torch.cat([t.X for t in tables]), torch.cat([t.Y for t in tables])
    jacobian, diagnostics = torch.cat(list(jacobians)), dict(result.diagnostics)
    flags = tuple(_reworded(flag, tables, jacobians) for flag in result.flags)
    inside = jacobian.isfinite()
    if outside := int((~inside).sum()):
        flags += (
            f"{outside:,} of the {len(X):,} points lie outside the region, and are not used.",
        )
    if outside and "residuals" in diagnostics:
        diagnostics["residuals"] = torch.zeros_like(Y).index_put(
            (inside,), diagnostics["residuals"]
        )
    if levels := diagnostics.get("levels"):
        parts = zip(levels, tables, jacobians)
        diagnostics["levels"] = [_restored(part, [t], [j], change) for part, t, j in parts]
    assert result.posterior is not None
    posterior, own = _Divided(result.posterior, change), result.distribution
    center, spread = (refusing(t, change.live, _NO_GRADIENT) for t in (own.center, own.spread))
    # Of what the method added to its result, nothing that speaks of the box may pass.
    return Result(
        replace(own, center=center, spread=spread),
        frozen_model(posterior, X, posterior.noise, getattr(result.model, "correlation", None)),
        labelled([table.X for table in tables]) if levels else X,
        Y,
        result.model_variance,
        result.method,
        flags=flags,
        diagnostics=diagnostics,
        rule=result.rule and partial(_weights, result.rule, jacobian),
        posterior=posterior,
        measure=change.measure,
        fits=result.fits,
        failures=result.failures,
        summarize=result.summarize,  # which refuses the measure, with the cause
    )


def _reworded(flag: str, tables: Sequence[Table], jacobians: Sequence[Tensor]) -> str:
    """A caution that names a point or a row, with the user's own."""
    level = int(found[1]) if (found := re.match(r"(?:Level|Fidelity) (\d+): ", flag)) else 0
    rows = jacobians[level].isfinite().nonzero()[:, 0]

    def own(found: re.Match[str]) -> str:
        row = int(rows[int(found[2])])
        return f"{tables[level].X[row].tolist()} (row {row}" if found[1] else f"row {row}"

    return re.sub(r"(\[[^]]*\] \()?\brow (\d+)", own, flag)


def _weights(rule: Callable[[], Tensor], jacobian: Tensor) -> Tensor:
    """The ``m x n m`` weights on f J as weights on f, with zeros for the rows outside."""
    plain, inside = rule(), jacobian.isfinite()
    weights = plain.new_zeros(len(plain), len(jacobian), len(plain))
    weights[:, inside] = plain.unflatten(-1, (-1, len(plain))) * jacobian[inside, None]
    return weights.flatten(1)


class _Divided(Posterior):
    """The belief about f, from that about f J. It has none outside the region, or where J is 0."""

    def __init__(self, plain: Posterior, change: Substitution) -> None:
        self.plain, self.change = plain, change
        self.dim, self.size, self.signed = plain.dim, plain.size, plain.signed

    def _located(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The points on the plain measure, and ``... x t x 1`` Jacobians that are NaN for 0."""
        Z, jacobian = self.change.inverse(X.flatten(end_dim=-2))
        return Z.view_as(X), jacobian.where(jacobian > 0, math.nan).view(*X.shape[:-1], 1)

    def at(self, X: Tensor) -> Belief:
        Z, jacobian = self._located(X)
        if (outside := jacobian[..., 0].isnan()).any():
            raise ValueError(
                f"The function was fitted inside {self.change.measure}, which does not hold "
                f"{X[outside][0].tolist()}."
            )
        at = self.plain.at(Z)
        errors = [error.times(1 / jacobian.mT) for error in at.errors]
        return Belief(at.mean / jacobian.mT, errors)

    def predict(self, X: Tensor) -> Distribution:
        Z, jacobian = self._located(X)
        band = self.plain.predict(Z)
        return band.times(1 / jacobian)

    def paths(self, X: Tensor, *args: Any, **options: Any) -> Tensor:
        Z, jacobian = self._located(X.detach())
        return self.plain.paths(Z, *args, **options) / jacobian
