"""What a journal or a saved result keeps of any measure, to know it again. It never changes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pn_torch.measures.base import Measure
from pn_torch.measures.labels import label_text
from pn_torch.measures.substitution import has_region, landmarks
from pn_torch.tensors import EPS


def fingerprint(measure: Measure) -> dict[str, Any]:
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
        **({"labels": labels} if (labels := label_texts(measure)) else {}),
    }


def label_texts(measure: Measure) -> dict[str, list[str]]:
    """The labels of each categorical input, by its column, as a file keeps them."""
    return {str(i): list(map(label_text, own.values())) for i, own in measure.categories.items()}


def same_measure(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two fingerprints agree, up to the rounding of other machines and versions."""
    if first.get("labels") != second.get("labels"):
        return False
    a, b = (np.vstack([f["draws"], f["mean"], f["stddev"]]) for f in (first, second))
    tolerance = 1e-6 * b[-1] + 16 * EPS * np.abs(b[-2])
    same_mass = abs(first["mass"] - second["mass"]) <= 1e-6 * second["mass"]
    return same_mass and a.shape == b.shape and bool((np.abs(a - b) <= tolerance).all())
