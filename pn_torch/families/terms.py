"""Which terms a sparse polynomial needs: orthogonal least squares, to the shortest description.

Each step takes the candidate that most lowers n/2 log(residual sum of squares) plus its price. The
price is the log of the number of candidates like it: either those whose lower neighbours are all
taken, or all. Source: Chen, Billings and Luo (1989), *Orthogonal Least Squares Methods*.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg.blas import dger

from pn_torch.tensors import Array

# The most terms, and the most for each value.
_MOST, _SHARE = 200, 0.8

# Terms up to this degree are candidates from the start, up to so many for each value.
_DEGREE, _PER_VALUE = 6, 16

# The search ends so many nats behind its best, or with more candidates than this.
_PATIENCE, _CANDIDATES = 25.0, 12_000

# With less than this share of its length outside the others' span, a term is lost in rounding.
_DEPENDENT = 1e-10

#: The sorted inputs of a product, with one entry for each degree.
Term: TypeAlias = tuple[int, ...]


class Terms(NamedTuple):
    """``p x d`` degrees, their price, and the largest share of a variance in left-out residuals."""

    terms: Array
    price: float
    left: float


@cache
def _up_to(degree: int, d: int) -> list[Term]:
    return [t for q in range(1, degree + 1) for t in combinations_with_replacement(range(d), q)]


class _Candidates:
    """Terms, and their values less their projections on the terms that are taken."""

    def __init__(self, table: Array, degrees: Array) -> None:
        self.table, self.degrees = np.ascontiguousarray(table.transpose(1, 2, 0)), degrees
        self.terms: dict[Term, int] = {}
        self._rows = np.empty((_CANDIDATES, len(table)))
        self.lengths = np.empty(0)

    @property
    def rows(self) -> Array:
        return self._rows[: len(self.terms)]

    def counts(self, terms: list[Term]) -> Array:
        """``M x d`` degrees."""
        d = len(self.degrees)
        places = np.array([row * d + i for row, term in enumerate(terms) for i in term], int)
        return np.bincount(places, minlength=len(terms) * d).reshape(-1, d)

    def add(self, terms: list[Term], taken: Array) -> None:
        terms = [t for t in terms if t not in self.terms][: _CANDIDATES - len(self.terms)]
        counts = self.counts(terms)
        allowed = (counts <= np.minimum(self.degrees, self.table.shape[1] - 1)).all(1)
        counts, first = counts[allowed], len(self.terms)
        self.terms.update(
            (t, first + j) for j, t in enumerate(t for t, a in zip(terms, allowed) if a)
        )
        rows = self.rows[first:]
        rows[:] = 1
        for i in np.argsort(-counts, 1)[:, : (counts > 0).sum(1).max(initial=0)].T:
            rows *= self.table[i, counts[np.arange(len(i)), i]]
        self.lengths = np.append(self.lengths, np.einsum("ij,ij->i", rows, rows))
        rows -= rows @ taken.T @ taken


def chosen_terms(table: Array, Y: Array, degrees: Array, rounding: Array) -> Terms:
    """The terms for ``n x k`` values, the constant first.

    Args:
        table: ``n x d x K`` values of each input's polynomials.
        Y: The values.
        degrees: The ``d`` largest degrees.
        rounding: The ``k`` lengths of residuals that are only rounding.
    """
    (n, d, _), k = table.shape, Y.shape[-1]
    degree = max(
        q for q in range(1, _DEGREE + 1) if q == 1 or math.comb(d + q, q) <= _PER_VALUE * n
    )
    taken, pool = np.full((1, n), n**-0.5), _Candidates(table, degrees)
    terms: dict[Term, float] = {(): 0.0}
    near: set[Term] = {(i,) for i in range(d)}
    pool.add(_up_to(degree, d), taken)
    residuals = Y - Y.mean(0)
    total = squares = np.square(residuals).sum(0) + rounding**2
    left_out, cost, best = residuals.copy(), 0.0, (math.inf, 1, 1.0)
    while True:
        free = n - len(terms)
        length = cost + free / 2 * np.log(squares / free).mean()
        freedom = 1 - np.square(taken).sum(0)[:, None]
        # A value that the terms have singled out is only as well predicted as it last was.
        left_out = np.divide(residuals, freedom, left_out, where=freedom > _DEPENDENT)
        best = min(best, (length, len(terms), (np.square(left_out).sum(0) / total).max()))
        full = len(terms) >= min(_MOST, _SHARE * n, n - 2 * math.log(len(pool.terms) + 1))
        if full or length > best[0] + _PATIENCE or (squares < 32 * rounding**2).all():
            break
        norms = np.einsum("ij,ij->i", pool.rows, pool.rows)
        usable = norms > _DEPENDENT**2 * pool.lengths
        if not usable.any():
            break
        shares = (
            np.square(pool.rows @ residuals) @ (1 / squares) / k / np.where(usable, norms, np.inf)
        )
        prices = np.full(len(norms), 1 + math.log(len(norms)))
        prices[[pool.terms[t] for t in near if t in pool.terms]] = 1 + math.log(len(near) + 1)
        gains = -free / 2 * np.log1p(-shares.clip(max=1 - 1e-15)) - prices / k
        j = int(np.where(usable, gains, -np.inf).argmax())
        term, unit = list(pool.terms)[j], pool.rows[j] - taken @ pool.rows[j] @ taken
        unit /= np.sqrt(unit @ unit)
        taken, terms[term] = np.vstack([taken, unit]), prices[j]
        sizes = unit @ residuals
        residuals = residuals - taken.T @ (taken @ residuals)
        squares = np.square(residuals).sum(0) + rounding**2
        cost += prices[j] / k + np.log(sizes**2 + squares / free).mean() / 2
        dger(-1.0, unit, pool.rows @ unit, a=pool.rows.T, overwrite_a=1)
        pool.rows[j] = 0
        # A step of two follows a function that is even or odd.
        above = [tuple(sorted(term + step)) for i in range(d) for step in ((i,), (i, i))]
        pool.add([*above, *_below(term)], taken)
        near |= {t for t in above if all(lower in terms for lower in _below(t))}
        near = (near | set(_below(term))) - terms.keys()
    kept = list(terms)[: best[1]]
    return Terms(pool.counts(kept), sum(terms[term] for term in kept), best[2])


def _below(term: Term) -> list[Term]:
    """Its neighbours of one degree less, but for the constant."""
    return [t for t in dict.fromkeys(term[:j] + term[j + 1 :] for j in range(len(term))) if t]
