"""A process averaged over noise that is added to its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Block, Functional, Term, block_shape
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.measures import Empirical
from pn_torch.tensors import join

# The shifted points whose means are computed at a time, and those whose covariances are.
_MEANS, _COVARIANCES = 2**15, 512


class Smoothed(Process):
    """g(x) = sum_j a_j f(x + w_j), for values and derivatives.

    Args:
        base: f.
        fine: The points w with their weights a, for the mean.
        coarse: Fewer of them, for covariances.
    """

    def __init__(self, base: Process, fine: Empirical, coarse: Empirical) -> None:
        self.base, self.fine, self.coarse = base, fine, coarse
        self.dim, self.num_outputs, self.noise = base.dim, base.num_outputs, base.noise

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, self.num_outputs)
        if functional.measures():
            raise ValueError("A model with perturb=True has values and derivatives, no integrals.")
        return _SmoothedMarginal(self, functional.to(self.noise.device), Method.DISCRETIZED)


class _Shifted:
    """The marginal of f at some ``rows`` of a block, each moved by every point of a ``rule``."""

    def __init__(self, process: Smoothed, block: Block, rule: Empirical, rows: slice) -> None:
        shape, self.weights = block_shape(block, process.num_outputs), rule.weights

        def repeated(values: Tensor) -> Tensor:
            return values.expand(shape)[..., rows, :].repeat_interleave(len(rule.points), -2)

        def shifted(term: Term) -> Term:
            X = term.atom.X.expand(*shape[:-1], -1)[..., rows, None, :] + rule.points
            factor = torch.as_tensor(term.coefficient, dtype=X.dtype, device=X.device)
            outputs = repeated(term.outputs(process.num_outputs))
            return Term(replace(term.atom, X=X.flatten(-3, -2)), outputs, repeated(factor))

        self.marginal = process.base(Functional([tuple(map(shifted, block))]))
        self.shape = len(range(shape[-2])[rows]), len(rule.points), shape[-1]

    def average(self, values: Tensor) -> Tensor:
        """From ``... x n N k`` values to ``... x n k``."""
        return (self.weights @ values.unflatten(-1, self.shape)).flatten(-2)

    def cross(self, other: _Shifted) -> Tensor:
        return self.average(other.average(self.marginal.cross(other.marginal)).mT).mT


class _SmoothedMarginal(Marginal):
    process: Smoothed

    def _by_rows(self, read: Callable[[_Shifted], Tensor], rule: Empirical, size: int) -> Tensor:
        process, step = self.process, max(size // len(rule.points), 1)
        parts = [
            read(_Shifted(process, block, rule, slice(start, start + step)))
            for block in self.functional.blocks
            for start in range(0, max(block_shape(block, process.num_outputs)[-2], 1), step)
        ]
        return join(parts, -1, 1)

    @cached_property
    def _blocks(self) -> list[_Shifted]:
        rule = self.process.coarse
        return [_Shifted(self.process, own, rule, slice(None)) for own in self.functional.blocks]

    @cached_property
    def mean(self) -> Tensor:
        return self._by_rows(lambda own: own.average(own.marginal.mean), self.process.fine, _MEANS)

    @cached_property
    def basis(self) -> Tensor:
        return join([own.average(own.marginal.basis.mT).mT for own in self._blocks], -2)

    @cached_property
    def prior_variance(self) -> Tensor:
        return join([own.average(own.marginal.prior_variance) for own in self._blocks], -1, 1)

    @cached_property
    def _variances(self) -> Tensor:
        return self._by_rows(
            lambda own: own.cross(own).diagonal(0, -2, -1), self.process.coarse, _COVARIANCES
        )

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self._variances
        assert isinstance(other, _SmoothedMarginal)
        return join([join([a.cross(b) for b in other._blocks], -1) for a in self._blocks], -2)
