"""What warped models share: to first order in the latent GP, they are Gaussian processes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Block, Evaluation, Functional
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.measures import Empirical, Measure
from pn_torch.measures.bijected import with_coordinates
from pn_torch.methods.evidence.importance import Particles, concentrate
from pn_torch.models.base import ProcessModel
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.tensors import ArrayLike, as_points, as_tensor, as_variances, join

# A sum has the more points the fewer nodes there are: at most this many of both multiplied.
_WORK, _LEAST, _MOST, _CHUNK = 2**23, 2**15, 2**17, 2048


class Linearization(NamedTuple):
    """The logarithm of the integral of exp(l(g)), to first order in the latent GP g.

    It is ``value`` plus the integral of g - E[g] against ``rule``, plus an independent error.

    Attributes:
        value: The estimate.
        rule: A signed measure: each point's share of the integral, times l' there.
        error: The variance of what g does not describe, such as the error of the points.
        particles: The points that were summed.
        shares: Their shares of the integral.
        level: The mean of l under those shares.
    """

    value: Tensor
    rule: Empirical
    error: Tensor
    particles: Particles
    shares: Tensor
    level: Tensor


class WarpedGP(ProcessModel):
    """The function f = offset + sign exp(log_scale + l(g)) of a latent GP g.

    Values and integrals of f are linearised around the posterior mean of g. That makes the model
    a Gaussian process, which ``integrate_model`` and every acquisition function can read.
    Integrals are sums over quasi-random points that crowd where f - offset is large. A model is
    fitted when it is built; build another for more data.

    Attributes:
        base: The ``FunctionalGP`` of g.
        train_X: ``n x d`` nodes.
        train_Y: ``n x 1`` values.
        log_values: Whether ``train_Y`` and every prediction are logarithms: of f at a point, and
            of the integral of f.
    """

    base: FunctionalGP
    train_X: Tensor
    train_Y: Tensor
    log_values: ClassVar[bool] = False
    offset, sign, log_scale = 0.0, 1.0, 0.0

    @abstractmethod
    def unwarp(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """l(g) and its derivative l'(g)."""

    def process(self) -> Process:
        """The linearised posterior."""
        return _Linearized(self)

    def at(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """l and l' at the latent mean, for ``[batch] x n x d`` points."""
        return self.unwarp(self.base.process()(Evaluation(X)).mean)

    def best_nodes(self) -> Tensor | None:
        """The nodes around which f is large, if it is peaked."""
        return None

    def log_possible(self, X: Tensor) -> Tensor | float:
        """The log probability that f is not zero, at ``[batch] x n x d`` points."""
        return 0.0

    def _particles(
        self, measure: Measure, log_f: Callable[[Tensor], Tensor], size: int, seed: int
    ) -> Particles:
        return concentrate(measure, log_f, size, seed, self.best_nodes())

    def unexplained(self, X: Tensor, log: Tensor) -> Tensor:
        """The standard deviation of what g says nothing about, at points where l is ``log``."""
        return torch.zeros_like(log)

    def _summand(self, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logarithms that :meth:`tangent` sums, their slopes, and what they may be instead."""
        logs, slopes = self.at(X)
        return logs, slopes, logs

    @torch.no_grad()
    def tangent(self, measure: Measure, seed: int = 0) -> Linearization:
        """The linearised logarithm of the integral of exp(l) against ``measure``."""

        def summands(X: Tensor) -> list[Tensor]:
            return [torch.cat(parts) for parts in zip(*map(self._summand, X.split(_CHUNK)))]

        def sizes(X: Tensor) -> Tensor:
            """The points serve the integral at its largest, and the rule."""
            logs, slopes, instead = summands(X)
            return torch.stack([instead, logs + slopes.abs().log()], dim=-1)

        size = min(max(_WORK >> (len(self.train_X) - 1).bit_length(), _LEAST), _MOST)
        particles = self._particles(with_coordinates(measure), sizes, size, seed)
        logs, slopes, instead = summands(particles.X)
        terms = logs + particles.log_weights
        value, shares = terms.logsumexp(0), terms.softmax(0)
        unexplored = (instead + particles.log_weights).logsumexp(0) - value
        rule, error = particles.coarse(shares * slopes), particles.error(shares) + unexplored**2
        return Linearization(value, rule, error, particles, shares, shares @ logs)


def latent_at(model: FunctionalGP, X: Tensor) -> tuple[Tensor, Tensor]:
    """The model's means and standard deviations at ``[batch] x n x d`` points."""
    marginal = model.process()(Evaluation(X))
    return marginal.mean, marginal.stddev


def as_scalar_data(
    X: ArrayLike, Y: ArrayLike, Yvar: ArrayLike
) -> tuple[Tensor, Tensor, Tensor | None]:
    """``n x d`` finite nodes, with one value and perhaps one variance for each."""
    X = as_points(X, "train_X").detach()
    Y = as_tensor(Y, "train_Y").detach().to(X.device)
    if X.ndim != 2 or not len(X) or Y.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            "A warped model takes n x d nodes and n values, with n > 0, but train_X has shape "
            f"{tuple(X.shape)} and train_Y {tuple(Y.shape)}."
        )
    Y = Y.reshape(-1, 1)
    return X, Y, None if Yvar is None else as_variances(Yvar, Y, "train_Yvar").detach()


class _Linearized(Process):
    def __init__(self, model: WarpedGP) -> None:
        self.model, self.base = model, model.base.process()
        self.dim, self.num_outputs, self.noise = self.base.dim, 1, torch.zeros_like(self.base.noise)

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, 1)
        functional = functional.to(self.noise.device)
        means, errors, blocks = zip(*map(self._linearize, functional.blocks))
        mean, error = (join(list(parts), -1, 1) for parts in (means, errors))
        return _LinearizedMarginal(self, functional, mean, error, self.base(Functional(blocks)))

    def _linearize(self, block: Block) -> tuple[Tensor, Tensor, Block]:
        """A block's means, the deviations of its own errors, and its share of g - E[g]."""
        model, term = self.model, block[0]
        atom, factor = term.atom, term.coefficient * torch.ones_like(term.atom.X[..., :1])
        whole = atom.is_value or atom.dims == tuple(range(self.dim))
        if len(block) > 1 or not whole or (model.log_values and (factor <= 0).any()):
            raise ValueError(
                f"{type(model).__name__} predicts values and integrals over all inputs, but no "
                "sums of them, derivatives, partial integrals or logarithms of negative multiples."
            )
        if atom.measure is None:
            log, slope = (part.unsqueeze(-1) for part in model.at(atom.X))
            error = torch.zeros_like(log)
        else:
            log, rule, variance, *_ = model.tangent(atom.measure)
            atom, slope, error = replace(atom, measure=rule), torch.ones_like(log), variance.sqrt()
        if model.log_values:
            mean, size = model.log_scale + log + factor.log(), torch.ones_like(factor)
        else:
            size = factor * model.sign * (model.log_scale + log).exp()
            mean = factor * model.offset + size
        linear = replace(term, atom=atom, coefficient=size * slope)
        return mean.flatten(-2), (size.abs() * error).flatten(-2), (linear,)


class _LinearizedMarginal(Marginal):
    def __init__(
        self,
        process: Process,
        functional: Functional,
        mean: Tensor,
        error: Tensor,
        latent: Marginal,
    ) -> None:
        integrates = any(term.atom.measure for term in functional.terms())
        super().__init__(process, functional, Method.DISCRETIZED if integrates else latent.method)
        self._mean, self._error, self.latent = mean, error, latent

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def basis(self) -> Tensor:
        return self.latent.basis

    @property
    def prior_variance(self) -> Tensor:
        return self.latent.prior_variance

    def cross(self, other: Marginal | None) -> Tensor:
        assert other is None or isinstance(other, _LinearizedMarginal)
        return self.latent.cross(other and other.latent)

    @property
    def weights(self) -> Tensor:
        raise ValueError("A warped model's estimate is not a weighted sum of the values.")

    @cached_property
    def sampling_error(self) -> Tensor:
        if self.method is Method.DISCRETIZED:
            return torch.diag_embed(self._error)
        return self._error.unsqueeze(-1)[..., :0]
