"""Faces of a box from which the nodes keep away, as random ones do by chance.

Close nodes vouch for each other, but not for a gap that is wider than their spacing, where a pole
may lie.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.inference.candidate import Candidate
from pn_torch.inference.jackknife import Jackknife
from pn_torch.measures import Measure
from pn_torch.measures.scores import to_faces

# A strip reaches so many times as far from a face as its gap, and has at most this share of nodes.
_STRIP, _MOST = 2.5, 1 / 3


def strips(measure: Measure, X: Tensor, least: float = 1.0) -> Tensor:
    """``P x n`` flags for the nodes beside each gap whose mass exceeds ``least`` / n."""
    masses = to_faces(measure, X).flatten(0, 1)
    gaps = masses.amin(-1, keepdim=True)
    return (masses <= _STRIP * gaps)[len(X) * gaps[:, 0] > least]


def at_faces(best: Candidate, measure: Measure, X: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """If there are such gaps, a variance of estimates with ``... x n`` weights.

    Under a pole, leaving out a strip changes about as much as its gap hides. The largest counts.
    """
    rows = [own.nonzero()[:, 0] for own in strips(measure, X) if own.sum() <= _MOST * len(X)]
    if not rows:
        return {}
    (changes,) = Jackknife(best.process, [rows]).by_groups(weights)
    largest = torch.stack([squares for squares, _ in changes]).amax(0)
    return {"faces": best.family.optimism * largest}
