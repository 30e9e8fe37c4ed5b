"""Many related integrals from one budget: of a function, or from data."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.families import check_families
from pn_torch.inference.gradient_tables import as_gradients
from pn_torch.inference.result import Result
from pn_torch.inference.strategy import History, Nodes
from pn_torch.inference.table import as_table, named_by, outcomes
from pn_torch.measures import MeasureLike, as_measure
from pn_torch.measures.alignment import aligned, as_row
from pn_torch.measures.labels import Names, output_names
from pn_torch.measures.reading import in_order
from pn_torch.measures.tables import row_labels
from pn_torch.methods.dense import Inference
from pn_torch.methods.failures import reported
from pn_torch.methods.related import Related, RelatedResult, Rows
from pn_torch.saving import estimated
from pn_torch.study import IntegrandError, Study, Trial
from pn_torch.study.gradients import guarded
from pn_torch.study.header import seed_of
from pn_torch.study.identity import origin
from pn_torch.study.keywords import Argument, ByName, arguments_of
from pn_torch.study.strategies import planning
from pn_torch.tensors import ArrayLike, as_tensor

__all__ = ["RelatedResult", "RelatedStudy", "integrate_related", "integrate_related_data"]


def integrate_related(
    f: Callable[..., Any],
    measure: MeasureLike,
    at: Any,
    budget: int = 128,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> RelatedResult:
    r"""The integrals :math:`\int f(x, t) \, d\mu(x)` for all rows t of ``at``, from one budget.

    An evaluation gives one integrand at one node, and a row with features needs none of its own.
    The nodes and their rows minimise the sum of the integrals' variances. Source: Xi, Briol and
    Girolami (2018), *Bayesian Quadrature for Multiple Related Integrals*.

    Args:
        f: Maps ``n x d`` points ``X`` and their rows ``T`` to ``n`` values, or to ``n x m``.
            ``T`` is ``n x p`` features, which are integers if ``at`` holds integers, or a list of
            ``n`` labels.
        measure: A measure or a distribution, for x.
        at: ``D x p`` features as a tensor, an array or a table; ``D`` numbers; or ``D`` strings,
            which are plain labels whose covariance is learnt.
        budget: The most evaluations, for all rows together.
        rtol: Stop once each 95% interval's half-width is at most this share of its estimate. The
            nodes then aim at the relative errors.
        atol: Or once it is at most this.
        seed: Fixes the nodes, and so the result.
        executor: A ``concurrent.futures.Executor`` that runs the evaluations in parallel.
        path: A journal that saves each value as it comes. The same call resumes from it.
        **options: Any other keyword of :func:`integrate`, but for ``output_range``.

    Some of those keywords have more to them here:

    - ``resume`` may be a result for other rows.
    - With ``keywords``, the columns of ``at`` are among the keywords of ``f``. It must then be a
      table, such as ``{"rate": [1, 2, 3]}``. Gradients that ``f`` returns go in a dict by name.
    - With ``pointwise``, ``f`` takes one point of length ``d``, and its features or its label.
    - ``gradients`` are those in x, and need rows with features.
    - An ``acquisition`` such as :class:`~pn_torch.qDOptimality` takes the place of the Bayes risk.
    - ``families`` are as in :func:`integrate_related_data`.

    Example:
        >>> rates = torch.linspace(1, 3, 101, dtype=torch.float64)
        >>> result = pn.integrate_related(lambda X, T: (-T * X).exp(), pn.Uniform(0, 1), rates, 24)
        >>> result.mean[[0, 50, 100]].round(decimals=3).tolist()
        [0.632, 0.432, 0.317]
    """
    study = RelatedStudy(measure, at, budget, path, seed, rtol=rtol, atol=atol, **planning(options))
    return study.run(f, executor, **options)


@any_grad_mode
def integrate_related_data(
    X: ArrayLike,
    T: Any,
    Y: ArrayLike,
    measure: MeasureLike,
    at: Any,
    Yvar: ArrayLike = None,
    *,
    gradients: ArrayLike = None,
    nan_is_failure: bool = False,
    **inference: Any,
) -> RelatedResult:
    """The integrals of f(x, t) over x for all rows t of ``at``, from values in hand.

    Args:
        X: ``n x d`` points, or ``n`` in one dimension.
        T: Their ``n x p`` features, which need not be rows of ``at``, or their ``n`` labels.
        Y: ``n`` values, or ``n x m``.
        measure: A measure or a distribution, for x.
        at: The rows, as in :func:`integrate_related`.
        Yvar: The variances of the values' noise: one in all, one per row or one per value.
        gradients: The values' ``n x d`` or ``n x m x d`` derivatives in x, for rows with features.
        nan_is_failure: Whether a row with a value that is not finite is a run that failed.
        **inference: ``learn_noise``, ``calibration``, ``degree`` and ``families``, as in
            :func:`integrate_data`. A family sees each point followed by its features, or by the
            index of its label.

    Example:
        >>> X, T = torch.rand(2, 30, dtype=torch.float64)
        >>> result = pn.integrate_related_data(X, T, X + T**2, pn.Uniform(0, 1), at=[0.2, 0.6])
        >>> result.mean.round(decimals=2).tolist()
        [0.54, 0.86]
    """
    measure = named_by(as_measure(measure), X)
    table = as_table(measure, X, Y, Yvar, gradients=gradients, nan_is_failure=nan_is_failure)
    if not len(table.X):
        raise ValueError("X has no rows, but the integrals need values.")
    measure = measure if measure.device == table.X.device else measure.to(table.X.device)
    rows = Rows.of(at, measure.device)
    columns = in_order(rows.read(T), row_labels(T), row_labels(X), "T", "X").to(table.X)
    if columns.ndim != 2 or len(columns) != len(table.X):
        raise ValueError(
            f"T must have one row for each of the {len(table.X)} points, but has shape "
            f"{tuple(columns.shape)}: the lengths differ."
        )
    strategy = Related(measure, rows, Inference(**inference), node_precision=table.node_precision)
    if gradients is not None and not strategy.takes_gradients:
        raise ValueError("Gradients are not used with plain labels, or on the sphere. Omit them.")
    nodes = torch.cat([table.X, columns], -1)
    table, lost = outcomes(table._replace(X=nodes))
    done, none, failed = map(Nodes.of, (table.X, lost[:0], lost))
    slopes = None if table.gradients is None else _padded(table.gradients, rows)
    history = History(done, table.Y, table.Yvar, none, failed, table.precision, gradients=slopes)
    result: Any = reported(estimated(strategy, history), failed, len(nodes))
    result = guarded(result, measure, [nodes, table.Y])
    origins = {0: origin({}, table.Yvar, table.precision, slopes)}
    return replace(result, outputs=output_names(Y, X), origin=origins)


class RelatedStudy(Study):
    """A :class:`Study` of related integrals, for evaluations that run elsewhere.

    A trial's ``x``, and a row of ``X`` in :meth:`~Study.add`, is a point followed by its features
    or by the index of its label. The arguments are those of :func:`integrate_related`.

    Example:
        >>> study = pn.RelatedStudy(pn.Uniform(0, 1), ["flat", "steep"], budget=16)
        >>> while trials := study.ask(8):
        ...     for trial in trials:
        ...         x, label = study.arguments(trial)
        ...         study.tell(trial.id, x * (4 if label == "steep" else 1))
        >>> study.result().mean.round(decimals=2).tolist()
        [0.5, 2.0]
    """

    @any_grad_mode
    def __init__(
        self,
        measure: MeasureLike,
        at: Any,
        budget: int | None = None,
        path: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        adaptive: bool = True,
        acquisition: type | None = None,
        **inference: Any,
    ) -> None:
        measure, options = as_measure(measure), Inference(**inference)
        self._related = Related(
            measure,
            Rows.of(at, measure.device),
            options,
            seed=seed_of(seed, path),
            tolerance=(rtol or 0.0, atol or 0.0),
            acquisition=acquisition,
            adapts=adaptive,
        )
        check_families(options.families, self._related.measure.dim)
        super().__init__(self._related, budget, path, rtol=rtol, atol=atol)

    def arguments(self, trial: Trial) -> tuple[Any, Any]:
        """A trial's point, of length ``d``, and its features or its label."""
        dim = self._related.integrated.dim
        return trial.x[:dim], self._related.rows.argument(trial.x[dim:])

    def run(self, f: Any, executor: Executor | None = None, **options: Any) -> Any:
        """As :meth:`Study.run`, for a function ``f(X, T)``."""
        if not callable(f):
            raise ValueError(f"f must be a function of X and T, but is {f!r}.")
        related, joint = self._related, _OnNodes(f)
        joint.dim, joint.rows = related.integrated.dim, related.rows
        joint.names, joint.gradients = related.integrated.names, options.get("gradients") is True
        if (earlier := options.get("resume")) is not None:
            options["resume"] = _relabelled(earlier, related.rows)
        if options.get("keywords"):
            return super().run(f, executor, **options)
        try:
            return super().run(joint, executor, **options)
        except ValueError as error:
            # A vector times the column T makes a square, which passes for several outputs.
            if isinstance(error, IntegrandError) or "output(s)" in str(error):
                shape = "a list of n labels"
                if related.rows.labels is None:
                    shape = f"n x {related.rows.columns.shape[-1]}"
                error.add_note(f"Here f is called as f(X, T): X is n x {joint.dim}, T {shape}.")
            raise

    def _by_name(self, f: Callable[..., Any], gradients: bool) -> Callable[[Any], Any]:
        measure, rows = self._related.integrated, self._related.rows
        if not rows.names:
            raise ValueError(
                "With keywords=True the columns of at need names. Give it as a table, such as "
                "{'rate': [1.0, 2.0, 3.0]}."
            )
        arguments = arguments_of(measure, measure.names)
        labels = rows.labels and dict(zip(rows.columns[:, 0].tolist(), rows.labels))
        for i, name in enumerate(rows.names):
            arguments[name] = Argument(np.array(measure.dim + i), rows.whole, labels or None)
        return ByName.of(f, arguments, gradients)


