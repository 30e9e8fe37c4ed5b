"""Batches of nodes that find a warped model's peaks and pin down its integral."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from pn_torch.design.acquisition.greedy import rank_one_greedy
from pn_torch.design.acquisition.risk import qBayesRisk
from pn_torch.gp.conditioned import Conditioned
from pn_torch.gp.repeats import is_new
from pn_torch.measures.empirical import resampled
from pn_torch.methods.evidence import LogGP, WarpedGP
from pn_torch.methods.evidence.depth import bulk_depth
from pn_torch.methods.evidence.importance import concentrate, weighted
from pn_torch.methods.evidence.space import Scores, limits
from pn_torch.methods.evidence.tuning import TUNING
from pn_torch.methods.evidence.unseen import UnseenModes
from pn_torch.methods.evidence.warped import latent_at
from pn_torch.models import FunctionalGP

_PARTICLES, _TARGET, _STAGES = 2048, 256, 4


class Objective(NamedTuple):
    """Lower the variance of the integral of a latent GP, under the weights of its objectives.

    Attributes:
        model: The latent GP.
        noise: Maps points to the noise variances of what an evaluation tells about it.
    """

    model: FunctionalGP
    noise: Callable[[Tensor], Tensor] | float = 0.0


class Objectives(NamedTuple):
    """``F`` objectives, their ``N x F`` log weights at ``N x d`` points, and their order of turns.

    Attributes:
        posterior: The one whose weights are most like the posterior's.
        left_out: The best nodes' leave-one-out standard deviation, unless f has a boundary.
    """

    each: Sequence[Objective]
    log_weights: Callable[[Tensor], Tensor]
    turns: Sequence[int]
    posterior: int = 0
    left_out: float = math.inf


@torch.no_grad()
def peak_design(
    model: WarpedGP,
    scores: Scores,
    depth: Tensor,
    chance: float,
    n: int,
    pending: Tensor,
    seed: int,
) -> Tensor:
    """At most ``n`` new nodes: some look for other modes, and the objectives share the rest.

    The linearised variance alone would never leave the first peak that it finds. Fewer nodes
    come if a finite support has no more where the weights are.

    Args:
        model: The fit to the nodes so far.
        scores: The prior's coordinates.
        depth: The posterior depth of each of the model's nodes.
        chance: That of a further mode.
        n: The size of the batch.
        pending: Nodes that have no value.
        seed: Fixes the batch.
    """
    objectives, first = _objectives(model), len(model.train_X) + len(pending)
    farthest = limits(scores(model.train_X)[depth.argmin()])

    def log_weights(X: Tensor) -> Tensor:
        within = (scores(X).abs() <= farthest).all(-1, keepdim=True)
        return objectives.log_weights(X).where(within, -torch.inf)

    particles = concentrate(
        scores.measure, log_weights, _PARTICLES, seed, model.best_nodes(), _STAGES
    )
    shares = (log_weights(particles.X) + particles.log_weights.unsqueeze(-1)).softmax(0)

    taken = torch.cat([model.train_X, pending])
    depth = torch.nn.functional.pad(depth, (0, len(pending)), value=torch.inf)
    unseen = UnseenModes(scores, taken, depth, particles.X, shares[:, objectives.posterior], seed)
    share = chance * unseen.share
    rate = (
        (share / (share + TUNING.exploitation * objectives.left_out))
        .clamp(*TUNING.exploration)
        .item()
    )
    exploring = unseen.explore(int((first + n) * rate) - int(first * rate))
    X, n = torch.cat([pending, exploring]), n - len(exploring)
    for k, count in Counter(
        objectives.turns[(first + i) % len(objectives.turns)] for i in range(n)
    ).items():
        rows, weights = resampled(shares[:, k], max(_TARGET, 4 * count))
        target, (latent, noise) = weighted(particles.X[rows], weights), objectives.each[k]
        pool = target.points[is_new(target.points, torch.cat([model.train_X, X]))]
        if len(pool):
            acqf = qBayesRisk(latent, target, X_pending=X, noise=noise)
            X = torch.cat([X, rank_one_greedy(acqf, pool, min(count, len(pool)))])
    return X[len(pending) :]


@singledispatch
def _objectives(model: WarpedGP) -> Objectives:
    """For the square root: the integral's own weights |g|, and their upper bound."""

    def log_weights(X: Tensor) -> Tensor:
        mean, stddev = latent_at(model.base, X)
        return torch.stack([mean.abs(), mean.abs() + TUNING.optimism * stddev], dim=-1).log()

    return Objectives([Objective(model.base)] * 2, log_weights, (1, 0))


@_objectives.register
def _log_objectives(model: LogGP) -> Objectives:
    """Where f may be large, where it surely is, its wider surroundings, and its boundary."""
    process = model.base.process()
    assert isinstance(process, Conditioned) and model.base.train_Yvar is not None
    best = model.base.train_Y[:, 0].argsort(descending=True)[: 2 * process.dim + 2]
    left_out = process.leave_one_out().variances[best].median().sqrt().item()
    heat = process.dim / (2 * TUNING.surroundings * bulk_depth(process.dim))

    def log_weights(X: Tensor) -> Tensor:
        mean, stddev = latent_at(model.base, X)
        scores = X.new_tensor([[TUNING.optimism], [0], [-1], [-TUNING.optimism]])
        logs, possible = model.unwarp(mean + scores * stddev)[0], model.log_possible(X)
        # The width of the interval for f, per unit of the latent GP.
        width = (-(logs[3] - logs[0]).clamp_max(-1e-12).expm1() / stddev).log()
        logs = model.where_possible(X, logs[:3]) - possible
        # One wild extrapolation must not take all the weight.
        high, middle, low = logs.clamp_max(0) + TUNING.rise * (logs.relu() / TUNING.rise).log1p()
        ceiling = low.clamp_min(0) + TUNING.ceiling * model.bulk
        columns = [
            high.clamp_max(ceiling) + width,
            low,
            heat * middle.minimum(low.clamp_min(0)),
        ]
        if model.support is not None:
            columns.append(middle.minimum(low.clamp_min(0)) + model.log_edge_error(X))
        return (torch.stack(columns) + possible - model.remoteness(X)).mT

    noise = model.base.train_Yvar[best].median().item()
    each = [Objective(model.base, noise)] * 3
    turns = (1, 0, 1, 2) if left_out > TUNING.known else (0, 1, 0, 2)
    if model.support is None:
        return Objectives(each, log_weights, turns, 1, left_out)
    boundary = Objective(model.support, partial(_sign_noise, model.support))
    return Objectives([*each, boundary], log_weights, [k for turn in turns for k in (turn, 3)], 1)


def _sign_noise(model: FunctionalGP, X: Tensor) -> Tensor:
    """The noise with which a value of the GP would tell as much as its sign does."""
    mean, stddev = latent_at(model, X)
    z = (mean / stddev).clamp(-5, 5)
    return stddev.square() * (2 * torch.pi * (log_ndtr(z) + log_ndtr(-z) + z * z).exp() - 1)
