"""Two atoms whose covariance is wanted, and what linearity alone says about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pn_torch.functionals import Atom
from pn_torch.measures import Empirical, Mixture, NoExactRule
from pn_torch.tensors import sum_of

#: Entries computed at a time, so that temporaries stay in the processor's cache.
CHUNK = 2**16


class Method(IntEnum):
    """How an embedding is computed. The first three are exact to about 1e-10 or better."""

    CLOSED_FORM = 0
    SCALE_MIXTURE = 1
    LINE_RULE = 2
    DISCRETIZED = 3
    WINDOWED = 4
    QUERIED = 5

    def __str__(self) -> str:
        exact = "closed form", "scale mixture", "1-D rule"
        return (*exact, "discretised", "approximate", "discretised posterior")[self]


@dataclass(frozen=True)
class Pair:
    """The atoms ``a`` and ``b``. A rule maps a pair to its ``[batch] x n_a x n_b`` covariance.

    Attributes:
        methods: Rules that are not closed forms add their method here.
        probe: Only whether a rule exists is wanted, so costly sums may be cut short.
        memo: What the terms of one differential operator share; see :meth:`shared`.
    """

    a: Atom
    b: Atom
    methods: set[Method] = field(default_factory=set)
    probe: bool = False
    memo: dict[int, tuple[Tensor, Tensor, Any]] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return self.a.dim

    @property
    def is_value(self) -> bool:
        return self.a.is_value and self.b.is_value

    @property
    def is_pointwise(self) -> bool:
        """Whether neither atom integrates."""
        return self.a.measure is None and self.b.measure is None

    @property
    def shape(self) -> tuple[int, ...]:
        """``[batch] x n_a x n_b``, without the kernel's batch."""
        (*left, n, _), (*right, m, _) = self.a.X.shape, self.b.X.shape
        return (*np.broadcast_shapes(tuple(left), tuple(right)), n, m)

    def shared(self, kernel: object, build: Callable[[Any, Pair], Any]) -> Any:
        """``build(kernel, self)``, kept for the next pair that has the very same points."""
        known = self.memo.get(id(kernel))
        if known is None or known[0] is not self.a.X or known[1] is not self.b.X:
            known = self.memo[id(kernel)] = self.a.X, self.b.X, build(kernel, self)
        return known[2]

    def swapped(self) -> Pair:
        return replace(self, a=self.b, b=self.a)

    def map(self, function: Callable[[Atom], Atom]) -> Pair:
        a = function(self.a)
        return replace(self, a=a, b=a if self.b is self.a else function(self.b))

    def select(self, columns: Sequence[int]) -> Pair:
        return self.map(lambda atom: atom.select(columns))

    def differentiates_outside(self, columns: Sequence[int]) -> bool:
        """Whether a kernel of the inputs ``columns`` alone gives 0."""
        return any(self.a.order[i] or self.b.order[i] for i in range(self.dim) if i not in columns)

    def groups(self) -> list[list[int]]:
        """The inputs, in the finest groups over which both measures are products."""
        groups = [{i} for i in range(self.dim)]
        for atom in (self.a, self.b):
            for block in atom.measure.blocks() if atom.measure else []:
                if len(block) > 1:
                    linked = {atom.dims[i] for i in block}
                    merged = set().union(*(group for group in groups if group & linked))
                    groups = [group for group in groups if not group & linked] + [merged]
        return [sorted(group) for group in groups]


Rule = Callable[[Pair], Tensor]


def by_linearity(rule: Rule, pair: Pair) -> Tensor:
    """``rule``, summed over the components of a mixture and the points of an empirical measure."""
    measure = pair.a.measure
    if isinstance(measure, Mixture):
        parts = (replace(pair, a=replace(pair.a, measure=part)) for part in measure.components)
        return sum_of(w * by_linearity(rule, part) for w, part in zip(measure.weights, parts))
    if isinstance(measure, Empirical):
        return _sum_over_points(rule, pair, measure)
    if isinstance(pair.b.measure, Mixture | Empirical):
        return by_linearity(rule, pair.swapped()).mT
    return rule(pair)


def on_inputs(rule: Rule, columns: Sequence[int], pair: Pair) -> Tensor:
    """``rule`` for a kernel that reads the inputs ``columns``, among which some may repeat."""
    if pair.differentiates_outside(columns):
        return pair.a.X.new_zeros(pair.shape)
    repeated = {i for i in columns if columns.count(i) > 1}
    if not repeated:
        return rule(pair.select(columns))

    def chain_rule(atom: Atom) -> list[Atom]:
        """Each derivative in an input falls on any one of its copies."""
        if repeated & set(atom.dims):
            raise NoExactRule("A kernel that reads an input twice has no exact integral over it.")
        copies = [[k for k, column in enumerate(columns) if column == i] for i in range(atom.dim)]
        choices = product(*(copies[i] for i, order in enumerate(atom.order) for _ in range(order)))
        selected, places = atom.select(columns), range(len(columns))
        return [replace(selected, order=tuple(map(choice.count, places))) for choice in choices]

    def summed(part: Pair) -> Tensor:
        atoms = product(chain_rule(part.a), chain_rule(part.b))
        return sum_of(rule(replace(part, a=a, b=b)) for a, b in atoms)

    return by_linearity(summed, pair)


def _sum_over_points(rule: Rule, pair: Pair, measure: Empirical) -> Tensor:
    """The weighted sum, in chunks whose memory does not grow with the number of points."""
    n, count = pair.shape[-2], 1 if pair.probe else len(measure.points)
    double = isinstance(pair.b.measure, Empirical)
    step = max(1, (256 if double else 4 * CHUNK) // max(math.prod(pair.shape), 1))
    symmetric = pair.a is pair.b and n == 1

    def chunk(start: int) -> Tensor:
        rows = slice(start, min(start + step, count))
        weights, b = measure.rule_weights[rows], pair.b
        if symmetric:
            # Each pair of chunks is met once: later points count twice, earlier ones not at all.
            later = measure.reweighted(
                slice(start, None), torch.cat([weights, 2 * measure.rule_weights[rows.stop :]])
            )
            b = replace(b, measure=later)
        values = by_linearity(rule, replace(pair, a=pair.a.at(measure.points[rows]), b=b))
        values = values.expand(*values.shape[:-2], n * len(weights), -1)
        return weights @ values.unflatten(-2, (n, len(weights)))

    total = chunk(0)
    for start in range(step, count, step):
        if total.requires_grad:
            total = total + checkpoint(chunk, start, use_reentrant=False, preserve_rng_state=False)
        else:
            total = total + chunk(start)
    return total


def in_chunks(rule: Rule, pair: Pair) -> Tensor:
    """``rule``, a few rows at a time. A symmetric matrix costs one triangle."""
    *_, n, m = pair.shape
    step = max(16, CHUNK * n // max(math.prod(pair.shape), 1))
    moving = torch.is_grad_enabled() and (pair.a.X.requires_grad or pair.b.X.requires_grad)
    if n <= 2 * step or not pair.is_value or moving:
        return rule(pair)
    symmetric, result = pair.a is pair.b, None
    for start in range(0, n, step):
        rows, columns = slice(start, start + step), slice(start + step if symmetric else m)
        block = rule(replace(pair, a=pair.a.rows(rows), b=pair.b.rows(columns)))
        if block.requires_grad:
            return rule(pair)  # the graph would keep every chunk's temporaries anyway
        result = block.new_empty(*block.shape[:-2], n, m) if result is None else result
        result[..., rows, columns] = block
        if symmetric:
            result[..., :start, rows] = block[..., :start].mT
    return result  # type: ignore[return-value]
