"""The strategy behind ``integrate_related``."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pn_torch.design.acquisition import optimal_design, qBayesRisk, qBPN
from pn_torch.families import Stationary, default
from pn_torch.functionals import Integral
from pn_torch.inference.calibrated import Calibrated
from pn_torch.inference.failures import Admitting
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.result import Result
from pn_torch.inference.stages import (
    ADAPTED,
    FIRST_PER_INPUT,
    SMALL,
    early_margin,
    first_stage,
    stage_end,
)
from pn_torch.inference.strategy import RISK, Around, History, Nodes, Strategy
from pn_torch.inference.table import Table
from pn_torch.measures import Empirical, Measure
from pn_torch.measures.categorical import evened
from pn_torch.methods.dense import Inference, TableFit
from pn_torch.methods.dense.options import check_inputs
from pn_torch.methods.dense.probes import tail_probes
from pn_torch.methods.dense.repeats import may_repeat, repeats, with_repeats
from pn_torch.methods.failures import admitted, estimate, propose
from pn_torch.methods.regions import on_region
from pn_torch.methods.related.choice import RowsFit
from pn_torch.methods.related.families import (
    Aligned,
    Coregionalized,
    Exchangeable,
    Separable,
    is_sphere,
)
from pn_torch.methods.related.nodes import (
    ANCHORS,
    candidates,
    even_nodes,
    planned_nodes,
    risk_nodes,
)
from pn_torch.methods.related.result import for_user, integrals_of
from pn_torch.methods.related.rows import Rows, anchors, crossed, nearest_row, split
from pn_torch.methods.related.windows import DENSE, pilot
from pn_torch.models.base import FrozenModel
from pn_torch.tensors import EPS, map_tensors

# The least first stage.
_FEWEST = 16

# The share of each later stage that ignores the values, so that no model chooses its own test.
_PLANNED = 0.2

# The most rows whose features may be mere labels: if they are whole numbers, and otherwise.
_NUMBERED, _UNORDERED = 64, 12

# The most outputs that choose nodes in one stage.
_TURNS = 4

# The rows and the candidates for a user's criterion, which takes no closed form.
_ROWS, _POOL = 12, 256

# The points of all rows at which the error is summed where runs fail.
_UNKNOWN = 2**15


class Related(Around):
    """Nodes (x, t) that serve the integrals of all the rows.

    Args:
        measure: What each row is integrated against.
        rows: The rows.
        inference: The options of the fit.
        **options: Those of :class:`_OnRows`.
    """

    def __init__(self, measure: Measure, rows: Rows, inference: Inference, **options: Any) -> None:
        self.integrated, self.rows, self.inference = measure, rows, inference
        joint, self._charted = rows.joint(measure), rows.charted()
        check_inputs(joint)
        if inference.output_range:
            raise ValueError("Related integrals take no output_range. Clip the intervals instead.")
        labels = rows.labels is not None
        inner = _OnRows(self._charted.joint(measure), labels, inference, **options)
        super().__init__(on_region(inner), joint)
        self.node_precision = options.get("node_precision", EPS)
        # A node holds only the index of its label, so a journal must know the labels by this.
        text = "\n".join(map(str, rows.labels or ()))
        mark = f" of the labels {hashlib.sha256(text.encode()).hexdigest()[:12]}" * labels
        self.kind = "related integrals" + mark  # type: ignore[misc]

    def form(self) -> dict[str, Any]:
        """What an estimate depends on besides the measure and the options, for a file."""
        return {"rows": self.rows.form(), "node_precision": self.node_precision}

    @classmethod
    def from_form(cls, measure: Measure, inference: Inference, form: dict[str, Any]) -> Related:
        rows = Rows.from_form(form["rows"])
        return cls(measure, rows, inference, node_precision=form["node_precision"])

    def _in_chart(self, history: History) -> History:
        done, pending, failed = (
            nodes._replace(X=self.rows.chart(nodes.X))
            for nodes in (history.done, history.pending, history.failed)
        )
        gradients = history.gradients
        if gradients is not None:
            gradients = gradients * self.rows.slopes(history.done.X).unsqueeze(-2)
        return replace(history, done=done, pending=pending, failed=failed, gradients=gradients)

    def repeats(self, history: History, remaining: float | None) -> Tensor:
        return self.inner.repeats(self._in_chart(history), remaining)

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        Z, d = propose(self.inner, self._in_chart(history), least, remaining).X, self.integrated.dim
        rows = nearest_row(Z[:, d:], self._charted.columns)
        return Nodes.of(torch.cat([Z[:, :d], self.rows.columns[rows]], -1))

    def estimate(self, history: History) -> Result:
        result = estimate(self.inner, self._in_chart(history))
        return for_user(result, history.done.X, self.integrated, self.rows)


@dataclass(frozen=True, eq=False)
class _OnRows(Strategy):
    """A first design, and then stages that minimise the Bayes risk under the fitted posterior.

    Attributes:
        measure: That on x, times equal weights on the rows' coordinates.
        labels: Whether those are only the indices of labels.
        inference: The user's options of the fit.
        seed: Fixes the nodes.
        tolerance: The rtol and the atol at which the run may stop, or 0.
        acquisition: A class such as ``qDOptimality``, to choose the adaptive nodes.
        adapts: Whether any node depends on the values.
        node_precision: The relative rounding of the nodes.
    """

    measure: Measure
    labels: bool
    inference: Inference
    seed: int = 0
    tolerance: tuple[float, float] = (0.0, 0.0)
    acquisition: type | None = None
    adapts: bool = True
    node_precision: float = EPS
    costs: tuple[float, ...] = (1.0,)
    _fits: list[tuple[Table, TableFit]] = field(default_factory=list, init=False, repr=False)

    @property
    def adaptive(self) -> bool:
        return self.adapts

    @property
    def tolerated_risk(self) -> float:
        return RISK

    @property
    def noisy(self) -> bool:
        return self.inference.learn_noise

    @property
    def takes_gradients(self) -> bool:
        return not (self.labels or is_sphere(split(self.measure)[0]))

    def margin(self, count: int) -> float:
        return early_margin(count)

    def repeats(self, history: History, remaining: float | None) -> Tensor:
        n = len(history.taken.X)
        total = None if remaining is None else n + int(remaining)
        end = self._stage_end(n, total)
        guided = self.adapts and 2 * len(history.Y) >= max(n, _FEWEST)
        if not (guided and self._is_designed(end, total) and may_repeat(history)):
            return super().repeats(history, remaining)
        return repeats(self._fit(history)[1], history.failed.X, any(self.tolerance) or end == total)

    def propose(self, history: History, least: int, remaining: float | None) -> Nodes:
        taken = history.taken.X
        joint = evened(map_tensors(self.measure, Tensor.detach).normalized(), 1.0)
        n, total = len(taken), None if remaining is None else len(taken) + int(remaining)
        count = max(least, self._stage_end(n, total) - n)
        count, seed = count if total is None else min(count, total - n), self.seed + n
        columns, X = split(joint)[1], taken
        if self.labels and n < 2 * len(columns):  # no label can be judged before it has values
            X = torch.cat([X, even_nodes(joint, X, min(count, 2 * len(columns) - n), self.seed)])
        if not self._is_designed(n + count, total):
            X = torch.cat([X, even_nodes(joint, X, n + count - len(X), self.seed)])
        # While most values are pending, the few that have come are no guide.
        elif self.adapts and len(X) == n and 2 * len(history.Y) >= max(n, _FEWEST):
            X = self._adapted(self._fit(history)[1], X, len(history.Y), count, seed)
        if (missing := n + count - len(X)) and len(X) < ADAPTED:
            X = torch.cat([X, planned_nodes(joint, X, missing, seed, self.labels)])
        return Nodes.of(X[n:])

    def _is_designed(self, end: int, total: int | None) -> bool:
        """Whether the nodes up to ``end`` are worth a search, which takes cubic time."""
        many_labels = self.labels and len(split(self.measure)[1]) > ANCHORS
        windowed = not any(self.tolerance) and (total or 0) > DENSE
        return end <= (1 + SMALL) * ADAPTED and not (many_labels or windowed)

    def _stage_end(self, n: int, total: int | None) -> int:
        """The number of nodes after the stage that follows the first ``n``: 16, 24, 32, 48 ..."""
        first: float = max(_FEWEST, FIRST_PER_INPUT * self.measure.dim)
        if total is not None and not any(self.tolerance):
            if not (self.adapts and n < ADAPTED and self._is_designed(0, total)):
                return total
            first = first_stage(first, total)
        return stage_end(n, total, first, _FEWEST)

    def _adapted(self, fit: TableFit, taken: Tensor, done: int, count: int, seed: int) -> Tensor:
        """``taken`` and at most ``count`` more nodes. The worst predicted outputs take turns."""
        end, joint = len(taken) + count, fit.probability
        fixed = int(_PLANNED * count)
        X = torch.cat([taken, tail_probes(fit, taken, fixed, seed)])
        X = torch.cat([X, planned_nodes(joint, X, len(taken) + fixed - len(X), seed, self.labels)])
        errors = [
            (error, group.fitted, column)
            for group in fit.groups
            for column, error in enumerate(group.fitted.errors.doubt.tolist())
        ]
        outputs = sorted(errors, key=lambda entry: -entry[0])[:_TURNS]
        rtol, atol = self.tolerance[0], self.tolerance[1] / float(fit.measure.mass)
        for turn, (_, fitted, column) in enumerate(outputs):
            if not (share := (end - len(X)) // (len(outputs) - turn)):
                continue
            if self.acquisition in (None, qBPN, qBayesRisk):
                new = risk_nodes(fitted, column, joint, X[done:], share, seed + turn, (rtol, atol))
            else:
                new = self._chosen(fitted, column, joint, X[done:], share, seed + turn)
            X = torch.cat([X, new])
        return X

    def _chosen(
        self, fitted: Fitted, column: int, joint: Measure, pending: Tensor, count: int, seed: int
    ) -> Tensor:
        """At most ``count`` nodes by the user's criterion, for the integrals of a few rows."""
        assert self.acquisition is not None
        (measure, columns), X = split(joint), fitted.data.X
        pool = candidates(joint, torch.cat([X, pending]), count, seed)[::4][: max(_POOL, 2 * count)]
        if len(pool) <= count:
            return pool
        target = Integral(measure, dims=range(measure.dim), at=anchors(columns, _ROWS, seed)[0])
        model = FrozenModel(Calibrated(fitted, column, X, fitted.noise[[column]]))
        acqf = self.acquisition(model, target, X_pending=pending if len(pending) else None)
        return optimal_design(acqf, Empirical(pool), count, sequential=True)

    def _families(self, count: int) -> list[Any]:
        """The joint families that have a meaning for these rows, and then the separable ones."""
        (measure, columns), given = split(self.measure), list(self.inference.families)
        by_label = [Exchangeable, Coregionalized]
        if not self.labels and Stationary not in given:  # the user has chosen otherwise
            return given
        if self.labels or is_sphere(measure):
            given = [family for family in given if family not in default()]
        else:
            given.append(Aligned)
        # Numbers may be mere labels too, if each row has values enough to show that.
        most = _NUMBERED if columns.round().equal(columns) else _UNORDERED
        few = by_label * (1 < len(columns) <= min(most, count / 4))
        return [*by_label, *given] if self.labels else [*given, Separable, *few]

    def _fit(self, history: History) -> tuple[Table, TableFit]:
        """The table and its fit. A look at the tolerance and a stage share them."""
        table = history.table.map(Tensor.detach)
        table = table._replace(node_precision=self.node_precision, gradients=history.gradients)
        options, (table,) = with_repeats(self.inference, table)
        if not (self._fits and _same(self._fits[0][0], table)):
            long, charts = len(table.X) > DENSE, self._fits[0][1].charts if self._fits else None
            families = self._families(len(table.X))
            options = replace(options, families=families, for_control=long)
            fit = RowsFit(options, pilot(table) if long else table, self.measure, None, charts)
            self._fits[:] = [(table, fit)]
        return self._fits[0]

    def estimate(self, history: History) -> Result:
        table, fit = self._fit(history)
        result = integrals_of(fit, table, self.labels)
        return admitted(result, history.failures, partial(_unknown_by_row, fit))


def _unknown_by_row(fit: TableFit, posterior: Admitting) -> Tensor:
    """The ``D x m`` integrals of the error where runs fail."""
    measure, columns = split(fit.probability)
    X = measure.sample(max(_UNKNOWN // len(columns), 64), 0, "sobol")
    points = (crossed(X, some) for some in columns.split(64))
    sizes = [posterior.unknown(Z.flatten(0, 1)).unflatten(0, Z.shape[:2]).mean(1) for Z in points]
    return fit.measure.mass * torch.cat(sizes)


def _same(first: Table, second: Table) -> bool:
    return all(
        a.equal(b)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else type(a) is type(b) and a == b
        for a, b in zip(first, second)
    )
