"""Outputs whose errors are correlated, though each has a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.functionals import Atom, Functional, Term, block_shape
from pn_torch.functionals.terms import block_rows
from pn_torch.gp.process import Marginal, Process
from pn_torch.gp.solvers.cholesky import MAX_TRIES, check_size, cholesky
from pn_torch.tensors import TINY, join

# The rows of integrals that are computed together.
_ROWS = 16


def atoms_of(functional: Functional) -> list[Atom]:
    """The different atoms of a functional."""
    return list(dict.fromkeys(term.atom for term in functional.terms()))


def pieces(functional: Functional, num_outputs: int) -> Iterator[Functional]:
    """The functional's components in order. Integrals come a few at a time, to save memory."""
    for block in functional.blocks:
        n = block_shape(block, num_outputs)[-2]
        step = _ROWS if any(term.atom.measure for term in block) else 256 * _ROWS
        for start in range(0, max(n, 1), step):
            yield Functional([block_rows(block, slice(start, start + step))])


def joint_covariance(functional: Functional, own: Tensor, correlation: Tensor) -> Tensor:
    """The ``[batch] x t x t`` covariance of a functional of ``m`` outputs.

    Outputs i and j have the covariance R_ij L_i L_j^T, for the Cholesky factors L of their own.

    Args:
        functional: The functional.
        own: ``[batch] x m x T x T`` covariances of the rows of its atoms.
        correlation: R.
    """
    own, m = own.nan_to_num(0, 0, 0), len(correlation)
    unit = own.diagonal(0, -2, -1).clamp_min(TINY).sqrt().unsqueeze(-1)
    normal = (own / unit / unit.mT).clamp(-1, 1).diagonal_scatter(unit[..., 0] ** 0, 0, -2, -1)
    roots = unit * cholesky(normal, tries=MAX_TRIES)
    atoms = atoms_of(functional)
    parts = dict(zip(atoms, roots.split([atom.X.shape[-2] for atom in atoms], -2)))
    terms, outputs = [], []
    for i in range(max(map(len, functional.blocks))):
        # Term i of each block, and nothing for a block that has fewer.
        def padded(block: tuple[Term, ...], i: int = i) -> tuple[Term, ...]:
            order = [*block[i : i + 1], *block[:i], *block[i + 1 :]]
            kept = (j == 0 and i < len(block) for j in range(len(block)))
            return tuple(Term(t.atom, t.output, t.coefficient * k) for t, k in zip(order, kept))

        def rows(atom: Atom, wanted: Tensor) -> Tensor:
            root = parts[atom].transpose(-3, -2)
            wanted = wanted.unsqueeze(-1)
            dims = max(root.ndim, wanted.ndim)
            root, wanted = (t[(None,) * (dims - t.ndim)] for t in (root, wanted))
            return root.take_along_dim(wanted, -2)

        single = Functional(list(map(padded, functional.blocks)))
        terms.append(single.apply(rows, m))
        outputs.append(single.outputs(m))
    matrix = 0 * terms[0][..., :1]
    for a, left in zip(terms, outputs):
        for b, right in zip(terms, outputs):
            matrix = matrix + a @ b.mT * correlation[left.unsqueeze(-1), right.unsqueeze(-2)]
    return matrix


class Joint(Process):
    """The ``m`` outputs of ``independent``, whose errors have a ``correlation()``.

    It shows in each marginal's ``variance`` and ``covariance``. Conditioning, and so design, still
    takes the outputs one by one.
    """

    def __init__(self, independent: Process, correlation: Callable[[], Tensor]) -> None:
        self.independent, self.correlation = independent, correlation
        self.dim, self.num_outputs = independent.dim, independent.num_outputs
        self.noise = independent.noise

    def __call__(self, functional: Functional) -> Marginal:
        return _JointMarginal(self, self.independent(functional), functional.to(self.noise.device))


class _JointMarginal(Marginal):
    process: Joint

    def __init__(self, process: Joint, inner: Marginal, functional: Functional) -> None:
        super().__init__(process, functional, inner.method)
        self.inner = inner

    mean = property(lambda self: self.inner.mean)
    basis = property(lambda self: self.inner.basis)
    prior_variance = property(lambda self: self.inner.prior_variance)
    weights = property(lambda self: self.inner.weights)
    sampling_error = property(lambda self: self.inner.sampling_error)

    @cached_property
    def _matrix(self) -> Tensor:
        check_size(self.mean.shape[-1])
        m, blocks = self.process.num_outputs, [(Term(a),) for a in atoms_of(self.functional)]
        rows = list(map(self.process.independent, pieces(Functional(blocks), m)))
        own = join([join([a.cross(b) for b in rows], -1) for a in rows], -2)
        own = join([own[..., None, j::m, j::m] for j in range(m)], -3, 3)
        return joint_covariance(self.functional, own, self.process.correlation().to(own))

    def cross(self, other: Marginal | None) -> Tensor:
        if other is self:
            return self._matrix
        if other is not None:
            return self.inner.cross(getattr(other, "inner", other))
        alone = self.inner.cross(None)
        if not mixes_outputs(self.functional):
            return alone
        return self._matrix.diagonal(0, -2, -1).where(alone.isfinite(), torch.inf)


def mixes_outputs(functional: Functional) -> bool:
    """Whether a component may be a sum over several outputs."""
    return any(
        len(block) > 1 and any(term.output is not None for term in block)
        for block in functional.blocks
    )