class _OnNodes(partial):
    """f(X, T) as a function of nodes. As a ``partial``, it is known to a journal by f's code."""

    dim: int
    rows: Rows
    names: Names
    gradients: bool

    def __call__(self, Z: Any) -> Any:
        found = self.func(Z[..., : self.dim], self.rows.argument(Z[..., self.dim :]))
        if not (self.gradients and isinstance(found, tuple) and len(found) == 2):
            return found
        (values, gradients), count = found, math.prod(Z.shape[:-1])
        if gradients is None or not count:
            return found
        given = as_row(values) if Z.ndim == 1 else values
        size = as_tensor(aligned(None, None, given, finite=False)[1], "The value").numel()
        shape = count, size // count, self.dim
        return values, _padded(as_gradients(gradients, shape, self.names, Y=given), self.rows)


def _padded(gradients: Tensor, rows: Rows) -> Tensor:
    """Gradients in x, followed by NaN for those in the features."""
    return torch.nn.functional.pad(gradients, (0, rows.columns.shape[-1]), value=math.nan)


def _relabelled(earlier: Any, rows: Rows) -> Result:
    """An earlier result, with the indices that its labels have among the ``rows``."""
    if not isinstance(earlier, RelatedResult) or earlier.X is None:
        if rows.labels is not None:
            raise ValueError("With labels, resume must be a result of integrate_related.")
        return earlier
    if (earlier.rows.labels is None) != (rows.labels is None):
        raise ValueError("Of resume and at, one has plain labels and the other features.")
    if rows.labels is None:
        return earlier

    def moved(X: Tensor) -> Tensor:
        X = X.detach().cpu()
        return torch.cat(
            [X[:, :-1], rows.read(earlier.rows.argument(X[:, -1:]), "resume").cpu()], -1
        )

    diagnostics = {k: moved(v) if k == "failed" else v for k, v in earlier.diagnostics.items()}
    return replace(earlier, X=moved(earlier.X), diagnostics=diagnostics)
