"""Values that were computed before a study, or outside it."""

from __future__ import annotations

import numpy as np
import torch

from pn_torch.gp.repeats import first_rows
from pn_torch.study.ledger import DONE, Ledger
from pn_torch.study.schedule import Schedule, Values
from pn_torch.tensors import ArrayLike, as_tensor


def add(schedule: Schedule, X: np.ndarray, values: Values, fidelity: ArrayLike) -> None:
    """Check every row, then record those that are new. A trial that waits for one takes it."""
    if not len(X):
        return
    ledger = schedule.ledger
    fidelity = _fidelities(fidelity, len(X), len(schedule.costs))
    good = schedule.acceptable(values)
    if not good.all():
        row = good.argmin()
        raise ValueError(f"Y must be finite, but has {values.Y[row].tolist()} in row {row}.")
    # Only trials with a new node's first coordinate can equal one, and they are few.
    near = np.flatnonzero(np.isin(ledger.X[: ledger.size, 0], X[:, 0]))
    done, waiting = near[ledger.status[near] == DONE], near[ledger.status[near] != DONE]
    nodes, held = np.column_stack([X, fidelity]), _nodes(ledger, done)
    held_Y = ledger.Y[done].reshape(-1, values.Y.shape[1])
    if not schedule.strategy.noisy:
        noise = np.zeros(len(X)) if values.Yvar is None else values.Yvar.sum(1)
        first_rows(
            torch.as_tensor(np.vstack([nodes, held])),
            # Any finite number may stand for minus infinity when values are only compared.
            torch.as_tensor(np.vstack([values.Y, held_Y])).nan_to_num(neginf=0.0),
            torch.as_tensor(np.concatenate([noise, ledger.Yvar[done].sum(1)]) == 0),
            values.precision,
            "X, followed by the nodes that the study shares with it,",
        )

    rows = np.flatnonzero(_find(np.hstack([nodes, values.Y]), np.hstack([held, held_Y])) < 0)
    answers = _find(_nodes(ledger, waiting), nodes[rows])
    if (found := answers >= 0).any():
        # Each row answers one trial at most.
        answers, first = np.unique(answers[found], return_index=True)
        schedule.save(waiting[found][first], values.rows(rows[answers]))
        rows = np.delete(rows, answers)
    if len(rows):
        record = {"event": "add", "first": ledger.size, **schedule.nodes(X[rows], fidelity[rows])}
        schedule.commit(record | values.rows(rows).record())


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
