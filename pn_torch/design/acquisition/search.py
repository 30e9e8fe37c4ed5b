"""Find the nodes that maximise an acquisition function."""

from __future__ import annotations

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from torch import Tensor

from pn_torch.autograd import any_grad_mode
from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.acquisition.greedy import has_rank_one_updates, rank_one_greedy
from pn_torch.design.acquisition.pending import taken_nodes, with_pending
from pn_torch.design.acquisition.space import (
    around,
    as_space,
    candidates,
    in_order,
    nearest,
    with_outputs,
)
from pn_torch.gp.repeats import is_new
from pn_torch.measures import Empirical, Measure, MeasureLike
from pn_torch.models.names import columns_of
from pn_torch.optimize import minimize
from pn_torch.tensors import ArrayLike, as_count, map_tensors

# Candidates for rank-one updates, for one greedy step otherwise, and for one exchange.
_POOL, _SHORTLIST, _NEIGHBOURS = 4096, 128, 24

MAX_NODES = 4096

# The most times that each node is exchanged.
_SWEEPS = 6

# A longer sequential design is not refined by default: the pool is then fine enough.
_REFINED = 32

# A refinement ends once a step gains this share of what the first one promised.
_FLAT = 1e-10


@any_grad_mode
def optimal_design(
    acqf: AcquisitionFunction,
    space: MeasureLike | ArrayLike,
    n: int,
    sequential: bool = False,
    seed: int = 0,
    maxiter: int | None = None,
) -> Tensor:
    """The ``n x d`` nodes that maximise ``acqf``, on top of its ``X_pending``.

    Nodes are first chosen one at a time from quasi-random candidates. L-BFGS-B then moves all of
    them together, in coordinates that are free of units. Where there is no gradient (a finite
    set, or a loss with jumps), each node in turn is exchanged for a better one. The result is a
    local optimum. It lies on the support, and repeats no node, pending or exactly observed.

    Args:
        acqf: An acquisition function that takes any q and ``X_pending``. It is left unchanged.
        space: A measure, whose support is searched, or ``2 x d`` bounds. ``pn.Empirical(points)``
            is a finite set of candidates. For a ``MultiOutputGP`` or a ``MultiTaskGP`` each
            node's output is chosen too, and comes back in the model's task column.
        n: The number of nodes, up to 4,096.
        sequential: Whether each node stays where it was best when it was chosen.
        seed: Fixes the candidates.
        maxiter: The most steps in a refinement; 0 keeps the best candidates. The default is 300,
            and 0 for a sequential design of more than 32 nodes.

    Example:
        >>> wiener = pn.FunctionalGP([0, 1], [0, 0], covar_module=pn.kernels.BrownianKernel())
        >>> nodes = pn.optimal_design(pn.qBPN(wiener, pn.Uniform(0, 1)), pn.Uniform(0, 1), 4)
        >>> sorted(round(t, 3) for t in nodes.flatten().tolist())
        [0.2, 0.4, 0.6, 0.8]
    """
    n, seed = as_count(n, "n"), as_count(seed, "seed")
    if n > MAX_NODES:
        raise ValueError(
            f"A design of {n:,} nodes is too large: the work grows as n^3, and the limit is "
            f"{MAX_NODES:,}. Use measure.sample(n, method='sobol')."
        )
    space = map_tensors(as_space(space), Tensor.detach)
    default = 0 if sequential and (n > _REFINED or isinstance(space, Empirical)) else 300
    maxiter = default if maxiter is None else as_count(maxiter, "maxiter")
    with torch.no_grad():
        search = _Search(acqf, space, n, seed, maxiter)
        X = search.pool[:0]
        for count in [1] * n if sequential and maxiter else [n] * (n > 0):
            X = torch.cat([X, search.refine(X, search.greedy(X, count))])
    return X


