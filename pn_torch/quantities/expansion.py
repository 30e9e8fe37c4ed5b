"""A sparse polynomial that follows the posterior mean, as a control variate.

Its variance and each input's share of it are sums of squared coefficients, and it costs little to
evaluate. So only what it leaves over needs sampling. The answers never rest on its being good.
Kernels have such closed forms too, but not on the logarithm, and their squares lose all digits.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pn_torch.inference.rules import Rule
from pn_torch.measures import Empirical, Gaussian, Measure, Uniform
from pn_torch.measures.composite import product
from pn_torch.measures.polynomials import Polynomials
from pn_torch.measures.scores import factors_of
from pn_torch.tensors import TINY

# The highest degree in one input: with one or two inputs, and with more.
_DEGREES = 20, 8

# The rounds of the search, and the terms that each adds at most.
_ROUNDS, _ADDED = 4, 48

# A term must explain this many times more than the rule's own error would.
_SIGNIFICANT = 4.0

# A term whose squared norm the rule misses by more than this reaches beyond the rule's points.
_MISSED = 0.3

# The search ends once this share of the variance is left.
_ENOUGH = 1e-9

# Terms are evaluated at so many points at a time, which stay in the cache.
_CHUNK = 2048


class Basis:
    """The orthonormal polynomials in each input of a standard measure that has them.

    Attributes:
        inputs: For each polynomial, its input. The first is the constant, whose input is -1.
    """

    def __init__(self, measure: Measure) -> None:
        lines = [_line(factor, i) for factor in factors_of(measure) for i in range(factor.dim)]
        # A function of labels needs all of their polynomials, and each label has few of the points.
        many = measure.dim > 2 or bool(measure.categories)
        most = [_DEGREES[many and not line.categories] for line in lines]
        self._own = Polynomials(product(lines), max(most))
        degrees = np.minimum(most, self._own.stable_degrees())
        self.degree = max(int(degrees.max()), 1)
        exists = np.arange(self.degree)[:, None] < degrees
        self._missing = torch.as_tensor(1 + np.flatnonzero(~exists), device=measure.device)
        own = torch.arange(measure.dim, device=measure.device).repeat(self.degree)
        self.inputs = torch.cat([own.new_tensor([-1]), own])

    def __call__(self, Z: Tensor) -> Tensor:
        """``(1 + degree d) x N`` values, lowest degrees first. Those that do not exist are 0."""
        first, *others = (p.mT for p in self._own.upwards(Z.mT.contiguous().mT, self.degree))
        return torch.cat([first[:1], *others]).index_fill_(0, self._missing, 0)


def _line(factor: Measure, i: int) -> Measure:
    """Input ``i`` of a standard factor if it has exact polynomials, and else a point with none."""
    normal = isinstance(factor, Gaussian) and factor.covariance[i, i] == 1
    finite = isinstance(factor, Empirical) and factor.dim == 1 and not factor.has_draws
    if normal or finite or isinstance(factor, Uniform):
        return factor.marginal([i]).named(None)
    return Empirical(factor.bounds[0, :1])


class Expansion:
    """g = sum_t c_t phi_t, for products phi_t of orthonormal polynomials in different inputs.

    Each round tries the largest terms so far times every polynomial in another input, keeps those
    that explain most of the residual, and solves for all coefficients by least squares.

    Args:
        polynomials: Those of the measure.
        rule: Points that stand for it.
        values: The ``N`` values to follow, of a size near 1.

    Attributes:
        terms: ``P x order`` indices of each term's polynomials. The first term is the constant.
        coefficients: ``P``.
        residual: The ``N`` values less g.
    """

    def __init__(self, polynomials: Basis, rule: Rule, values: Tensor) -> None:
        self.polynomials, self.terms = polynomials, polynomials.inputs.new_zeros(1, 1)
        root, table = rule.weights.sqrt(), polynomials(rule.points)
        squares, target, features = table.square(), root * values, root.unsqueeze(0)
        self.coefficients = features @ target
        residual = target - self.coefficients @ features
        enough = _ENOUGH * residual.square().sum()
        for _ in range(_ROUNDS):
            if not (left := residual.square().sum()) > enough:
                break
            size = self.coefficients.abs().index_fill(0, self.terms.new_zeros(1), torch.inf)
            parents = size.topk(min(_ADDED, len(size))).indices
            gains = (features[parents] * residual @ table.mT).square()
            sampled = (features[parents].square() @ squares.mT - 1).abs() < _MISSED
            floor = _SIGNIFICANT * left / len(values)
            new = self._new_terms(parents, gains * (sampled & (gains > floor)))
            if not len(new):
                break
            self.terms = torch.cat([torch.nn.functional.pad(self.terms, (1, 0)), new])
            features = torch.cat([features, root * _products(table, new)])
            # A direction that the rule hardly sees must not get a large coefficient.
            sizes, vectors = torch.linalg.eigh(features @ features.mT)
            whitener = (vectors * sizes.clamp_min(0.25).rsqrt()).mT
            self.coefficients = whitener @ (features @ target) @ whitener
            residual = target - self.coefficients @ features
        self.residual = residual / root.clamp_min(TINY**0.5)

    def _new_terms(self, parents: Tensor, gains: Tensor) -> Tensor:
        """The best different products of a parent and a polynomial, from their gains."""
        inputs = self.polynomials.inputs
        taken = (inputs[self.terms[parents]].unsqueeze(-1) == inputs).any(-2) | (inputs < 0)
        # The main effects of many inputs all come in the first round.
        most = _ADDED if len(parents) > 1 else max(_ADDED, 2 * int(inputs.max() + 1))
        best, places = (gains * ~taken).flatten().topk(min(4 * most, gains.numel()))
        places = places[best > 0]
        added = (places % len(inputs)).unsqueeze(-1)
        terms = torch.cat([self.terms[parents[places // len(inputs)]], added], -1).sort().values
        old = {(0, *term) for term in self.terms.tolist()}
        new = [term for term in dict.fromkeys(map(tuple, terms.tolist())) if term not in old]
        return terms.new_tensor(new[:most])

    def inputs(self) -> Tensor:
        """``P x order``: the inputs of each term, padded with -1."""
        return self.polynomials.inputs[self.terms]

    def __call__(self, Z: Tensor, masks: Tensor | None = None) -> Tensor:
        """g at ``N x d`` points, or the ``k x N`` sums of the terms that ``k x P`` masks pick."""
        factors = self.coefficients if masks is None else masks * self.coefficients
        used = factors.reshape(-1, len(self.terms)).any(0)
        factors, terms = factors[..., used], self.terms[used]
        parts = [factors @ _products(self.polynomials(z), terms) for z in Z.split(_CHUNK)]
        return torch.cat(parts, -1)


def _products(table: Tensor, terms: Tensor) -> Tensor:
    """The ``P x N`` values of terms, from the polynomials' ``table``."""
    values = table[terms[:, -1]]
    for column in terms[:, :-1].mT:
        if len(rows := column.nonzero()[:, 0]):
            values[rows] *= table[column[rows]]
    return values
