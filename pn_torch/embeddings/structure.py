"""Rules for kernels that are built from other kernels."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import combinations, product

import torch
from gpytorch.kernels import AdditiveKernel, ConstantKernel, Kernel, ProductKernel, ScaleKernel
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import active_inputs, embed, embed_forward, rule
from pn_torch.embeddings.separable import Factor, FactorProduct, factors_of, multiply
from pn_torch.functionals import Atom
from pn_torch.kernels import StandardizedKernel
from pn_torch.measures import Measure, NoExactRule
from pn_torch.tensors import product_of, sum_of, tensors_in


@rule(ScaleKernel)
def _scale(kernel: ScaleKernel, pair: Pair) -> Tensor:
    # ScaleKernel has taken over its child's active_dims.
    return embed_forward(kernel.base_kernel, pair) * kernel.outputscale[..., None, None]


@rule(AdditiveKernel)
def _sum(kernel: AdditiveKernel, pair: Pair) -> Tensor:
    return sum_of(embed(term, pair) for term in kernel.kernels)


def _inputs(kernel: Kernel, columns: list[int]) -> set[int]:
    """Those of ``columns`` on which ``kernel.forward`` depends."""
    if type(kernel) is ScaleKernel:
        return _inputs(kernel.base_kernel, columns)
    if type(kernel) in (AdditiveKernel, ProductKernel):
        return set().union(*(_inputs(part, _active(part, columns)) for part in kernel.kernels))
    return set() if type(kernel) is ConstantKernel else set(columns)


def inputs_read(kernel: Kernel, dim: int) -> set[int]:
    """Those of ``dim`` inputs on which ``kernel(...)`` depends."""
    return _inputs(kernel, active_inputs(kernel, dim))


def _active(kernel: Kernel, columns: list[int]) -> list[int]:
    return [columns[i] for i in active_inputs(kernel, len(columns))]


@rule(ProductKernel)
def _product(kernel: ProductKernel, pair: Pair) -> Tensor:
    """Embeddings multiply if no two factors share an input that is integrated or differentiated."""
    columns = list(range(pair.dim))
    inputs = [inputs_read(part, pair.dim) for part in kernel.kernels]
    if pair.differentiates_outside(list(set().union(*inputs))):
        return pair.a.X.new_zeros(pair.shape)
    touched = {i for a in (pair.a, pair.b) for i in columns if a.order[i] or i in a.dims}
    groups = [set(group) for group in pair.groups() if touched & set(group)]
    if any(g & left and g & right for left, right in combinations(inputs, 2) for g in groups):
        return _shared_inputs(kernel, pair)

    def part_of(part: Kernel, own: set[int]) -> Tensor:
        def restrict(atom: Atom) -> Atom:
            return replace(atom, order=tuple(p * (i in own) for i, p in enumerate(atom.order)))

        return embed(part, pair.map(restrict))

    return product_of(map(part_of, kernel.kernels, inputs))


def _shared_inputs(kernel: ProductKernel, pair: Pair) -> Tensor:
    """A product of separable kernels is separable."""
    by_input: dict[int, list[Factor]] = {}
    scales: list[Tensor] = []

    def collect(part: Kernel, columns: list[int]) -> None:
        if type(part) is ScaleKernel:
            scales.append(part.outputscale[..., None, None])
            collect(part.base_kernel, columns)
        elif type(part) is ProductKernel:
            for child in part.kernels:
                collect(child, _active(child, columns))
        else:
            for i, factor in zip(columns, factors_of(part, len(columns))):
                by_input.setdefault(i, []).append(factor)

    collect(kernel, list(range(pair.dim)))
    factors = [own[0] if len(own) == 1 else FactorProduct(own) for own in by_input.values()]
    return math.prod(scales, start=multiply(factors, pair.select(list(by_input))))


@rule(StandardizedKernel)
def _standardized(kernel: StandardizedKernel, pair: Pair) -> Tensor:
    """In standard coordinates, the kernel's own measure is its standard measure."""
    own = kernel.measure

    def standardize(atom: Atom) -> Atom:
        if atom.measure is None:
            return replace(atom, X=own.standardize(atom.X))
        if (
            any(0 < len({*block} & {*atom.dims}) < len(block) for block in own.blocks())
            or not own.marginal(atom.dims).matches(atom.measure)
            or any(tensor.requires_grad for tensor in tensors_in(atom.measure))
        ):
            raise NoExactRule("StandardizedKernel has exact rules for its own measure only.")
        standard = own.standard().marginal(atom.dims)
        return replace(atom, X=own.standardize(atom.X), measure=standard)

    inner = pair.map(standardize)
    if not any(pair.a.order + pair.b.order):
        return embed(kernel.base_kernel, inner)
    slopes = _chain_rule(own, pair.a), _chain_rule(own, pair.b)
    return sum_of(
        embed(
            kernel.base_kernel,
            replace(inner, a=replace(inner.a, order=p), b=replace(inner.b, order=q)),
        )
        * (left * right.mT)
        for (p, left), (q, right) in product(*slopes)
    )


def _chain_rule(measure: Measure, atom: Atom) -> list[tuple[tuple[int, ...], Tensor]]:
    """The atom's derivative, as derivatives in standard coordinates with ``n x 1`` factors."""
    if not any(atom.order):
        return [(atom.order, torch.ones_like(atom.X[..., :1]))]
    if sum(atom.order) > 1:
        raise NoExactRule("StandardizedKernel has exact rules for first derivatives only.")
    i, terms = atom.order.index(1), []
    graph = atom.X.requires_grad and torch.is_grad_enabled()
    with torch.enable_grad():
        X = atom.X if graph else atom.X.detach().requires_grad_()
        Z = measure.standardize(X)
        for j in next(block for block in measure.blocks() if i in block):
            (slope,) = torch.autograd.grad(
                Z[..., j].sum(), X, retain_graph=True, create_graph=graph
            )
            terms.append((tuple(int(k == j) for k in range(atom.dim)), slope[..., i, None]))
    return terms
