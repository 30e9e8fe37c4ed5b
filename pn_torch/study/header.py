"""A journal's first record, which says what run it belongs to."""

from __future__ import annotations

import json
import os
from pathlib import Path

from pn_torch.inference.strategy import Strategy
from pn_torch.measures.fingerprint import fingerprint, same_measure
from pn_torch.study.journal import Record
from pn_torch.tensors import as_count


def describe(strategy: Strategy) -> Record:
    """What must be the same for a run to go on from another's records."""
    return {
        "event": "start",
        "kind": strategy.kind,
        "seed": int(strategy.seed),
        "simulators": len(strategy.costs),
        "measure": fingerprint(strategy.measure),
        **({"inputs": strategy.measure.names} if strategy.measure.names else {}),
    }


def seed_of(seed: int | None, path: str | os.PathLike[str] | None) -> int:
    """The seed that was given, checked; or else the journal's, or 0."""
    if seed is not None:
        return as_count(seed, "seed")
    return 0 if path is None else _recorded_seed(path)


def _recorded_seed(path: str | os.PathLike[str]) -> int:
    """A journal's seed, or 0 if it has none. Opening the journal reports what is wrong with it."""
    try:
        # Opening its folder makes NFS forget that the journal was missing at an earlier look.
        os.scandir((path := Path(path).expanduser()).parent).close()
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return abs(int(json.loads(next(filter(str.strip, file), ""))["seed"]))
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def difference(recorded: Record, own: Record) -> str | None:
    """How the run that was recorded differs from this one, if it does."""
    if recorded["kind"] != own["kind"]:
        return f"a different kind of run: {recorded['kind']!r}, not {own['kind']!r}"
    theirs, ours = (list(r["measure"].get("labels", {}).values()) for r in (recorded, own))
    if theirs != ours:
        return f"a measure with the labels {theirs}, in that order, not {ours}"
    if not same_measure(recorded["measure"], own["measure"]):
        return f"a different measure: {recorded['measure']['name']}, not {own['measure']['name']}"
    for key in ("seed", "simulators"):
        if recorded[key] != own[key]:
            return f"a run with {key}={recorded[key]}, not {own[key]}"
    return None
