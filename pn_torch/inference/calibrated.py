"""One output of a posterior as a Gaussian process, for design and for any linear functional.

A posterior knows its mean and its covariance at points. So an integral becomes a sum over an inner
rule, and a derivative a central difference. An ordinary GP on the same data, whose functionals are
exact, is the control variate for the mean.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Atom, Block, Evaluation, Functional, block_shape
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.inference.posterior import Pointwise, Posterior
from pn_torch.inference.rules import Rule, inner_rule
from pn_torch.measures import Empirical, Measure, NoExactRule
from pn_torch.tensors import TINY, join, sum_of, tensors_in

# The points for an integral over all inputs, how many they are chosen from, and for some inputs.
_WHOLE, _POOL, _PARTIAL = 1024, 8192, 128

# The step of a central difference, as a share of the nodes' range. The rough part of the error has
# no derivative, so this is also the scale on which its slope is measured.
_STEP = 5e-3


class KnownIntegral(NamedTuple):
    """An integral that the fit has already computed, more exactly than an inner rule would."""

    measure: Measure
    mean: Tensor
    variance: Tensor
    weights: Tensor
    method: Method


class Calibrated(Process):
    """The Gaussian process with the mean and the covariance of ``posterior``'s ``output``.

    Args:
        posterior: The belief.
        output: Which of its outputs.
        nodes: The ``n x d`` nodes behind it.
        noise: The variance of a new value's noise, of length 1.
        plain: An ordinary GP's posterior on the same data, if the means of functionals matter.
        known: The integral against one probability measure.
        fineness: A factor on the number of points in each inner rule.
    """

    num_outputs = 1

    def __init__(
        self,
        posterior: Posterior,
        output: int,
        nodes: Tensor,
        noise: Tensor,
        plain: Process | None = None,
        known: KnownIntegral | None = None,
        fineness: int = 1,
    ) -> None:
        self.fineness = fineness
        self.posterior, self.output, self.nodes = posterior, output, nodes
        self.plain, self.known, self.dim, self.noise = plain, known, posterior.dim, noise

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, 1)
        return _CalibratedMarginal(self, functional.to(self.nodes.device))

    def rule(self, atom: Atom) -> Rule:
        """The points that stand for an atom's measure, denser where the error is larger."""
        measure = atom.measure
        assert measure is not None
        if atom.dims != tuple(range(self.dim)):
            return inner_rule(measure, self.nodes[:, list(atom.dims)], self.fineness * _PARTIAL)
        whole, pool = self.fineness * _WHOLE, self.fineness * _POOL
        if isinstance(measure, Empirical) and len(measure.points) <= 2 * whole:
            return Rule(measure.points, measure.weights, False)
        rule = inner_rule(measure, self.nodes, pool if self.dim > 1 else whole, self._stddev)
        return rule.thinned(self._stddev(rule.points), 2 * whole // (1 + rule.sampled))

    @torch.no_grad()
    def _stddev(self, X: Tensor) -> Tensor:
        stddev = self.posterior.predict(X).scale[:, self.output]
        return stddev if stddev.isfinite().all() else torch.ones_like(stddev)


class _Stencil:
    """A block of ``n x k`` components, each a weighted sum of the values at its row's points.

    Attributes:
        points: ``[batch] x n x N x d``.
        weights: ``[batch] x n x k x N``.
    """

    def __init__(self, process: Calibrated, block: Block) -> None:
        self.process, shape = process, block_shape(block, 1)
        points, weights = [], []
        for term in block:
            own, factors = self._atom(term.atom)
            coefficient = torch.as_tensor(term.coefficient, dtype=own.dtype).to(own.device)
            points.append(own.expand(*shape[:-1], -1, -1))
            weights.append(coefficient.expand(shape).unsqueeze(-1) * factors)
        self.points, self.weights = torch.cat(points, -2), torch.cat(weights, -1)

    def _atom(self, atom: Atom) -> tuple[Tensor, Tensor]:
        """``[batch] x n x N x d`` points and ``N`` weights."""
        X, weights = atom.X.unsqueeze(-2), atom.X.new_ones(1)
        if atom.measure is not None:
            rule = self.process.rule(atom)
            X, weights = atom.at(rule.points).X.unflatten(-2, (-1, len(rule.points))), rule.weights
        for i, order in enumerate(atom.order):
            for _ in range(order):
                lower, upper = self.process.nodes[:, i].aminmax()
                step = torch.zeros_like(self.process.nodes[0])
                step[i] = _STEP * (upper - lower if upper > lower else 1.0)
                X = torch.cat([X + step, X - step], -2)
                weights = torch.cat([weights, -weights]) / (2 * step[i])
        return X, weights

    @cached_property
    def flat(self) -> Pointwise:
        """The posterior at all ``n N`` points together."""
        return self.process.posterior.at(self.points.flatten(-3, -2))

    def sum(self, values: Tensor) -> Tensor:
        """From ``[batch] x n N x F`` values at the points to ``[batch] x n k x F`` components."""
        values = values.unflatten(-2, self.points.shape[-3:-1])
        single = self.weights.shape[-1] == 1
        return (self.weights * values if single else self.weights @ values).flatten(-3, -2)

    def variances(self) -> Tensor:
        """``[batch] x n k``."""
        output = self.process.output
        if self.points.shape[-2] == 1:
            stddev = self.flat.stddev()[..., output, :, None]
            return self.sum(stddev)[..., 0].square()
        rows = self.process.posterior.at(self.points)
        return (self.weights @ rows.covariance(rows, output) * self.weights).sum(-1).flatten(-2)

    def prior_variances(self) -> Tensor:
        """``[batch] x n k`` bounds on the variances before the data, for the scale of rounding."""
        errors = [e for e in self.flat.errors if e.marginal is not None]
        output = self.process.output
        squares = sum_of(
            e.scale[..., output, :].square() * e.marginal.prior_variance[..., 0, :]  # type: ignore[union-attr]
            for e in errors
        )
        roots = squares.detach().sqrt().unflatten(-1, self.points.shape[-3:-1]).unsqueeze(-1)
        return (self.weights.detach().abs() @ roots).flatten(-3).square() + TINY


class _CalibratedMarginal(Marginal):
    process: Calibrated

    def __init__(self, process: Calibrated, functional: Functional) -> None:
        terms = list(functional.terms())
        self.is_values = all(term.atom.is_value for term in terms)
        #: The factor on the integral that the fit knows, if the functional is just that.
        self.multiple: Tensor | None = None
        known, atom = process.known, terms[0].atom
        if known and functional.size() == len(terms) == 1 and _is_integral(atom, known.measure):
            self.multiple = (terms[0].coefficient * known.mean.new_ones(1, 1)).flatten(-2)
        method = Method.CLOSED_FORM if self.is_values else Method.DISCRETIZED
        super().__init__(process, functional, known.method if known and self.is_known else method)

    @property
    def is_known(self) -> bool:
        return self.multiple is not None

    @cached_property
    def stencils(self) -> list[_Stencil]:
        return [_Stencil(self.process, block) for block in self.functional.blocks]

    def _sum(self, values: list[Tensor]) -> Tensor:
        parts = [s.sum(value.unsqueeze(-1))[..., 0] for s, value in zip(self.stencils, values)]
        return join(parts, -1, 1)

    @cached_property
    def mean(self) -> Tensor:
        process = self.process
        if process.known and self.multiple is not None:
            return self.multiple * process.known.mean
        summed = self._sum([s.flat.mean[..., process.output, :] for s in self.stencils])
        if self._plain is None or self.is_values:
            return summed
        plain = [
            self._plain.process(Evaluation(s.points.flatten(-3, -2))).mean for s in self.stencils
        ]
        return summed + self._plain.mean - self._sum(plain)

    @cached_property
    def _plain(self) -> Marginal | None:
        """The ordinary GP's marginal, if it has a rule for the functional."""
        with suppress(NoExactRule):
            if (plain := self.process.plain) and (marginal := plain(self.functional)).mean.numel():
                # On a line, the inner rule is finer than any discretisation.
                return (
                    None if marginal.method is Method.DISCRETIZED and plain.dim == 1 else marginal
                )
        return None

    @property
    def basis(self) -> Tensor:
        return self.mean.unsqueeze(-1)[..., :0]

    @cached_property
    def prior_variance(self) -> Tensor:
        if self.is_known:
            return self.cross(None)
        return join([stencil.prior_variances() for stencil in self.stencils], -1, 1)

    @property
    def weights(self) -> Tensor:
        if self.process.known and self.multiple is not None:
            return self.multiple.unsqueeze(-1) * self.process.known.weights
        return super().weights if self._plain is None else self._plain.weights

    @cached_property
    def sampling_error(self) -> Tensor:
        if self.is_values or self.is_known or self._plain is None:
            return self.mean.unsqueeze(-1)[..., :0]
        return self._plain.sampling_error

    @cached_property
    def _summed_variances(self) -> Tensor:
        return join([stencil.variances() for stencil in self.stencils], -1, 1)

    @cached_property
    def _shrinkage(self) -> Tensor:
        """``t x 1`` factors, so that no covariance exceeds what the known variance allows."""
        if not self.is_known:
            return self.process.nodes.new_ones(1, 1)
        ratio = self.cross(None) / self._summed_variances.clamp_min(TINY)
        return ratio.clamp_max(1).sqrt().unsqueeze(-1)

    def cross(self, other: Marginal | None) -> Tensor:
        if self.process.known and self.multiple is not None and other in (None, self):
            variance = self.multiple.square() * self.process.known.variance
            return variance if other is None else variance.unsqueeze(-1)
        if other is None:
            return self._summed_variances
        assert isinstance(other, _CalibratedMarginal)

        def block(a: _Stencil, b: _Stencil) -> Tensor:
            return b.sum(a.sum(a.flat.covariance(b.flat, self.process.output)).mT).mT

        rows = [join([block(a, b) for b in other.stencils], -1) for a in self.stencils]
        return self._shrinkage * join(rows, -2) * other._shrinkage.mT


def _is_integral(atom: Atom, measure: Measure) -> bool:
    whole = atom.dims == tuple(range(atom.dim)) and not any(atom.order) and atom.X.ndim == 2
    fixed = not any(tensor.requires_grad for tensor in tensors_in(atom.measure))
    return whole and fixed and atom.measure is not None and measure.matches(atom.measure)
