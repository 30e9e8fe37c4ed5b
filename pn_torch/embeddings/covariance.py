"""The covariance of two functionals, assembled from that of their atoms."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.embeddings.outputs import Component, components, num_outputs
from pn_torch.embeddings.pair import Method, Pair, in_chunks
from pn_torch.functionals import (
    Atom,
    Block,
    Evaluation,
    Functional,
    Integral,
    block_shape,
)
from pn_torch.measures import MeasureLike, NoExactRule, as_measure, discretize
from pn_torch.tensors import ArrayLike, join


def covariance(
    kernel: Kernel, f: Functional, g: Functional | None = None, outputs: int | None = None
) -> Tensor:
    """Cov(f, g) under a GP with this kernel: ``[batch] x f.size x g.size``.

    Args:
        kernel: A scalar or matrix-valued GPyTorch kernel.
        f: A functional for which the kernel has exact rules; see :func:`make_exact`.
        g: Another. If ``None``, only the variances of ``f`` are returned, ``[batch] x f.size``.
        outputs: The number of outputs, if a scalar kernel serves several independent ones.
    """
    outputs, parts, batch = outputs or num_outputs(kernel), components(kernel), kernel.batch_shape
    if g is None:
        return join([_variances(parts, batch, block, outputs) for block in f.blocks], -1, 1)
    if f.dim != g.dim:
        raise ValueError(f"The dimensions of the functionals' inputs differ: {f.dim} and {g.dim}.")
    rows = [[_block(parts, batch, a, b, outputs) for b in g.blocks] for a in f.blocks]
    return join([join(row, dim=-1) for row in rows], dim=-2)


def _block(parts: list[Component], batch: tuple[int, ...], a: Block, b: Block, m: int) -> Tensor:
    """The covariance of two blocks, built as ``[batch] x n x k x n' x k'``."""
    (*batch_a, n, k), (*batch_b, n2, k2) = block_shape(a, m), block_shape(b, m)
    batch = np.broadcast_shapes(batch, tuple(batch_a), tuple(batch_b))
    total: Any = None if n and n2 else a[0].atom.X.new_zeros(())
    memo: dict[int, Any] = {}
    for s in a if n and n2 else ():
        row: Any = None
        for t, (task, rule) in product(b, parts):
            i, j = s.outputs(m), t.outputs(m)
            value = in_chunks(rule, Pair(s.atom, t.atom, memo=memo))[..., :, None, :, None]
            B = task(i.flatten(-2).unsqueeze(-1), j.flatten(-2).unsqueeze(-2)) if m > 1 else None
            if B is not None:
                value = value * B.unflatten(-1, j.shape[-2:]).unflatten(-3, i.shape[-2:])
            if t.is_scaled:
                value = value * _grid(t.coefficient)[..., None, None, :, :]
            row = value if row is None else row + value
        if s.is_scaled:
            row = row * _grid(s.coefficient)[..., None, None]
        total = row if total is None else total + row
    total = total.expand(np.broadcast_shapes(total.shape, (*batch, n, k, n2, k2)))
    return total.flatten(-2).flatten(-3, -2)


def _grid(coefficient: Any) -> Tensor:
    return torch.atleast_2d(coefficient)


def _variances(parts: list[Component], batch: tuple[int, ...], block: Block, m: int) -> Tensor:
    """The diagonal of :func:`_block`. The points move to a leading batch dimension."""
    *own, n, k = block_shape(block, m)
    batch = np.broadcast_shapes(batch, tuple(own))
    moved: dict[int, Tensor] = {}
    memo: dict[int, Any] = {}

    def one_by_one(atom: Atom) -> Atom:
        X = atom.X[(None,) * (len(batch) + 2 - atom.X.ndim)]
        return replace(atom, X=moved.setdefault(id(atom.X), X.movedim(-2, 0).unsqueeze(-2)))

    total = block[0].atom.X.new_zeros(*batch, n, k)
    terms = [(term, one_by_one(term.atom)) for term in block if n]
    for (s, a), (t, b) in [(s, t) for s in terms for t in terms]:
        for task, rule in parts:
            pair = Pair(a, b, memo=memo)
            value = rule(pair)
            value = value.expand(np.broadcast_shapes(value.shape, pair.shape))
            value = value.squeeze(-1).movedim(0, -2) * (s.coefficient * t.coefficient)
            total = total + (value * task(s.outputs(m), t.outputs(m)) if m > 1 else value)
    return total.flatten(-2)


def _method(kernel: Kernel, atoms: list[Atom]) -> Method:
    """The least exact method that the integrals among ``atoms`` need, with values or integrals."""
    methods = {Method.CLOSED_FORM}
    atoms = [atom.rows(slice(1)) for atom in atoms if atom.measure and math.prod(atom.X.shape)]
    values = [(atom, Atom(atom.X, (0,) * atom.dim)) for atom in atoms]
    try:
        with torch.no_grad():
            for a, b in [*values, *combinations_with_replacement(atoms, 2)]:
                for _, rule in components(kernel):
                    rule(Pair(a, b, methods, probe=True))
    except NoExactRule:
        return Method.DISCRETIZED
    return max(methods)


def discretized(functional: Functional) -> Functional:
    """``functional`` with each measure replaced by its fixed discrete stand-in."""
    return functional.with_measures(lambda atom: discretize(atom.measure))


def make_exact(kernel: Kernel, functional: Functional) -> tuple[Functional, Method]:
    """A functional for which ``kernel`` has exact rules, and the name of the method.

    It is ``functional`` itself, or else its discretisation. One discrete measure then serves
    the mean and the double integral alike, so variances stay non-negative.
    """
    method = _method(kernel, [term.atom for term in functional.terms()])
    return discretized(functional) if method is Method.DISCRETIZED else functional, method


def embedding_method(kernel: Kernel, measure: MeasureLike) -> str:
    """``"closed form"``, ``"scale mixture"``, ``"1-D rule"`` or ``"discretised"``."""
    return str(make_exact(kernel, Integral(measure))[1])


def kernel_mean(kernel: Kernel, measure: MeasureLike, X: ArrayLike) -> Tensor:
    """The integral of k(x, t) over t, at each row x of ``X``.

    Args:
        kernel: Any GPyTorch kernel. :func:`embedding_method` tells how exact the result is.
        measure: A measure or a distribution.
        X: ``[batch] x n x d`` points, which may lie outside the measure's support.

    Returns:
        ``[batch] x n``, or ``[batch] x n x D x D`` for a matrix-valued kernel.

    Example:
        >>> pn.kernel_mean(pn.kernels.BrownianKernel(), pn.Uniform(0, 1), [1.0])
        tensor([0.5000], dtype=torch.float64)
    """
    measure, D = as_measure(measure), num_outputs(kernel)
    X = measure.check_points(X)
    integral, _ = make_exact(kernel, Integral(measure).to(X.device))
    mean = covariance(kernel, Evaluation(X), integral)
    return mean.unflatten(-2, (-1, D)) if D > 1 else mean.squeeze(-1)


def kernel_variance(kernel: Kernel, measure: MeasureLike) -> Tensor:
    """The double integral of k(t, t'): the prior variance of the integral.

    Returns:
        The kernel's batch shape, followed by ``D x D`` for a matrix-valued kernel.
    """
    integral, _ = make_exact(kernel, Integral(measure))
    variance = covariance(kernel, integral, integral)
    return variance if num_outputs(kernel) > 1 else variance[..., 0, 0]