class _Search:
    """The steps of :func:`optimal_design`. Each takes the nodes that are already ``fixed``."""

    def __init__(
        self, acqf: AcquisitionFunction, space: Measure, n: int, seed: int, maxiter: int
    ) -> None:
        space = in_order(space, columns_of(getattr(acqf, "model", None), space.names))
        if isinstance(acqf, DesignAcquisition):
            if acqf.batch_shape:
                raise ValueError("optimal_design needs one model, not a batch of them.")
            space = space.to(acqf.belief.scale.device)
            if acqf.observes_values:
                space = with_outputs(space, acqf.model, acqf.belief.process)
        self.acqf, self.space, self.maxiter = acqf, space, maxiter
        self.random = np.random.default_rng(seed)
        self.taken = _taken(acqf, space)
        pool = candidates(space, max(_POOL, 4 * n + len(self.taken)), seed)
        if isinstance(acqf, DesignAcquisition) and not isinstance(space, Empirical):
            pool = _with_suggestions(pool, acqf, space, seed)
        self.pool = pool[is_new(pool, self.taken)]
        if len(self.pool) < n:
            raise ValueError(
                f"Cannot choose {n} different nodes: the space has only {len(self.pool)} that are "
                "neither observed nor pending."
            )
        # Where candidates are cheap, a whole batch of them costs little more than a few.
        cheap = isinstance(acqf, DesignAcquisition) and n > 0
        self.shortlist = max(_SHORTLIST, acqf.batch_size(pool[:1]) // 4 if cheap else 0)

    def given(self, fixed: Tensor) -> AcquisitionFunction:
        """A copy of the acquisition function with ``fixed`` pending too."""
        return with_pending(self.acqf, fixed) if len(fixed) else self.acqf

    def best(self, acqf: AcquisitionFunction, designs: Tensor) -> Tensor:
        """The best of ``b x q x d`` designs; the first, if there is a tie."""
        return designs[acqf(designs).argmax()]

    def greedy(self, fixed: Tensor, n: int) -> Tensor:
        """``n`` more nodes from the pool, one at a time."""
        X = fixed
        while missing := len(fixed) + n - len(X):
            acqf, pool = self.given(X), self.pool[is_new(self.pool, X)]
            if has_rank_one_updates(acqf, pool):
                X = torch.cat([X, rank_one_greedy(acqf, pool, missing)])
                continue
            if not isinstance(self.space, Empirical):
                pool = pool.roll(-len(X) * self.shortlist, 0)[: self.shortlist]
            X = torch.cat([X, self.best(acqf, pool.unsqueeze(-2))])
        return X[len(fixed) :]

    def refine(self, fixed: Tensor, start: Tensor) -> Tensor:
        """Nodes that are no worse than ``start``."""
        if not self.maxiter:
            return start
        acqf = self.given(fixed)
        X = self.descend(acqf, start)
        X = self.exchange(fixed, start) if X is None else X
        new = is_new(X, torch.cat([self.taken, fixed]))
        options = [X]
        if not new.all():
            # With noise a repeat can be best, and then a close neighbour is as good.
            nudged = torch.where(new.unsqueeze(-1), X, nearest(self.space, X.lerp(start, 1e-6)))
            refill = self.greedy(torch.cat([fixed, X[new]]), int((~new).sum()))
            options = [nudged, torch.cat([X[new], refill])]
        options = [X for X in options if is_new(X, torch.cat([self.taken, fixed])).all()]
        return self.best(acqf, torch.stack([*options, start]))

    def descend(self, acqf: AcquisitionFunction, start: Tensor) -> Tensor | None:
        """L-BFGS-B on all of ``start``, or ``None`` if there is no useful gradient."""
        space = self.space
        # A quarter of the nodes' spacing is a sensible first step.
        step = 0.25 / (len(start) + len(self.taken)) ** (1 / space.dim)
        origin = space.standardize(start)
        lower, upper = space.standard().bounds

        def nodes(Z: Tensor) -> Tensor:
            return nearest(space, space.unstandardize(Z))

        def loss(Z: Tensor) -> Tensor:
            return -acqf(nodes(Z).unsqueeze(0)).sum()

        with torch.enable_grad():
            Z = origin.clone().requires_grad_()
            slope = torch.autograd.grad(loss(Z) + 0 * Z.sum(), Z)[0].nan_to_num(0, 0, 0)
        if not (size := slope.norm().item()) > 0:
            return None
        if not getattr(acqf, "is_analytic", True):
            # Where a loss has jumps, the gradient sees only the smooth part between them.
            ends = torch.stack([nodes(origin + h * step * slope / size) for h in (0.05, -0.05)])
            expected = -(space.standardize(ends).diff(dim=0) * slope).sum()
            if not 0.7 < acqf(ends).diff() / expected < 1.4:
                return None
        box = torch.minimum(lower, origin), torch.maximum(upper, origin)
        calls, flat = (
            3 * self.maxiter // 2,
            max(_FLAT * step * size, getattr(acqf, "resolution", 0)),
        )
        return nodes(minimize(loss, origin, calls, bounds=box, first_step=step, tolerance=flat)[0])

    def exchange(self, fixed: Tensor, start: Tensor) -> Tensor:
        """Replace each node in turn by the best of some near and some far points."""
        X, n, unchanged = start.clone(), len(start), 0
        for step in range(min(self.maxiter, _SWEEPS * n)):
            i = step % n
            others = torch.cat([fixed, X[:i], X[i + 1 :]])
            options = torch.cat([X[i : i + 1], self.alternatives(X[i])])
            options = options[is_new(options, torch.cat([self.taken, others]))]
            best = self.best(self.given(others), options.unsqueeze(-2))[0]
            unchanged = unchanged + 1 if best.equal(X[i]) else 0
            X[i] = best
            if unchanged >= n:
                break
        return X

    def alternatives(self, x: Tensor) -> Tensor:
        """Points of the support at every distance from ``x``; all of a small pool."""
        if len(self.pool) <= self.shortlist:
            return self.pool
        near = around(self.space, x, _NEIGHBOURS, self.random)
        far = self.pool[self.random.integers(len(self.pool), size=_NEIGHBOURS).tolist()]
        return torch.cat([nearest(self.space, near), far])


def _with_suggestions(pool: Tensor, acqf: DesignAcquisition, space: Measure, seed: int) -> Tensor:
    """The pool with three points in four replaced by those that ``acqf`` suggests."""
    suggested = acqf.suggestions(len(pool), seed)
    if suggested is None or suggested.shape != pool.shape:
        return pool
    kept = torch.arange(len(pool), device=pool.device).unsqueeze(-1) % 4 == 0
    return torch.where(kept, pool, nearest(space, suggested))


def _taken(acqf: AcquisitionFunction, space: Measure) -> Tensor:
    """The nodes that are pending, or whose values the model knows exactly."""
    present = [space.bounds[:0], *(X.to(space.bounds) for X in taken_nodes(acqf))]
    if any(X.shape[-1] != space.dim for X in present):
        raise ValueError(
            f"The dimensions differ: the space has {space.dim}, but the nodes so far have "
            f"{present[-1].shape[-1]}."
        )
    return torch.cat(present)
