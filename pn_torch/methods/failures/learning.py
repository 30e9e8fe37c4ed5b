"""From the runs that failed to a belief about where runs fail.

A failure is stray if a run at practically the same node has succeeded. The others mark a region if
they show a pattern, or fail again when they are repeated. Their flag then gets the default fit.
"""

from __future__ import annotations

import math

import torch
from scipy.special import bdtrc
from torch import Tensor

from pn_torch.families.setting import Chart, Charts, typical_lengthscale
from pn_torch.inference.failures import Failures
from pn_torch.inference.strategy import Nodes
from pn_torch.inference.table import Table
from pn_torch.measures import Measure
from pn_torch.measures.scores import scored
from pn_torch.methods.dense import Inference, TableFit, integral_of
from pn_torch.methods.dense.latent import telling
from pn_torch.methods.failures.pattern import p_value
from pn_torch.tensors import EPS, TINY, map_tensors

#: A run is repeated this many lengthscales from the first, since no node is handed out twice.
REPEAT = 1e-4

# Below this p-value, failures mark a region. Few can hardly show a pattern, the less so in d inputs
# beyond the second number. So while none is known to be stray, k of them need only 2^(-4 k / d).
_SIGNIFICANT, _FEW_INPUTS = 0.01, 4

# The most runs at one node, while it is in doubt whether there is a region.
_ATTEMPTS = 4

# The most failures among which repeats are sought.
_PAIRED = 512

# A node counts as at most so many normal scores out.
_FARTHEST = 5.0


@torch.no_grad()
def learnt(measure: Measure, done: Nodes, Y: Tensor, failed: Nodes) -> Failures | None:
    """The belief, if any run has failed. Of several simulators, that with the largest region."""
    measure, found = map_tensors(measure, Tensor.detach).normalized(), []
    for level in failed.fidelity.unique().flip(0).tolist():
        rows, lost = done.fidelity == level, failed.X[failed.fidelity == level]
        found.append(_of_one(measure, done.X[rows].detach(), Y[rows].detach(), lost, level))
    return max(found, key=lambda own: float(own.mass), default=None)


def distances(A: Tensor, B: Tensor, unit: Tensor) -> Tensor:
    """Between all pairs of points, in ``d`` units, with the digits of small ones."""
    return torch.cdist(A / unit, B / unit, compute_mode="donot_use_mm_for_euclid_dist")


def _of_one(measure: Measure, X: Tensor, Y: Tensor, failed: Tensor, level: int) -> Failures:
    if not len(X):
        return Failures(X, len(failed), fidelity=level)
    unit = typical_lengthscale(measure)
    stray, attempts = 0, failed.new_ones(len(failed))
    if len(failed) <= _PAIRED:
        near = [(distances(failed, part, unit) < 2 * REPEAT).any(-1) for part in X.split(4096)]
        cleared = torch.stack(near).any(0)
        stray, failed = int(cleared.sum()), failed[~cleared]
        same = distances(failed, failed, unit) < 2 * REPEAT
        first = ~same.tril(-1).any(-1)
        failed, attempts = failed[first], same.sum(-1)[first]
    if not len(failed):
        return Failures(X, stray, fidelity=level)

    chart = Chart(scored(measure), "normal scores")
    scores = (chart(own).clamp(-_FARTHEST, _FARTHEST) for own in (X, failed))
    p, again = p_value(*scores, Y), int((attempts - 1).sum())  # type: ignore[call-arg]
    if again:  # Fisher's combination with the chance that so many repeats would fail as others do
        rate = (stray + len(failed)) / (stray + len(failed) + len(X))
        both = p * bdtrc(again - 1, again + stray, rate) + TINY
        p = min(p, both * (1 - math.log(both)))
    doubtful, unsure = failed[:0], p >= _SIGNIFICANT
    if len(failed) <= _PAIRED:
        # A stray failure is likely to lie far from the others.
        gaps = distances(failed, failed, unit).fill_diagonal_(torch.inf).amin(-1)
        order = gaps.argsort(descending=True, stable=True)
        order = order[attempts[order].argsort(stable=True)]
        # Each repeat that succeeds pays for one that fails, and so does a lack of any pattern.
        count = math.isqrt(len(failed)) + stray + unsure - again
        doubtful = failed[order[attempts[order] < (_ATTEMPTS if unsure else 2)][: max(count, 0)]]
    few = not stray and p < 0.5 ** (len(failed) * min(_FEW_INPUTS / measure.dim, 1))
    if unsure and not (again or few):
        return Failures(X, stray + len(failed), doubtful=doubtful, fidelity=level)
    nodes = torch.cat([X, failed])
    flags = torch.arange(len(nodes), device=X.device) >= len(X)
    rows = telling((charts := Charts(measure)).own, nodes, flags)
    table = Table(nodes[rows], flags[rows, None].to(X), None, EPS)
    fit = TableFit(Inference(), table, measure, charts=charts)
    return Failures(X, stray, fit.posterior, integral_of(fit).distribution, doubtful, level)
