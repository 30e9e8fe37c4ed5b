"""Choose nodes one at a time from a fixed pool, by rank-one updates."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.acquisition.classical import qUncertaintySampling
from pn_torch.gp.process import ROUNDING_FLOOR
from pn_torch.losses import weigh
from pn_torch.tensors import EPS, TINY


def has_rank_one_updates(acqf: object, pool: Tensor) -> bool:
    """Whether a node adds one number, to a proper belief, and a sum of variances ranks it."""
    if not isinstance(acqf, DesignAcquisition) or isinstance(acqf, qUncertaintySampling):
        return False
    belief = acqf.belief
    scalar = acqf.is_analytic and belief.scale.shape[-1] == 1 and acqf.cost_model is None
    size = acqf.observe(pool[:1]).size(belief.process.num_outputs)
    return (acqf.is_trace or scalar) and size == 1 and not belief.target.basis.shape[-1]


def rank_one_greedy(acqf: DesignAcquisition, pool: Tensor, n: int) -> Tensor:
    """The best ``n`` of ``N x d`` candidates, one at a time, in O(n (n + t) N).

    This is a Cholesky factorisation of the candidates' covariance that pivots on the fall in the
    target's variance. Once that is lost in rounding, the pool's own order decides.
    """
    pool = pool.mT.contiguous().mT  # kernels read one input at a time
    belief, seen = acqf.belief, acqf.observation(pool)
    marginal = belief.process(seen.functional)
    cross = weigh(marginal.cross(belief.target), belief.root).mT.clone().contiguous()
    noise = marginal.noise if seen.process_noise else seen.noise
    rounding = 4 * EPS * max(n, 32) * marginal.prior_variance + TINY
    variances = marginal.cross(None) + noise + rounding
    price = torch.ones_like(variances) if acqf.cost_model is None else 1 / acqf.cost(pool)
    left, floor = belief.variances.sum().item(), ROUNDING_FLOOR * belief.scale.sum().item()
    factor, chosen = pool.new_empty(n, len(pool)), []
    for step in range(n):
        gains = cross.square().sum(0).div_(variances)
        best = int(gains.mul(price).argmax())
        gain = gains[best].item()
        if left <= floor or not gain > EPS * floor or not price[best]:
            break
        chosen.append(best)
        column = belief.process(acqf.observe(pool[best : best + 1])).cross(marginal)[0]
        pivot = variances[best].sqrt()
        column = torch.addmv(column, factor[:step].mT, factor[:step, best], alpha=-1)
        column = torch.div(column, pivot, out=factor[step])
        cross.addr_(cross[:, best] / pivot, column, alpha=-1)
        variances = torch.maximum(variances.addcmul_(column, column, value=-1), rounding)
        left, price[best] = left - gain, 0
    return torch.cat([pool[chosen], pool[price > 0][: n - len(chosen)]])
