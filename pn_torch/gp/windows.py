"""Many outputs with their own nodes: each is conditioned on a window of its neighbours.

The estimate is a linear rule in the values, and every variance and covariance is the exact error
of that rule under the whole prior. So the approximation widens intervals and never narrows them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pn_torch.embeddings import Method, discretized
from pn_torch.functionals import Block, Evaluation, Functional, Term, block_shape
from pn_torch.gp.constants import OutputCovariance
from pn_torch.gp.kronecker import check_weights, known_part
from pn_torch.gp.means import UnknownMean
from pn_torch.gp.prior import Prior
from pn_torch.gp.process import Marginal, Process, Updated
from pn_torch.gp.solvers.cholesky import check_size, cholesky
from pn_torch.gp.solvers.dense import DenseSolver
from pn_torch.measures import NoExactRule
from pn_torch.tensors import TINY, sum_of

# The share of a window that it predicts, and the number of factors that are kept for reuse.
_CORE, _KEPT = 2 / 3, 4


def neighbourhoods(
    covariance: OutputCovariance, sizes: Tensor, capacity: int
) -> tuple[Tensor, list[Tensor]]:
    """The window that predicts each output, and the sorted outputs in each window.

    A window holds the outputs that are most correlated with its centre, up to ``capacity`` values,
    and predicts the closest of them.
    """
    every = torch.arange(len(sizes), device=sizes.device)
    stddev = covariance(every[:, None], every[:, None])[:, 0].clamp_min(TINY).sqrt()
    home = torch.full_like(every, -1)
    members: list[Tensor] = []
    count = min(len(every), capacity + int((sizes == 0).sum()))

    def around(center: Tensor) -> tuple[Tensor, Tensor]:
        closeness = covariance(center.view(1, 1), every[None])[0].abs() / stddev
        closeness[center] = torch.inf
        nearest = closeness.topk(count).indices
        nearest = nearest[closeness[nearest] > 0]
        load = sizes[nearest].cumsum(0)
        window = nearest[load <= load[0].clamp_min(capacity)]
        core = window if len(window) == len(every) else window[: max(int(_CORE * len(window)), 1)]
        return window, core[home[core] < 0]

    while len(left := (home < 0).nonzero()):
        # Centred beyond the first output that is left, the window wastes less on earlier ones.
        window, core = around(around(left[0, 0])[1][-1])
        home[core] = len(members)
        members.append(window.sort().values)
    return home, members


class Windows(Process):
    """``base`` given ``N`` values, in time and memory that are linear in ``N``.

    Args:
        base: The prior.
        X: ``N x d`` nodes.
        outputs: The output at each.
        values: ``[batch] x N``.
        variances: ``N`` noise variances.
        capacity: The most values in a window.
        blocks: A label for each output. The likelihood treats the blocks as independent.
    """

    def __init__(
        self,
        base: Prior,
        X: Tensor,
        outputs: Tensor,
        values: Tensor,
        variances: Tensor,
        capacity: int,
        blocks: Tensor,
    ) -> None:
        self.base, self.known, self.dim = base, known_part(base), base.dim
        self.num_outputs, self.noise = base.num_outputs, base.noise
        self.X, self.outputs, self.values, self.variances = X, outputs, values, variances
        self.capacity, self.blocks = capacity, blocks
        self.residual = values - self.observed(slice(None)).mean
        self.sizes = outputs.bincount(minlength=self.num_outputs)
        self._rows = outputs.argsort(stable=True).split(self.sizes.tolist())
        self._solvers: dict[int, DenseSolver] = {}

    @cached_property
    def windows(self) -> tuple[Tensor, list[Tensor]]:
        """As :func:`neighbourhoods` returns them."""
        return neighbourhoods(OutputCovariance(self.base.kernel, self.X), self.sizes, self.capacity)

    def rows(self, members: Tensor) -> Tensor:
        """The indices of the values of these outputs."""
        return torch.cat([self._rows[i] for i in members.tolist()])

    def observed(self, rows: Tensor | slice) -> Marginal:
        """The prior of some of the values, without noise or an unknown mean."""
        return self.known(Evaluation(self.X[rows], self.outputs[rows, None]))

    def basis(self, marginal: Marginal, members: Tensor) -> Tensor:
        """The basis of the unknown mean, as if ``members`` were the only outputs."""
        mean = self.base.mean
        if not isinstance(mean, UnknownMean):
            return marginal.basis
        return marginal.functional.apply(
            lambda atom, i: mean.basis(atom, torch.searchsorted(members, i), len(members)), 1
        )

    def _factorize(self, members: Tensor) -> DenseSolver:
        rows = self.rows(members)
        check_size(len(rows))
        observed, noise = self.observed(rows), self.variances[rows]
        factor = cholesky(observed.cross(observed), observed.prior_variance + noise, noise)
        return DenseSolver(factor, self.basis(observed, members))

    def solver(self, window: int) -> DenseSolver:
        """The window's factorisation. Only the latest few are kept."""
        solver = self._solvers.pop(window, None) or self._factorize(self.windows[1][window])
        self._solvers = dict([*self._solvers.items(), (window, solver)][-_KEPT:])
        return solver

    def log_likelihood(self) -> Tensor:
        """The ``[batch]`` composite log likelihood: the sum over the blocks."""

        def of_block(members: Tensor) -> Tensor:
            solver = self._factorize(members)
            return solver.log_likelihood(solver.fit(self.residual[..., self.rows(members), None]))

        blocks = self.blocks.argsort(stable=True).split(self.blocks.bincount().tolist())
        return sum_of(
            checkpoint(of_block, members, use_reentrant=False, preserve_rng_state=False)
            for members in blocks
            if self.sizes[members].any()
        )

    def __call__(self, functional: Functional) -> Marginal:
        try:
            return _WindowedMarginal(self, self.known(functional))
        except NoExactRule:  # the mean has none
            return _WindowedMarginal(self, self.known(discretized(functional)))


