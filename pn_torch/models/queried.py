"""The general route: any model as a process, through its own posterior at points.

The process is the Gaussian one with that posterior's mean and covariance. An integral is a sum over
quasi-random points, whose error is in its variance.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import gpytorch
import numpy as np
import torch
from botorch.posteriors import GPyTorchPosterior
from botorch.settings import propagate_grads
from botorch.utils.transforms import is_ensemble
from gpytorch.likelihoods import _GaussianLikelihoodBase
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Atom, Functional, Term
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.gp.solvers.cholesky import check_size
from pn_torch.measures import BATCHES, Empirical, Measure, batch_error, discretize
from pn_torch.models.access import NOISE_ROWS, batch_shape_of
from pn_torch.models.moments import Moments, moments_of
from pn_torch.tensors import join

# Points for the mean and for the covariance of an integral over all inputs. A mean is cheap and
# needs many: its error is relative to the function's spread, not to what is unknown of it.
_WHOLE = 2**14, 1024

# The same for each integral over some inputs, of which an optimiser asks for thousands.
_PARTIAL = 1024, 64

# The most points in one question to the model, for means and for a side of a covariance.
_MEANS, _SIDE = 256, 512

# The most entries of a batch of covariances in one question.
_ENTRIES = 2**21


_ALL = slice(None)


class Queried(Process):
    """The posterior of ``model``, which must be in eval mode and is only ever asked about points.

    Args:
        model: A BoTorch model, or a GPyTorch one.
        points: ``n x d`` typical inputs, such as the data's. ``n`` may be 0 for a BoTorch model.
    """

    def __init__(self, model: Any, points: Tensor) -> None:
        self.model, self.dim, self.batch_shape = model, points.shape[-1], batch_shape_of(model)
        self._dtype = next((p.dtype for p in model.parameters()), torch.float64)
        self.num_outputs = (
            getattr(model, "num_outputs", None) or self._ask(points[:1]).mean.shape[-1]
        )
        self.noise = points.new_zeros(self.num_outputs)
        if len(points):
            self.noise = self.noise_at(points[:NOISE_ROWS]).mean(-2)

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, self.num_outputs)
        if any(any(term.atom.order) for term in functional.terms()):
            raise ValueError(
                f"{type(self.model).__name__} can only be read through its posterior at points, "
                "which gives values and integrals but no derivatives."
            )
        return _QueriedMarginal(self, functional.to(self.noise.device))

    def _ask(self, X: Tensor, noisy: bool = False) -> Moments:
        """The moments at ``[batch] x N x d`` points. The last batch dimension is an ensemble's."""
        model, X = self.model, X.to(self._dtype)
        X = X.squeeze(-3) if is_ensemble(model) and X.ndim > 2 else X
        exact = gpytorch.settings.fast_computations(False, False, False)
        # GPyTorch warns of floors that do not apply here, and of predictions at the data.
        with exact, propagate_grads(True), warnings.catch_warnings(action="ignore"):
            if not hasattr(model, "posterior"):
                posterior = GPyTorchPosterior(model.likelihood(model(X)) if noisy else model(X))
            elif noisy:
                posterior = model.posterior(X, observation_noise=True)
            else:
                posterior = model.posterior(X)
            moments = moments_of(posterior)
        if moments.mean.shape[-2] != X.shape[-2]:
            adds = any(getattr(part, "is_one_to_many", False) for part in model.modules())
            raise ValueError(
                f"{type(model).__name__} gives predictions of shape {tuple(moments.mean.shape)} "
                f"for {X.shape[-2]} points, but [batch] x {X.shape[-2]} x m are needed."
                + " Pass it without the input transform that adds points."
                * adds
            )
        return moments

    def _by_rows(self, read: Callable[[Tensor], Tensor], X: Tensor, size: int) -> Tensor:
        """``read``, from ``N x d`` points to ``[the model's batch] x N x r x c``, at any points."""
        values = torch.cat([read(part) for part in X.flatten(end_dim=-2).split(size)], -3).double()
        own, batch = values.shape[:-3], X.shape[:-2]
        values = values.reshape(own.numel(), batch.numel(), X.shape[-2], *values.shape[-2:])
        indices = (torch.arange(s.numel(), device=X.device).view(s) for s in (own, batch))
        return values[tuple(indices)]

    def mean_at(self, X: Tensor) -> Tensor:
        """``[batch] x N x m`` means."""
        return self._by_rows(lambda x: self._ask(x).mean.unsqueeze(-1), X, _MEANS).squeeze(-1)

    def noise_at(self, X: Tensor) -> Tensor:
        """``[batch] x N x m`` variances that a Gaussian likelihood adds; 0 for any other."""
        if not isinstance(getattr(self.model, "likelihood", None), _GaussianLikelihoodBase):
            return X.new_zeros(*X.shape[:-1], self.num_outputs)

        def added(x: Tensor) -> Tensor:
            noisy, plain = (self._ask(x, flag).covariance(_ALL, _ALL) for flag in (True, False))
            return (noisy - plain).diagonal(dim1=-2, dim2=-1).unflatten(-1, (len(x), -1, 1))

        return self._by_rows(added, X, _MEANS).squeeze(-1).clamp_min(0)

    def between(self, A: Tensor, B: Tensor) -> Tensor:
        """The ``[batch] x a m x b m`` covariance of ``[batch] x a`` and ``[batch] x b`` points."""
        m, (a, b) = self.num_outputs, (A.shape[-2], B.shape[-2])
        batch = np.broadcast_shapes(A.shape[:-2], B.shape[:-2])
        check_size(math.isqrt(a * b) * m, batch)
        if not a * b:
            return A.new_zeros(*batch, a * m, b * m)
        if A is B and a <= 2 * _SIDE:
            return self._batched(lambda X: self._ask(X).covariance(_ALL, _ALL), A).double()

        def tile(A: Tensor, B: Tensor) -> Tensor:
            rows, columns = slice(A.shape[-2] * m), slice(A.shape[-2] * m, None)
            return self._batched(lambda X: self._ask(X).covariance(rows, columns), join([A, B], -2))

        def strip(A: Tensor) -> Tensor:
            return torch.cat([tile(A, part) for part in B.split(_SIDE, -2)], -1)

        if B.ndim == 2:  # a batch of candidates meets one target, so it can be one long list
            full = self._by_rows(lambda x: strip(x).unflatten(-2, (-1, m)), A, _SIDE)
            return full.flatten(-3, -2)
        if A.ndim == 2:
            return self.between(B, A).mT
        return torch.cat([strip(part) for part in A.split(_SIDE, -2)], -2).double()

    def _batched(self, read: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
        """``read(X)``, a part of the first batch dimension at a time if that is not the model's."""
        if X.ndim - 2 <= len(self.batch_shape):
            return read(X)
        each = X.shape[1:-1].numel() * (X.shape[-2] + _MEANS) * self.num_outputs**2
        return torch.cat([read(part) for part in X.split(max(1, _ENTRIES // each))])


def _stand_in(atom: Any, for_mean: bool) -> Measure:
    """Points in place of the atom's measure: many with a known error, or a few even ones."""
    measure = atom.measure
    many, few = _WHOLE if len(atom.dims) == atom.dim else _PARTIAL
    if isinstance(measure, Empirical) and (for_mean or len(measure.points) <= 4 * few):
        return measure
    return discretize(measure, many) if for_mean else Empirical(measure.sample(few, 0, "sobol"))


def _points(atom: Atom) -> Tensor:
    return atom.at(atom.measure.points).X if isinstance(atom.measure, Empirical) else atom.X


def _summed(atom: Atom, values: Tensor, outputs: Tensor) -> Tensor:
    """``[batch] x n x k x F`` sums of ``[batch] x N x m x F`` values at the atom's points."""
    if isinstance(atom.measure, Empirical):
        weights = atom.measure.weights
        values = values.unflatten(-3, (atom.X.shape[-2], len(weights)))
        values = torch.einsum("...rmf,r->...mf", values, weights)
    index = outputs.unsqueeze(-1)
    size = max(index.ndim, values.ndim)
    return values[(None,) * (size - values.ndim)].take_along_dim(
        index[(None,) * (size - index.ndim)], -2
    )


class _QueriedMarginal(Marginal):
    process: Queried

    def __init__(self, process: Queried, functional: Functional) -> None:
        super().__init__(process, functional, Method.QUERIED)

    def _discrete(self, for_mean: bool) -> Functional:
        return self.functional.with_measures(lambda atom: _stand_in(atom, for_mean))

    @cached_property
    def _coarse(self) -> Functional:
        return self._discrete(for_mean=False)

    @cached_property
    def _means(self) -> Tensor:
        """``[batch] x t x (1 + BATCHES)``: the mean, and its value on each batch of the points."""

        def means(atom: Atom, outputs: Tensor) -> Tensor:
            values = self.process.mean_at(_points(atom)).unsqueeze(-1)
            measure: Any = atom.measure
            if measure is None or not measure.has_draws:
                return _summed(atom, values, outputs) * values.new_ones(1 + BATCHES)
            shares = measure.batch_factors().T
            return _summed(atom, values * shares.repeat(atom.X.shape[-2], 1).unsqueeze(-2), outputs)

        return self._discrete(for_mean=True).apply(means, self.process.num_outputs)

    @property
    def mean(self) -> Tensor:
        return self._means[..., 0]

    @cached_property
    def sampling_error(self) -> Tensor:
        if not self.functional.measures():
            return self.basis
        return batch_error(self._means[..., 1:], -1)

    @property
    def basis(self) -> Tensor:
        return self.process.noise.new_zeros(self.functional.size(self.process.num_outputs), 0)

    @property
    def weights(self) -> Tensor:
        raise ValueError("This model's estimate is not a weighted sum of the values.")

    @property
    def noise(self) -> Tensor:
        """It can depend on the point, as it does under a transform of the outcome."""
        term, *others = self.functional.terms()
        if others or not term.atom.is_value:
            return super().noise
        noise = self.process.noise_at(term.atom.X).unsqueeze(-1)
        return _summed(term.atom, noise, term.outputs(self.process.num_outputs)).flatten(-3)

    @cached_property
    def prior_variance(self) -> Tensor:
        """The model shows no prior, so rounding is taken as relative to the posterior."""
        parts = [self._variances(Functional([block])) for block in self._coarse.blocks]
        return join(parts, -1, 1).clamp_min(0)

    def _variances(self, block: Functional) -> Tensor:
        """The diagonal of a block's covariance, with its rows moved to a new batch dimension."""
        m = self.process.num_outputs
        depth = max(len(self.process.batch_shape) + 2, *(len(t.shape(m)) for t in block.terms()))

        def moved(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value[(None,) * (depth - value.ndim)].movedim(-2, 0).unsqueeze(-2)

        rows = block.map(
            lambda t: Term(
                replace(t.atom, X=moved(t.atom.X)), moved(t.output), moved(t.coefficient)
            )
        )
        return self._cross(rows, rows).diagonal(dim1=-2, dim2=-1).movedim(0, -2).flatten(-2)

    def _cross(self, f: Functional, g: Functional) -> Tensor:
        process, m = self.process, self.process.num_outputs

        def with_g(a: Atom, outputs: Tensor) -> Tensor:
            A = _points(a)

            def with_a(b: Atom, outputs: Tensor) -> Tensor:
                covariance = process.between(A if b is a else _points(b), A)
                return _summed(b, covariance.unflatten(-2, (-1, m)), outputs)

            return _summed(a, g.apply(with_a, m).mT.unflatten(-2, (A.shape[-2], m)), outputs)

        return f.apply(with_g, m)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self.prior_variance
        assert isinstance(other, _QueriedMarginal)
        return self._cross(self._coarse, other._coarse)
