"""Choose nodes one at a time from a fixed pool, by rank-one updates."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.acquisition.classical import qUncertaintySampling
from pn_torch.embeddings.outputs import components
from pn_torch.embeddings.pair import CHUNK, Pair
from pn_torch.functionals import Atom, Functional
from pn_torch.functionals.terms import block_rows
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import ROUNDING_FLOOR, Marginal
from pn_torch.gp.solvers.dense import Projection
from pn_torch.losses import weigh
from pn_torch.tensors import EPS, TINY

# The host looks at the gains only this often, since on a GPU each look is a wait.
_STEPS_PER_READ = 32


def has_rank_one_updates(acqf: object, pool: Tensor) -> bool:
    """Whether a node adds one number, to a proper belief, and a sum of variances ranks it."""
    if not isinstance(acqf, DesignAcquisition) or isinstance(acqf, qUncertaintySampling):
        return False
    belief = acqf.belief
    scalar = acqf.is_analytic and belief.scale.shape[-1] == 1 and acqf.cost_model is None
    size = acqf.observe(pool[:1]).size(belief.process.num_outputs)
    return (acqf.is_trace or scalar) and size == 1 and not belief.target.basis.shape[-1]


def rank_one_greedy(
    acqf: DesignAcquisition, pool: Tensor, n: int, worth: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The best ``n`` of ``N x d`` candidates, one at a time, in O(n (n + t) N).

    This is a Cholesky factorisation of the candidates' covariance that pivots on the fall in the
    target's variance. Once that is lost in rounding, the pool's own order decides. A criterion
    that is no sum of variances gives its ``worth``: ``N`` positive scores of the ``N x t``
    variances that each candidate would leave.
    """
    pool = pool.mT.contiguous().mT  # kernels read one input at a time
    belief, seen = acqf.belief, acqf.observation(pool)
    marginal = belief.process(seen.functional)
    cross = weigh(marginal.cross(belief.target), belief.root).mT
    noise = marginal.noise if seen.process_noise else seen.noise
    rounding = 4 * EPS * max(n, 32) * marginal.prior_variance + TINY
    variances = marginal.cross(None) + noise + rounding
    price = None if acqf.cost_model is None else 1 / acqf.cost(pool)
    floor, column_of = ROUNDING_FLOOR * belief.scale.sum(), _columns(marginal)
    return pool[
        pivots(column_of, variances, cross, belief.variances, n, rounding, floor, price, worth)
    ]


def pivots(
    column_of: Callable[[Tensor], Tensor],
    variances: Tensor,
    cross: Tensor,
    each: Tensor,
    n: int,
    rounding: Tensor,
    floor: Tensor,
    price: Tensor | None = None,
    worth: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The indices that :func:`rank_one_greedy` chooses, from the covariances alone.

    Args:
        column_of: Maps a tensor of one index to that candidate's ``N`` covariances with all.
        variances: The candidates' ``N`` variances, with their noise.
        cross: ``t x N``, their covariances with the target.
        each: The target's ``t`` variances.
        n: The number to choose.
        rounding: The least that a candidate's variance may become.
        floor: The same for the sum of the target's.
        price: ``N`` factors on the candidates' scores.
        worth: As in :func:`rank_one_greedy`.
    """
    price, left = torch.ones_like(variances) if price is None else price, each.sum()
    # One table, so that a single selection reads all that a step needs of its candidate.
    table = torch.cat([torch.stack([variances, price]), cross, cross.new_empty(n + 1, len(price))])
    sizes = [1, 1, len(cross), 1, n]
    (variances,), (price,), cross, (falls,), factor = table.split(sizes)
    chosen, picked = list[Tensor](), list[Tensor]()
    parts = cross.split(max(CHUNK // max(len(price), 1), 1))  # their squares stay in the cache

    def useful() -> int:
        """How many of the steps so far came before the first that gained nothing."""
        _, prices, _, gain, _ = torch.stack(picked, -1).split(sizes)
        gain = (gain * prices.sign())[0]
        return int(((gain > EPS * floor) & (left - gain.cumsum(0) + gain > floor)).cumprod(0).sum())

    for step in range(n):
        if step and not step % _STEPS_PER_READ and useful() < step:
            break
        squares = reduce(torch.add, (torch.linalg.vecdot(own, own, dim=0) for own in parts))
        torch.div(squares, variances, out=falls)
        after = None if worth is None else each - (cross.square() / variances).mT
        scores = falls if worth is None or after is None else worth(after)
        chosen.append(best := scores.mul(price).max(0, keepdim=True).indices)
        each = each if after is None else after[best][0]
        picked.append(table.index_select(1, best).view(-1))
        variance, _, own_cross, _, own_factor = picked[-1].split_with_sizes(sizes)
        column, pivot = factor[step], variance.rsqrt()
        torch.addmv(column_of(best), factor[:step].mT, own_factor[:step], alpha=-1, out=column)
        cross.addr_(own_cross * pivot, column.mul_(pivot), alpha=-1)
        variances.addcmul_(column, column, value=-1).clamp_(min=rounding)
        price.index_fill_(0, best, 0)
    rows = torch.cat(chosen)[: useful()] if n else cross.new_zeros(0, dtype=torch.long)
    unused = torch.ones_like(price, dtype=torch.bool).index_fill_(0, rows, False)
    return torch.cat([rows, unused.nonzero()[: n - len(rows), 0]])


def _columns(marginal: Marginal) -> Callable[[Tensor], Tensor]:
    """Maps one index to that column of the covariance, reusing what all the columns share."""
    process, functional = marginal.process, marginal.functional
    if isinstance(marginal, ConditionedMarginal):
        before, whole = _columns(marginal.before), marginal.projection
        return lambda i: before(i) - Projection(*(t[:, i] for t in whole)).reduction(whole)[0]
    first, *others = functional.terms()
    values = first.atom.is_value and not others and not isinstance(first.coefficient, Tensor)
    if values and isinstance(process, Prior) and process.num_outputs == 1:
        atom, factor, parts = first.atom, first.coefficient**2, components(process.kernel)

        def column(i: Tensor) -> Tensor:
            pair = Pair(Atom(atom.X.index_select(-2, i), atom.order), atom)
            return reduce(torch.add, (rule(pair)[0] for _, rule in parts))

        return column if factor == 1 else lambda i: factor * column(i)
    return lambda i: process(Functional([block_rows(b, i) for b in functional.blocks])).cross(
        marginal
    )[0]