class _Piece(NamedTuple):
    """The share of some components that falls to one window, and the window's rule for it."""

    components: Tensor
    rows: Tensor
    before: Marginal
    weights: Tensor
    update: Tensor
    variance: Tensor
    undetermined: Tensor


def _split(block: Block, index: Tensor, home: Tensor) -> dict[int, tuple[Tensor, Functional]]:
    """For each window, the flat ``index`` of the components that read it, and their share."""
    shape, flat = index.shape, []
    for term in block:
        X = term.atom.X
        points = torch.arange(X.shape[:-1].numel(), device=X.device).view(*X.shape[:-1], 1)
        parts = points, term.outputs(len(home)), term.coefficient * X.new_ones(())
        flat.append([part.expand(shape).flatten() for part in parts])
    # Sorting (window, component) pairs as single numbers groups the components by window.
    count = max(index.numel(), 1)
    order = torch.arange(index.numel(), device=home.device)
    keys = torch.cat([home[outputs] * count + order for _, outputs, _ in flat]).unique()
    windows, sizes = (keys // count).unique_consecutive(return_counts=True)
    shares = {}
    for window, chosen in zip(windows.tolist(), (keys % count).split(sizes.tolist())):
        terms = []
        for term, columns in zip(block, flat):
            points, outputs, coefficient = (column[chosen, None] for column in columns)
            inside = home[outputs] == window
            if inside.any():
                atom = replace(term.atom, X=term.atom.X.flatten(end_dim=-2)[points[:, 0]])
                outputs = outputs.where(inside, outputs[inside][0])
                terms.append(Term(atom, outputs, coefficient * inside))
        if all(term.atom.X.shape[:-1].numel() == 1 for term in block):
            # One integral for many outputs needs only one embedding.
            terms = [Term(t.atom.rows(slice(1)), t.outputs(0).mT, t.coefficient.mT) for t in terms]  # type: ignore[union-attr]
        shares[window] = index.flatten()[chosen], Functional([tuple(terms)])
    return shares


class _WindowedMarginal(Updated):
    """Components are numbered through the functional's batch, and assembled from pieces."""

    process: Windows

    def __init__(self, process: Windows, before: Marginal) -> None:
        super().__init__(process, before, Method.WINDOWED)
        blocks, home = self.functional.blocks, process.windows[0]
        shapes = [block_shape(block, process.num_outputs) for block in blocks]
        batch = np.broadcast_shapes(*(shape[:-2] for shape in shapes))
        sizes = [shape[-2] * shape[-1] for shape in shapes]
        self.index = torch.arange(math.prod(batch) * sum(sizes)).to(home).view(*batch, sum(sizes))
        shares = defaultdict(list)
        for block, shape, index in zip(blocks, shapes, self.index.split(sizes, -1)):
            for window, share in _split(block, index.unflatten(-1, shape[-2:]), home).items():
                shares[window].append(share)
        self.pieces = [self._piece(*item) for item in shares.items()]

    def _piece(self, window: int, shares: list[tuple[Tensor, Functional]]) -> _Piece:
        process, members = self.process, self.process.windows[1][window]
        before = process.known(Functional([f.blocks[0] for _, f in shares]))
        rows, basis = process.rows(members), process.basis(before, members)
        solver, cross = process.solver(window), process.observed(rows).cross(before)
        projection, fit = (
            solver.project(cross, basis),
            solver.fit(process.residual[..., rows, None]),
        )
        return _Piece(
            torch.cat([index for index, _ in shares]),
            rows,
            before,
            solver.weights(projection),
            (basis @ fit.coefficients + cross.mT @ fit.dual).squeeze(-1),
            before.cross(None) - projection.reduction(),
            solver.undetermined(basis).abs().sum(-1),
        )

    def _sum(self, name: str) -> Tensor:
        """One field, summed over the pieces, as ``[batch] x t``."""
        batch = self.process.residual.shape[:-1] if name == "update" else ()
        total = self.process.X.new_zeros(*batch, self.index.numel())
        for piece in self.pieces:
            total.index_add_(-1, piece.components, getattr(piece, name))
        batch = np.broadcast_shapes(batch, self.index.shape[:-1])
        return total.expand(*batch, -1).gather(-1, self.index.expand(*batch, -1))

    @cached_property
    def mean(self) -> Tensor:
        return self.before.mean + self._sum("update")

    @cached_property
    def basis(self) -> Tensor:
        loadings = self._sum("undetermined").unsqueeze(-1)
        return loadings if loadings.any() else loadings[..., :0]

    @property
    def weights(self) -> Tensor:
        check_weights(self.index.numel(), len(self.process.X))
        total = self.process.X.new_zeros(self.index.numel(), len(self.process.X))
        for piece in self.pieces:
            total.index_put_(
                (piece.components[:, None], piece.rows), piece.weights, accumulate=True
            )
        return total.view(*self.index.shape, -1)

    def _errors(self, p: _Piece, q: _Piece) -> Tensor:
        """The covariance of two pieces' errors: c - w^T z - z^T v + w^T (K + noise) v."""
        left, right = self.process.observed(p.rows), self.process.observed(q.rows)
        noise = self.process.variances[p.rows]
        i, j = (p.rows[:, None] == q.rows).nonzero().unbind(-1)
        shared = (p.weights * noise)[:, i] @ q.weights[:, j].mT
        with_values = left.cross(q.before) - left.cross(right) @ q.weights.mT
        with_target = p.before.cross(q.before) - p.before.cross(right) @ q.weights.mT
        return with_target - p.weights @ with_values + shared

    def _variances(self) -> Tensor:
        total = self._sum("variance").flatten()
        if sum(len(piece.components) for piece in self.pieces) > len(total):
            for k, p in enumerate(self.pieces):
                for q in self.pieces[:k]:
                    i, j = (p.components[:, None] == q.components).nonzero().unbind(-1)
                    if len(i):
                        total = total.index_add(0, p.components[i], 2 * self._errors(p, q)[i, j])
        return total.view_as(self.index)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self._variances()
        assert isinstance(other, _WindowedMarginal)
        wanted = self.index.unsqueeze(-1), other.index.unsqueeze(-2)
        total = self.process.X.new_zeros(self.index.numel(), other.index.numel())
        needed = torch.zeros_like(total, dtype=torch.bool).index_put_(
            wanted, total.new_ones(()) > 0
        )
        for k, p in enumerate(self.pieces):
            for q in self.pieces[: k + 1] if other is self else other.pieces:
                if needed[p.components[:, None], q.components].any():
                    errors = self._errors(p, q)
                    total.index_put_((p.components[:, None], q.components), errors, accumulate=True)
                    if other is self and q is not p:
                        total.index_put_(
                            (q.components[:, None], p.components), errors.mT, accumulate=True
                        )
        return total[wanted]
