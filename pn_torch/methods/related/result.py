"""The result for many rows: one integral for each, their covariance on demand, and the cautions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pn_torch.discrepancy.posterior import result_dof
from pn_torch.discrepancy.unexplored import Coverage
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.inference.distribution import Distribution, half_width_factor, t_factor
from pn_torch.inference.errors import Belief
from pn_torch.inference.model import frozen_model
from pn_torch.inference.result import Result, rounded
from pn_torch.inference.sliced import Slice
from pn_torch.inference.table import Table
from pn_torch.measures import Measure, cautions_of, draws_in
from pn_torch.methods.dense import TableFit
from pn_torch.methods.dense.result import kernels_of
from pn_torch.methods.related.integrals import RowBelief, RowIntegrals
from pn_torch.methods.related.rows import Rows, crossed, nearest_row, split
from pn_torch.methods.related.windows import WINDOW, Part, windows
from pn_torch.models.names import name_model
from pn_torch.quantities.summary import Row, Summary
from pn_torch.tensors import EPS, TINY, ArrayLike, map_tensors, root_sum_of_squares

# The most rows in print, and the points at which a row is compared with the table's gaps.
_PRINTED, _PROBES = 7, 16

_DIVERGENT = (
    "Some integrals look divergent: towards {}, the values grow faster than the mass falls. If "
    "they do exist, more nodes will show that."
)


@dataclass(frozen=True, eq=False, repr=False)
class RelatedResult(Result):
    """A :class:`~pn_torch.Result` with one integral for each of ``D`` rows.

    ``mean``, ``stddev`` and ``interval()`` have length ``D``, or are ``D x m`` for ``m`` outputs.
    ``covariance`` is ``D m x D m``, with the outputs fastest. Each row of ``X`` is a point followed
    by its features, or by the index of its label.

    Attributes:
        rows: The rows, with their ``columns`` of features and any ``labels``.
        integrated: The measure on x.
    """

    rows: Any = None
    integrated: Any = None

    def __post_init__(self) -> None:
        name_model(self.model, self.inputs, self.outputs)

    @property
    def constant(self) -> Tensor:
        assert self.Y is not None
        same = (self.Y == self.Y[:1]).all(0)
        return same & self.distribution.spread.isinf() & ~same.all()

    def predict(self, X: ArrayLike, T: Any = None) -> Result:
        """The belief about f at ``n x d`` points in the rows ``T``: one for each, or one for all.

        The rows may have any features. Without ``T``, ``X`` has the columns of :attr:`X`.
        """
        return super().predict(self._nodes(X, T))

    def paths(self, X: ArrayLike, count: int, seed: int = 0, T: Any = None) -> Tensor:
        """``count x n x m`` joint draws of f, at points and rows as in :meth:`predict`."""
        return super().paths(self._nodes(X, T), count, seed)

    def _nodes(self, X: ArrayLike, T: Any) -> ArrayLike:
        if T is None:
            return X
        X, T = self.integrated.check_points(X), self.rows.read(T)
        if X.ndim != 2 or T.ndim != 2 or len(T) not in (1, len(X)):
            raise ValueError(
                f"T must have one row, or one for each row of X, but their shapes are "
                f"{tuple(T.shape)} and {tuple(X.shape)}."
            )
        return torch.cat([X, T.to(X).expand(len(X), -1)], -1)

    def summary(self, *quantities: Any, level: float = 0.95) -> Summary:
        """Every row's integral with its interval, as a table. It takes no ``quantities``."""
        if quantities:
            self.estimate(quantities)
        table = torch.stack([self.mean, *self.interval(level)], -1).view(len(self.rows), -1, 3)
        outputs = self.outputs or [f"output {j}" for j in range(table.shape[1])]
        rows = [
            Row(output, self.rows.describe(i), "", *numbers)
            for output, own in zip(outputs, table.detach().transpose(0, 1).tolist())
            for i, numbers in enumerate(own)
        ]
        return _Integrals(rows, level, tuple(f"Caution: {flag}" for flag in self.flags))

    def estimate(self, quantity: Any, *, progress: bool = True) -> Result:
        """Refused: related integrals have no quantities."""
        raise ValueError(
            "Related integrals have no quantities. For those of one row, call pn.propagate with "
            "that row held fixed. For a function of the integrals, use result.rsample."
        )

    def __repr__(self) -> str:
        count = len(self.rows)
        table = torch.stack([self.mean, *self.interval(0.95)], -1).detach().view(count, -1, 3)
        outputs = self.outputs or [f"output {j}" for j in range(table.shape[1])]
        most = _PRINTED if len(outputs) == 1 else _PRINTED // 2
        shown = torch.linspace(0, count - 1, min(count, most)).round().long().tolist()
        lines = [
            f"{count:,} related integral{'s' * (count > 1)}"
            + f", {most} of them shown" * (count > most)
            + ":"
        ]
        for row in shown:
            for name, numbers in list(zip(outputs, table[row].tolist()))[: _PRINTED // 2]:
                mean, lower, upper = rounded(*numbers)
                label = self.rows.describe(row) + f" ({name})" * (len(outputs) > 1)
                lines.append(f"  {label}: {mean}, 95% interval [{lower}, {upper}]")
        widths = (table[..., 2] - table[..., 1]) / 2
        widest = self.rows.describe(int(widths.amax(-1).argmax()))
        lines.append(
            f"Half-widths: median {widths.median():.2g}, largest {widths.max():.2g} ({widest})"
        )
        assert self.X is not None
        details = f"{len(self.X):,} evaluations", self.method, self.reason
        lines.append("; ".join(filter(None, details)))
        return "\n".join([*lines, *(f"Caution: {flag}" for flag in self.flags)])


class _Integrals(Summary):
    """A table for each output, whose ``rows`` have a row of ``at`` as their ``quantity``."""

    def _tables(self) -> Iterator[list[list[str]]]:
        for output, rows in groupby(self.rows, lambda row: row.output):
            table = [[f"Integral of {output}", "Estimate", f"Its {100 * self.level:g}% interval"]]
            for row in rows:
                mean, lower, upper = rounded(row.estimate, row.lower, row.upper)
                table.append([row.quantity, mean, f"[{lower}, {upper}]"])
            yield table


class _ByRow(Distribution):
    """A distribution over ``D x m`` numbers, whose ``matrix`` is ``D m x D m``."""

    @property
    def _flat(self) -> Distribution:
        unit = (self.unit * torch.ones_like(self.center)).flatten()
        return Distribution(
            self.center.flatten(), self.spread.flatten(), self.matrix, self.dof, unit=unit
        )

    def scale_matrix(self) -> Tensor:
        return self._flat.scale_matrix()

    def without(self, outputs: Tensor) -> Distribution:
        flat = self._flat.without(outputs.flatten())
        return replace(self, spread=flat.spread.view_as(self.spread), matrix=flat.matrix)

    def rsample(self, shape: Sequence[int]) -> Tensor:
        return self._flat.rsample(shape).unflatten(-1, self.center.shape)


class _Root(NamedTuple):
    """``k x D x r`` loadings of a part's errors, over their standard deviations, on variables."""

    entries: Tensor
    outputs: Tensor
    variables: Tensor
    loadings: Tensor


def _parts(fit: TableFit, table: Table) -> Iterator[Part]:
    if table is fit.table:
        rows = torch.arange(len(split(fit.probability)[1]), device=fit.X.device)
        for group, whole in zip(fit.groups, fit.beliefs):
            yield Part(rows, group.outputs, fit.kept.nonzero()[:, 0], whole)
    elif fit.groups:
        yield from windows(fit, table)


@torch.no_grad()
def integrals_of(fit: TableFit, table: Table, labels: bool) -> Result:
    """The ``D x m`` integrals from a ``table``, of which ``fit`` may have seen only a part."""
    (measure, columns), m = split(fit.probability), table.Y.shape[-1]
    mean = fit.Y.mean(0).nan_to_num(0).repeat(len(columns), 1)
    stddev = 2 * EPS * mean.abs() + (0 if fit.exhausted else math.inf)
    own, shares, roots, methods = stddev.square(), dict[str, Tensor](), list[_Root](), []
    for rows, outputs, nodes, whole in _parts(fit, table):
        grids = Coverage(measure, whole.fitted.data.X[:, : measure.dim]).grids
        belief = RowIntegrals(whole.fitted, measure, columns[rows], grids).belief(whole)
        where, errors = (rows.unsqueeze(-1), outputs), [*belief.errors, *belief.shapes]
        total = Belief(belief.mean, errors).stddev().clamp_min(TINY)
        mean[where], stddev[where] = belief.mean.mT, total.mT
        own[where] = belief.model_variance.minimum(total.square()).mT
        for error in errors:
            share = shares.setdefault(error.cause.rpartition(": ")[2], torch.zeros_like(mean))
            share[where] += (error.scale / total).nan_to_num(1).square().mT
        entries = rows * m + outputs.unsqueeze(-1)
        first = len(table.X) + sum(len(root.variables) for root in roots)
        roots.append(_root(belief, total, entries, outputs, nodes, first))
        methods.append(belief.method)

    unknown, flags = _unknown(fit, table, labels)
    known = stddev.isfinite() & ~unknown
    dof, mass = result_dof(fit.dof, fit.noisy), map_tensors(fit.measure.mass, Tensor.detach)
    spread = torch.where(known, 1.0, torch.inf).to(mean)
    unit = (mass * half_width_factor(dof) / t_factor(dof) * stddev).where(known, 1.0)
    matrix = partial(_scale_matrix, roots, _between_outputs(fit), spread.flatten())
    shape = mean.shape[: 1 + (m > 1)]
    center, spread, unit, own = (
        t.reshape(shape) for t in (mass * mean, spread, unit, own * mass**2)
    )
    return Result(
        _ByRow(center, spread, matrix, dof, unit=unit),
        None,
        table.X,
        table.Y,
        own,
        "approximate, by windows"
        if table is not fit.table
        else str(max(methods, default="average")),
        flags=tuple(flags),
        diagnostics={
            "errors": {cause: share.reshape(shape) for cause, share in shares.items()},
            "kernels": kernels_of(fit)[0],
            "evaluations": nearest_row(table.X[:, measure.dim :], columns).bincount(
                None, len(columns)
            ),
        },
        posterior=fit.posterior,
        fits=tuple(fit.fitter.fits),
    )


def _root(
    belief: RowBelief, total: Tensor, entries: Tensor, outputs: Tensor, nodes: Tensor, first: int
) -> _Root:
    """Each node is a variable, and each shape a new one, numbered from ``first``."""
    local = root_sum_of_squares(torch.stack([error.scale for error in belief.errors]), 0) / total
    changes = torch.nn.functional.normalize(belief.changes, dim=-1, eps=TINY) * local.unsqueeze(-1)
    shapes = torch.stack([error.scale / total for error in belief.shapes], -1)
    variables = torch.cat([nodes, first + torch.arange(shapes.shape[-1], device=nodes.device)])
    return _Root(entries, outputs, variables, torch.cat([changes, shapes], -1).nan_to_num_(0, 0, 0))


def _between_outputs(fit: TableFit) -> Tensor:
    """``m x n`` loadings, whose inner products are the correlations of the outputs' errors."""
    loadings = fit.Y.new_zeros(fit.Y.shape[::-1])
    for group in fit.groups:
        loadings[group.outputs] = group.fitted.errors.loadings
    return loadings


def _scale_matrix(roots: list[_Root], between: Tensor, spread: Tensor) -> Tensor:
    check_size(len(spread))
    matrix = spread.new_zeros(len(spread), len(spread))
    for i, a in enumerate(roots):
        for b in roots[i:]:
            if not (shared := torch.isin(a.variables, b.variables)).any():
                continue
            ordered, order = b.variables.sort()
            theirs = order[torch.searchsorted(ordered, a.variables[shared])]
            block = torch.einsum("jrn,ksn->jrks", a.loadings[..., shared], b.loadings[..., theirs])
            block *= (between[a.outputs] @ between[b.outputs].mT)[:, None, :, None]
            left, right = a.entries.flatten(), b.entries.flatten()
            matrix[left.unsqueeze(-1), right] = block = block.reshape(len(left), -1)
            matrix[right.unsqueeze(-1), left] = block.mT
    known = spread.isfinite()
    return matrix.mul_(known).mul_(known.unsqueeze(-1)).diagonal_scatter(spread)


def _unknown(fit: TableFit, table: Table, labels: bool) -> tuple[Tensor, list[str]]:
    """``D x m`` flags for the integrals that the table cannot tell, and the cautions."""
    (measure, columns), m = split(fit.probability), table.Y.shape[-1]
    stuck, flags = not all(own.converged for own in draws_in(measure)), [*cautions_of(measure)]
    unknown = columns.new_full((len(columns), m), stuck, dtype=torch.bool)
    if fit.dof < 1:
        flags.append("There are too few values to learn the integrand's scale. Add more.")
    elif len(fit.constant) and not fit.exhausted:
        which = f" of output {', '.join(map(str, fit.constant.tolist()))}" * bool(fit.groups)
        flags.append(
            f"All values{which} are equal, so the integrand's scale is unknown. If it is not "
            "constant, add nodes where it differs."
        )
    if fit.coverage.gaps:
        points = crossed(measure.sample(_PROBES, 0, "sobol"), columns)
        hidden = torch.cat([fit.coverage.hides(some).any(-1) for some in points.split(64)])
        unknown |= hidden.unsqueeze(-1)
        flags += fit.coverage.messages() * bool(hidden.any())
    if labels and (empty := ~torch.isin(columns[:, 0], table.X[:, -1])).any():
        unknown |= empty.unsqueeze(-1)
        flags.append(
            f"{int(empty.sum()):,} of the {len(empty):,} labels have no value, and a label says "
            "nothing of its integrand. Evaluate each, or describe the rows by features."
        )
    for group, whole in zip(fit.groups, fit.beliefs):
        for column, output in enumerate(group.outputs.tolist()):
            if not whole.tails.moments(column):
                unknown[:, output], place = True, whole.tails.place(column)
                where = place if isinstance(place, str) else f"a peak near {fit.X[place].tolist()}"
                flags.append(f"Output {output}: " * (m > 1) + _DIVERGENT.format(where))
    if table is not fit.table:
        flags.append(
            f"This is approximate: each integral rests on about {WINDOW:,} values in neighbouring "
            f"rows, and any prediction on {len(fit.X):,} of all."
        )
    return unknown, flags


def for_user(result: Result, X: Tensor, measure: Measure, rows: Rows) -> RelatedResult:
    """A result on the fit's coordinates as that for the user's nodes ``X``."""
    assert result.posterior is not None and result.Y is not None
    posterior = Slice(result.posterior, result.posterior.dim, rows.chart)
    model = frozen_model(posterior, X, posterior.noise.to(X))
    kept = {field.name: getattr(result, field.name) for field in fields(Result)}
    kept |= {"X": X, "posterior": posterior, "model": model, "measure": None}
    kept |= {"inputs": rows.joint(measure).names}
    return RelatedResult(**kept, rows=rows, integrated=measure)
