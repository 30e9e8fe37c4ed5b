"""A journal's first record, which says what run it belongs to."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np
import torch

from pn_torch.inference.strategy import Strategy
from pn_torch.measures import Measure
from pn_torch.measures.substitution import has_region, landmarks
from pn_torch.study.journal import Record
from pn_torch.tensors import EPS


def describe(strategy: Strategy) -> Record:
    """What must be the same for a run to go on from another's records."""
    return {
        "event": "start",
        "kind": strategy.kind,
        "seed": int(strategy.seed),
        "simulators": len(strategy.costs),
        "measure": _fingerprint(strategy.measure),
        **({"inputs": strategy.measure.names} if strategy.measure.names else {}),
    }


def recorded_seed(path: str | os.PathLike[str]) -> int:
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
    if not _same_measure(recorded["measure"], own["measure"]):
        return f"a different measure: {recorded['measure']['name']}, not {own['measure']['name']}"
    for key in ("seed", "simulators"):
        if recorded[key] != own[key]:
            return f"a run with {key}={recorded[key]}, not {own[key]}"
    return None


def _fingerprint(measure: Measure) -> Record:
    """The mass and some fixed draws, which any measure has, whatever its parameters are."""
    # NumPy guarantees that this generator's stream never changes.
    U = np.random.RandomState(0).random_sample((1024, measure.unit_dim))
    with torch.no_grad():
        X = landmarks(measure, torch.as_tensor(U, device=measure.device)).cpu().numpy()
        mass = 0.0 if has_region(measure) else float(measure.mass)  # 0 marks a region
    return {
        "name": repr(measure)[:200],
        "mass": mass,
        "draws": X[:3],
        "mean": X.mean(0),
        "stddev": X.std(0),
    }


def _same_measure(first: Record, second: Record) -> bool:
    """Whether two fingerprints agree, up to the rounding of other machines and versions."""
    a, b = (np.vstack([f["draws"], f["mean"], f["stddev"]]) for f in (first, second))
    tolerance = 1e-6 * b[-1] + 16 * EPS * np.abs(b[-2])
    same_mass = abs(first["mass"] - second["mass"]) <= 1e-6 * second["mass"]
    return same_mass and a.shape == b.shape and bool((np.abs(a - b) <= tolerance).all())
