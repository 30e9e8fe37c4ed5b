"""Values that were computed before a study, or outside it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree

from pn_torch.gp.repeats import conflicts, first_rows
from pn_torch.measures.base import unit_points
from pn_torch.measures.substitution import landmarks
from pn_torch.methods.failures import NOT_FINITE
from pn_torch.study.digits import rounding
from pn_torch.study.ledger import DONE, Ledger, Values
from pn_torch.study.schedule import Schedule
from pn_torch.tensors import ArrayLike, as_tensor

# Copied nodes have this many digits, or as few as the second number if every row then fits a trial.
_DIGITS, _FEWEST_DIGITS = 6, 3
# The values' slope, in their standard deviations per standard deviation of a node's coordinate.
_SLOPE = 4.0


def add(
    schedule: Schedule,
    X: np.ndarray,
    values: Values,
    fidelity: ArrayLike,
    nan_is_failure: bool = False,
    run: bool = False,
) -> None:
    """Check every row, then record those that are new. A trial that waits for one takes it.

    Rows at one node may only differ if noise is expected or has shown, or if they are a ``run``'s.
    """
    if not len(X):
        return
    ledger = schedule.ledger
    fidelity = _fidelities(fidelity, len(X), len(schedule.costs))
    good = schedule.acceptable(values)
    if not good.all() and nan_is_failure:
        add(schedule, X[good], values.rows(good), fidelity[good])
        return add_failed(schedule, [(x, NOT_FINITE) for x in X[~good]], fidelity[~good])
    if not good.all():
        row = good.argmin()
        raise ValueError(
            f"Y must be finite, but has {values.Y[row].tolist()} in row {row}. If such a row is a "
            "run that failed, pass nan_is_failure=True."
        )
    X, values, fidelity = _recognised(schedule, X, values, fidelity)
    if not len(X):
        return
    # Only trials with a new node's first coordinate can equal one, and they are few.
    near = np.flatnonzero(np.isin(ledger.X[: ledger.size, 0], X[:, 0]))
    done, waiting = near[ledger.status[near] == DONE], near[ledger.status[near] != DONE]
    nodes, held = np.column_stack([X, fidelity]), _nodes(ledger, done)
    held_Y = ledger.Y[done].reshape(-1, values.Y.shape[1])
    whole = np.hstack([nodes, values.Y])
    twins = _find(whole, np.hstack([held, held_Y]))
    # A trial that repeats a node may give the same value. Its row is new if the table is only a
    # batch of answers, or has that row twice.
    awaited = _find(nodes, _nodes(ledger, waiting)) >= 0
    second = _find(whole, whole) != np.arange(len(X))
    twins[awaited & (second | awaited[twins >= 0].all())] = -1
    rows = np.flatnonzero(twins < 0)
    answers = _find(_nodes(ledger, waiting), nodes[rows])
    if not (run or schedule.strategy.noisy):
        asked = rows[answers[answers >= 0]]
        _check(nodes, values, np.isin(np.arange(len(X)), asked), held, ledger.values(done))

    schedule.complete(done[twins[twins >= 0]], values.rows(twins >= 0).gradients)
    if (found := answers >= 0).any():
        # Each row answers one trial at most.
        answers, first = np.unique(answers[found], return_index=True)
        schedule.save(waiting[found][first], values.rows(rows[answers]))
        rows = np.delete(rows, answers)
    if len(rows):
        record = {"event": "add", "first": ledger.size, **schedule.nodes(X[rows], fidelity[rows])}
        schedule.commit(record | values.rows(rows).record())
        schedule.graphs.take(np.arange(ledger.size - len(rows), ledger.size), values.rows(rows))


def add_failed(
    schedule: Schedule, failed: Sequence[tuple[np.ndarray, str]], fidelity: ArrayLike
) -> None:
    """Record nodes that gave no value, and why. Those that the study holds keep any outcome."""
    if not failed:
        return
    ledger, (X, reasons) = schedule.ledger, map(np.array, zip(*failed))
    fidelity = _fidelities(fidelity, len(X), len(schedule.costs))
    ids = (
        _within(ledger, X, fidelity, rounding(X, _DIGITS) + np.spacing(np.abs(X)))
        if ledger.size
        else np.full(len(X), -1)
    )
    if (new := ids < 0).any():
        ids[new], nodes = ledger.size + np.arange(new.sum()), X[new].astype(np.float64)
        schedule.commit(
            {"event": "plan", "first": ledger.size, **schedule.nodes(nodes, fidelity[new])}
        )
        schedule.commit({"event": "ask", "until": ledger.planned})
    for id, reason in zip(ids.tolist(), reasons.tolist()):
        schedule.fail(id, reason)


def _check(X: np.ndarray, new: Values, asked: np.ndarray, nodes: np.ndarray, held: Values) -> None:
    """Refuse rows that contradict each other or the ``held`` values, unless they were ``asked``."""

    def exact(values: Values) -> np.ndarray:
        return (np.zeros_like(values.Y) if values.Yvar is None else values.Yvar).sum(1) == 0

    # Any finite number may stand for minus infinity when values are only compared.
    Y = np.nan_to_num(np.vstack([new.Y, held.Y.reshape(-1, new.Y.shape[1])]), neginf=0.0)
    repeats = asked & (_find(X, nodes) >= 0)
    table = np.vstack([X, nodes]), Y, np.concatenate([exact(new) & ~repeats, exact(held)])
    rows, values, flags = map(torch.as_tensor, table)
    old = slice(len(X), None)
    if not conflicts(rows[old], values[old], flags[old], held.precision)[1].any():
        name = "X, followed by the nodes that the study shares with it,"
        first_rows(rows, values, flags, new.precision, name)


def _recognised(
    schedule: Schedule, X: np.ndarray, values: Values, fidelity: np.ndarray
) -> tuple[np.ndarray, Values, np.ndarray]:
    """The rows, with each rounded copy of a trial's node restored, less those already held.

    Such a value may have been computed at either node, so their distance counts as noise.
    """
    ledger = schedule.ledger
    given, X = X, X.astype(np.float64)
    for fewest in (_FEWEST_DIGITS, _DIGITS):
        reach = rounding(given, fewest)
        if not ledger.size or not reach.any():
            return X, values, fidelity
        reach += np.spacing(np.abs(given))
        ids = _within(ledger, X, fidelity, reach)
        if (ids >= 0).all():
            break
    moved = (ids >= 0) & (ledger.X[ids] != X).any(1)
    if not moved.any():
        return X, values, fidelity
    X[moved], done = ledger.X[ids[moved]], ledger.ids(DONE)
    Y = np.nan_to_num(
        np.vstack([values.Y, ledger.Y[done].reshape(-1, values.Y.shape[1])]), neginf=0
    )
    scale = np.where(Y.std(0) > 0, Y.std(0), np.abs(Y).max(0))
    measure = schedule.strategy.measure
    U = unit_points(256, measure.unit_dim, 0, "sobol").to(measure.device)
    widths = landmarks(measure, U).detach().cpu().numpy().std(0)
    shift = np.linalg.norm(reach / np.where(widths > 0, widths, np.inf), axis=1, keepdims=True)
    error = (_SLOPE * shift * scale + rounding(values.Y, _DIGITS)) * moved[:, None]
    repeat = moved & (ledger.status[ids] == DONE)
    for row in np.flatnonzero(repeat):
        held = ledger.Y[ids[row]]
        repeat[row] = np.isclose(values.Y[row], held, 0, 2 * error[row]).all()
        if not (repeat[row] or schedule.strategy.noisy or values.Yvar is not None):
            raise ValueError(
                f"Row {row} of X is the node of trial {ids[row]}, rounded, but its value "
                f"{values.Y[row].tolist()} is not that trial's {held.tolist()}. To replace the "
                f"latter, call retract({ids[row]}) first."
            )
    Yvar = error**2 / 3 + (0.0 if values.Yvar is None else values.Yvar)
    return X[~repeat], values._replace(Yvar=Yvar).rows(~repeat), fidelity[~repeat]


def _within(ledger: Ledger, X: np.ndarray, fidelity: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """For each row, the nearest trial of its fidelity that is within ``reach``, or -1."""
    unit, trials = np.maximum(reach.max(0), 1e-100), slice(ledger.size)
    tree = KDTree(np.column_stack([ledger.X[trials] / unit, 4 * ledger.fidelity[trials]]))
    near = tree.query(np.column_stack([X / unit, 4 * fidelity]), p=np.inf, distance_upper_bound=2)[
        1
    ]
    ids = np.minimum(near, ledger.size - 1)
    return np.where((near == ids) & (np.abs(ledger.X[ids] - X) <= reach).all(1), ids, -1)


def _nodes(ledger: Ledger, ids: np.ndarray) -> np.ndarray:
    return np.column_stack([ledger.X[ids], ledger.fidelity[ids]])


def _fidelities(given: ArrayLike, n: int, simulators: int) -> np.ndarray:
    if given is None and simulators > 1:
        raise ValueError(f"This study has {simulators} simulators; give each value's fidelity.")
    fidelity = as_tensor(0 if given is None else given, "fidelity").cpu().numpy().reshape(-1)
    if len(fidelity) not in (1, n) or not np.isin(fidelity, range(simulators)).all():
        raise ValueError(f"fidelity must be one index below {simulators}, or one for each row.")
    return np.broadcast_to(fidelity.astype(np.int64), n)


def _find(rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each row, where the table has it, or -1."""
    if not len(table) or not len(rows):
        return np.full(len(rows), -1)
    index = {row.tobytes(): i for i, row in enumerate(table)}
    return np.array([index.get(row.tobytes(), -1) for row in rows])
