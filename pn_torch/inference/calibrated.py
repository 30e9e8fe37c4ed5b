"""One output of a posterior as a Gaussian process, for design and for any linear functional.

A posterior knows its belief at points, and about integrals over all inputs. Any other integral
becomes a sum over an inner rule, and a derivative a central difference. An ordinary GP on the same
data, whose functionals are exact, is the control variate for their means.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Atom, Block, Evaluation, Functional, Term, block_shape
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.inference.errors import Belief
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.rules import Rule, inner_rule, stencil
from pn_torch.measures import Empirical, Measure, NoExactRule
from pn_torch.tensors import TINY, join, tensors_in

# The points for an integral over all inputs, how many they are chosen from, and for some inputs.
_WHOLE, _POOL, _PARTIAL = 1024, 8192, 128

# A variance needs fewer digits than a mean, and costs the square of its points. So along one of
# several inputs, so many neighbours count as one in it.
_MERGED = 2


class Calibrated(Process):
    """The Gaussian process with the mean and the covariance of ``posterior``'s ``output``.

    Args:
        posterior: The belief.
        output: Which of its outputs.
        nodes: The ``n x d`` nodes behind it.
        noise: The variance of a new value's noise, of length 1.
        plain: An ordinary GP's posterior on the same data, if the means of functionals matter.
        fineness: A factor on the number of points in each inner rule.
        quick: Whether variances of integrals along one of several inputs take fewer points.
    """

    num_outputs = 1
    _last_rule: tuple[Measure, tuple[int, ...], Rule] | None = None

    def __init__(
        self,
        posterior: Posterior,
        output: int,
        nodes: Tensor,
        noise: Tensor,
        plain: Process | None = None,
        fineness: int = 1,
        quick: bool = False,
    ) -> None:
        (self.posterior, self.output), self.nodes = posterior.holder(output), nodes
        self.plain, self.dim, self.noise, self.fineness = plain, posterior.dim, noise, fineness
        self.quick = quick

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, 1)
        moved = functional.device != self.nodes.device
        return _CalibratedMarginal(self, functional.to(self.nodes.device) if moved else functional)

    def rule(self, atom: Atom, measure: Measure, for_mean: bool = False) -> Rule:
        """The points that stand for an atom's measure, denser where the error is larger."""
        if atom.dims != tuple(range(self.dim)):
            rule = self._partial_rule(measure, atom.dims)
            on_line = measure.dim == 1 and not (rule.sampled or isinstance(measure, Empirical))
            return _merged(rule) if on_line and self.quick and not for_mean else rule
        whole, pool = self.fineness * _WHOLE, self.fineness * _POOL
        if isinstance(measure, Empirical) and len(measure.points) <= 2 * whole:
            return Rule(measure.points, measure.weights, False)
        rule = inner_rule(measure, self.nodes, pool if self.dim > 1 else whole, self._stddev)
        return rule.thinned(self._stddev(rule.points), 2 * whole // (1 + rule.sampled))

    def _partial_rule(self, measure: Measure, dims: tuple[int, ...]) -> Rule:
        if (last := self._last_rule) and last[0] is measure and last[1] == dims:
            return last[2]
        rule = inner_rule(measure, self.nodes[:, list(dims)], self.fineness * _PARTIAL)
        held = (*tensors_in(measure), rule.points)
        if not any(tensor.requires_grad or tensor.is_inference() for tensor in held):
            self._last_rule = measure, dims, rule
        return rule

    @torch.no_grad()
    def _stddev(self, X: Tensor) -> Tensor:
        stddev = self.posterior.predict(X).scale[:, self.output]
        return stddev if stddev.isfinite().all() else torch.ones_like(stddev)


def _merged(rule: Rule) -> Rule:
    """A rule on a line, with each group of neighbours at their centre of mass."""
    pairs = torch.stack([rule.weights, rule.weights * rule.points[:, 0]])
    pairs = torch.nn.functional.pad(pairs, (0, -len(rule.weights) % _MERGED))
    weights, moments = pairs.unflatten(-1, (-1, _MERGED)).sum(-1)
    return Rule((moments / weights).unsqueeze(-1), weights, False)


class _Whole:
    """An integral over all inputs, which the posterior computes better than a stencil would.

    Its covariances with other functionals are still a stencil's. So that they stay consistent with
    its own variance, the stencil is shrunk, or else a remainder that is independent of them joins.
    """

    def __init__(self, process: Calibrated, atom: Atom, belief: Belief) -> None:
        self.process, self.atom, self.belief = process, atom, belief
        self.mean, self.stddev = (t[process.output, 0] for t in (belief.mean, belief.stddev()))

    @classmethod
    def of(cls, process: Calibrated, atom: Atom) -> _Whole | None:
        whole = atom.dims == tuple(range(atom.dim)) and not any(atom.order) and atom.X.ndim == 2
        fixed = not any(tensor.requires_grad for tensor in tensors_in(atom.measure))
        belief = whole and fixed and atom.measure and process.posterior.integral(atom.measure)
        return cls(process, atom, belief) if belief else None

    @cached_property
    def rule(self) -> Rule:
        assert self.atom.measure is not None
        return self.process.rule(self.atom, self.atom.measure)

    @cached_property
    @torch.no_grad()
    def summed(self) -> Tensor:
        """The standard deviation of the rule's sum."""
        at, weights = self.process.posterior.at(self.rule.points), self.rule.weights
        return (weights @ at.covariance(at, self.process.output) @ weights).clamp_min(TINY).sqrt()

    def shrunk(self, _: Measure) -> Rule:
        factor = (self.stddev / self.summed).nan_to_num(1).clamp_max(1)
        return self.rule._replace(weights=factor * self.rule.weights)

    @property
    def remainder(self) -> Tensor:
        return (self.stddev.square() - self.summed.square()).relu().nan_to_num(0, 0).sqrt()


class _Stencil:
    """A block of ``n x k`` components, each a weighted sum of the values at its row's points.

    Attributes:
        points: ``[batch] x n x N x d``.
        weights: ``[batch] x n x k x N``.
    """

    def __init__(
        self, process: Calibrated, block: Block, wholes: dict[Atom, _Whole], for_mean: bool = False
    ) -> None:
        self.process = process
        #: Whether each component is the value at one point.
        self.is_plain = Functional([block]).is_values and block[0].output is None
        if self.is_plain:
            self.points = block[0].atom.X.unsqueeze(-2)
            self.weights = self.points.new_ones(*self.points.shape[:-1], 1)
            return
        shape, points, weights = block_shape(block, 1), [], []
        for term in block:
            atom = term.atom
            rule = (
                wholes[atom].shrunk
                if atom in wholes
                else partial(process.rule, atom, for_mean=for_mean)
            )
            own, factors = stencil(atom, process.nodes, rule)
            coefficient = torch.as_tensor(term.coefficient, dtype=own.dtype).to(own.device)
            points.append(own.expand(*shape[:-1], -1, -1))
            weights.append(coefficient.expand(shape).unsqueeze(-1) * factors)
        self.points, self.weights = torch.cat(points, -2), torch.cat(weights, -1)

    @cached_property
    def flat(self) -> Belief:
        """The posterior at all ``n N`` points together."""
        return self.process.posterior.at(self.points.flatten(-3, -2))

    def mean(self, alone: bool) -> Tensor:
        """``[batch] x n k``. It costs less ``alone``, if nothing else will be asked."""
        if not alone:
            return self.sum_each(self.flat.mean.select(-2, self.process.output))
        values = self.process.posterior.mean(self.points.flatten(end_dim=-2))
        return self.sum_each(
            values[:, self.process.output].view(self.points.shape[:-1]).flatten(-2)
        )

    def sum(self, values: Tensor) -> Tensor:
        """From ``[batch] x n N x F`` values at the points to ``[batch] x n k x F`` components."""
        if self.is_plain:
            return values
        values = values.unflatten(-2, self.points.shape[-3:-1])
        single = self.weights.shape[-1] == 1
        return (self.weights * values if single else self.weights @ values).flatten(-3, -2)

    def variances(self) -> Tensor:
        """``[batch] x n k``."""
        output = self.process.output
        if self.points.shape[-2] == 1:
            return self.sum_each(self.flat.stddev().select(-2, output)).square()
        if self.points.shape[-3] == 1:
            matrix = self.flat.covariance(self.flat, output).unsqueeze(-3)
        else:
            rows = self.process.posterior.at(self.points)
            matrix = rows.covariance(rows, output)
        return (self.weights @ matrix * self.weights).sum(-1).flatten(-2)

    def sum_each(self, values: Tensor) -> Tensor:
        """:meth:`sum` of ``[batch] x n N`` values."""
        return values if self.is_plain else self.sum(values.unsqueeze(-1)).squeeze(-1)

    def prior_variances(self) -> Tensor:
        """``[batch] x n k`` bounds on the variances before the data, for the scale of rounding."""
        output = self.process.output
        squares = torch.zeros_like(self.flat.mean.select(-2, output))
        for scale, error in zip(self.flat.scales.detach().select(-2, output), self.flat.errors):
            if error.marginal is not None:
                squares += scale.square() * error.marginal.prior_variance.detach().squeeze(-2)
        if self.is_plain:
            return squares + TINY
        roots = squares.sqrt().unflatten(-1, self.points.shape[-3:-1]).unsqueeze(-1)
        return (self.weights.detach().abs() @ roots).flatten(-3).square() + TINY


class _CalibratedMarginal(Marginal):
    process: Calibrated

    def __init__(self, process: Calibrated, functional: Functional) -> None:
        atoms = dict.fromkeys(term.atom for term in functional.terms())
        self.wholes = {atom: whole for atom in atoms if (whole := _Whole.of(process, atom))}
        others = [atom for atom in atoms if atom not in self.wholes]
        self.is_exact = all(atom.is_value for atom in others)
        #: Whether each component is a multiple of one whole integral, and so needs no stencil.
        self.is_whole = not others and all(len(block) == 1 for block in functional.blocks)
        methods = [whole.belief.method for whole in self.wholes.values()]
        least = Method.CLOSED_FORM if self.is_exact else Method.DISCRETIZED
        super().__init__(process, functional, max([least, *methods]))

    @cached_property
    def stencils(self) -> list[_Stencil]:
        return [_Stencil(self.process, block, self.wholes) for block in self.functional.blocks]

    @cached_property
    def _loadings(self) -> Tensor:
        """The ``[batch] x t x W`` coefficients of the components on the whole integrals."""
        like = self.process.nodes

        def one_hot(atom: Atom, _: Tensor) -> Tensor:
            return like.new_tensor([atom is other for other in self.wholes])

        return self.functional.apply(one_hot, 1)

    def _stacked(self, name: str) -> Tensor:
        return torch.stack([getattr(whole, name) for whole in self.wholes.values()])

    @cached_property
    def mean(self) -> Tensor:
        process = self.process
        if self.wholes:

            def without(term: Term) -> Term:
                node = Atom(process.nodes[:1], term.atom.order)
                zeroed = replace(term, atom=node, coefficient=0 * term.coefficient)
                return zeroed if term.atom in self.wholes else term

            rest = 0.0 if self.is_whole else process(self.functional.map(without)).mean
            return self._loadings @ self._stacked("mean") + rest
        if self.is_exact:
            return join([s.mean(alone=False) for s in self.stencils], -1, 1)
        stencils = [_Stencil(process, block, {}, for_mean=True) for block in self.functional.blocks]
        summed = join([s.mean(alone=True) for s in stencils], -1, 1)
        if (plain := self._plain) is None:
            return summed
        own = [
            s.sum_each(plain.process(Evaluation(s.points.flatten(-3, -2))).mean) for s in stencils
        ]
        return summed + plain.mean - join(own, -1, 1)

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
        return self.mean.new_zeros(*self.mean.shape, 0)

    @cached_property
    def prior_variance(self) -> Tensor:
        if self.is_whole:
            return self.cross(None)
        return join([stencil.prior_variances() for stencil in self.stencils], -1, 1)

    @property
    def weights(self) -> Tensor:
        known = [whole.belief.weights for whole in self.wholes.values()]
        if self.is_whole and all(own is not None for own in known):
            return self._loadings @ torch.stack([own[self.process.output] for own in known])  # type: ignore[index]
        return super().weights if self._plain is None else self._plain.weights

    @cached_property
    def sampling_error(self) -> Tensor:
        if self.is_exact or self._plain is None:
            return self.basis
        return self._plain.sampling_error

    def _remainders(self, other: _CalibratedMarginal) -> tuple[Tensor, Tensor]:
        """Two matrices whose product is the covariance of the whole integrals' remainders."""
        same = [[a.measure.matches(b.measure) for b in other.wholes] for a in self.wholes]  # type: ignore[union-attr, arg-type]
        left, right = (side._loadings * side._stacked("remainder") for side in (self, other))
        return left @ left.new_tensor(same), right

    @cached_property
    def _variances(self) -> Tensor:
        if self.is_whole:
            sizes = (self._loadings * self._stacked("stddev")).where(self._loadings != 0, 0.0)
            return sizes.square().sum(-1)
        summed = join([stencil.variances() for stencil in self.stencils], -1, 1)
        if not self.wholes:
            return summed
        unknown = ((self._loadings != 0) & self._stacked("stddev").isinf()).any(-1)
        return (summed + torch.mul(*self._remainders(self)).sum(-1)).where(~unknown, torch.inf)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self._variances
        if other is self and self.is_whole and len(self.wholes) == 1:
            root = (self._loadings * self._stacked("stddev")).nan_to_num(0, 0, 0)
            return (root @ root.mT).diagonal_scatter(self._variances, 0, -2, -1)
        assert isinstance(other, _CalibratedMarginal)

        def block(a: _Stencil, b: _Stencil) -> Tensor:
            return b.sum(a.sum(a.flat.covariance(b.flat, self.process.output)).mT).mT

        matrix = join([join([block(a, b) for b in other.stencils], -1) for a in self.stencils], -2)
        if not (self.wholes and other.wholes):
            return matrix
        left, right = self._remainders(other)
        return matrix + left @ right.mT
