"""Which kernels the data support, and how much."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.inference.candidate import Candidate
from pn_torch.inference.data import Data
from pn_torch.inference.families import Family
from pn_torch.inference.rule import inflation

CALIBRATIONS = ("average", "marginal_likelihood", "cross_validation", "full_bayes")

# The most nodes on which hyperparameters are fitted, families ranked, and several families solved.
_FITTED, _RANKED, _AVERAGED = 256, 1024, 2048

# Evidence overstates its case when every model is wrong, so it counts by this power.
_TEMPERING = 0.5

_LEAST_PROBABILITY = 0.01
_POSTERIOR_DRAWS = 32


class Member(NamedTuple):
    """One kernel of the average.

    Attributes:
        family: Its family.
        theta: Its hyperparameters.
        share: Its weight, for each of the ``k`` outputs.
        inflation: The factors on its variances that stand for other likely hyperparameters.
    """

    family: Family
    theta: Tensor
    share: Tensor
    inflation: Tensor | float = 1.0


def members(families: list[Family], data: Data, calibration: str) -> list[Member]:
    """The kernels to average, whose shares sum to 1. The first is the most probable."""
    n, cross_validate = len(data.X), calibration == "cross_validation"
    fitted, ranked = data.subset(_FITTED), data.subset(_RANKED)
    candidates, modes = [Candidate(family, fitted) for family in families], []
    hint: Tensor | None = None
    for candidate in candidates:
        modes.append(candidate.optimize(hint, cross_validate))
        hint = modes[-1][: candidate.count]
    score = Candidate.cross_validation if cross_validate else Candidate.log_posterior
    scores = torch.stack([score(Candidate(f, ranked), mode) for f, mode in zip(families, modes)])
    scores = scores.nan_to_num(-torch.inf)
    if calibration in ("marginal_likelihood", "cross_validation"):
        best = int(scores.mean(-1).argmax())
        return [Member(families[best], modes[best], torch.ones_like(scores[0]))]

    power = _TEMPERING if calibration == "average" else 1.0
    # Laplace's method is spent only on families that could matter.
    likely = _likely(power * scores, _LEAST_PROBABILITY / 10, len(families))[0]
    roots, occam = zip(*(candidates[i].laplace(modes[i]) for i in likely))
    evidence = scores[likely] + torch.stack(occam).unsqueeze(-1)
    found = []
    for j, share in zip(*_likely(power * evidence, _LEAST_PROBABILITY, 1 if n > _AVERAGED else 8)):
        candidate, mode, root = candidates[likely[j]], modes[likely[j]], roots[j]
        if calibration == "average" or not len(mode):
            found.append(Member(candidate.family, mode, share, inflation(candidate, mode, root)))
            continue
        count = max(2, round(_POSTERIOR_DRAWS * share.mean().item()))
        found.append(Member(candidate.family, mode, 0 * share))  # for result.model
        draws = candidate.sample(mode, root, count)
        found += [Member(candidate.family, theta, share / count) for theta in draws]
    return found


def _likely(log_weights: Tensor, least: float, most: int) -> tuple[list[int], Tensor]:
    """The rows with probability ``least`` in some column, best first, and their shares."""
    shares = log_weights.softmax(0)
    order = shares.mean(-1).argsort(descending=True).tolist()
    rows = [i for i in order if shares[i].max() >= least][:most]
    return rows, log_weights[rows].softmax(0)
