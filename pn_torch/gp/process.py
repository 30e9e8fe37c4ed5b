"""The interface between models and everything that reads them.

A :class:`Process` is a Gaussian belief about a function, with fixed hyperparameters. Calling it
on a functional gives that functional's :class:`Marginal`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pn_torch.embeddings import Method
from pn_torch.functionals import Functional
from pn_torch.gp.solvers.cholesky import check_size, cholesky
from pn_torch.measures import BATCHES, batch_error
from pn_torch.tensors import EPS, TINY

#: No variance is reported below this share of the prior variance: less is lost in rounding.
ROUNDING_FLOOR = 8 * EPS


class Process(ABC):
    """A Gaussian process, in the user's units.

    Attributes:
        dim: The number of inputs.
        num_outputs: The number of outputs, m.
        noise: ``[batch] x m``, the noise variance of a new observation.
    """

    dim: int
    num_outputs: int
    noise: Tensor

    @abstractmethod
    def __call__(self, functional: Functional) -> Marginal:
        """The distribution of ``functional``."""


class Marginal(ABC):
    """The Gaussian distribution of a functional's ``t`` components. Everything is computed lazily.

    Attributes:
        process: The process from which it comes.
        functional: The functional, discretised if there is no exact rule.
        method: How its embeddings are computed.
    """

    def __init__(self, process: Process, functional: Functional, method: Method) -> None:
        self.process, self.functional, self.method = process, functional, method

    @property
    @abstractmethod
    def mean(self) -> Tensor:
        """``[batch] x t``."""

    @property
    @abstractmethod
    def basis(self) -> Tensor:
        """``[batch] x t x p`` loadings on coefficients that still have a flat prior; p may be 0."""

    @property
    @abstractmethod
    def prior_variance(self) -> Tensor:
        """``[batch] x t`` variances before any data, to which rounding errors are relative."""

    @abstractmethod
    def cross(self, other: Marginal | None) -> Tensor:
        """The covariance with a marginal of the same process, ``[batch] x t x t'``.

        With ``None``, the ``[batch] x t`` variances. This is the bare algebra: it has no floor,
        and leaves out ``basis`` and ``sampling_error``.
        """

    @property
    def weights(self) -> Tensor:
        """``[batch] x t x N``: the derivative of the mean in the ``N`` observed values."""
        return self.mean.new_zeros(*self.mean.shape, 0)

    @property
    def noise(self) -> Tensor:
        """``[batch] x t`` noise variances, were the components to be observed."""
        noise, outputs = self.process.noise, self.functional.outputs(self.process.num_outputs)
        batch = np.broadcast_shapes(noise.shape[:-1], outputs.shape[:-1])
        return noise.expand(*batch, -1).gather(-1, outputs.expand(*batch, -1))

    @cached_property
    def sampling_error(self) -> Tensor:
        """A ``[batch] x t x r`` root of the error covariance of draws that stand for a measure."""
        if not any(measure.has_draws for measure in self.functional.measures()):
            return self.prior_variance.unsqueeze(-1)[..., :0]

        def mean_of(index: int) -> Tensor:
            return self.process(
                self.functional.with_measures(lambda a: a.measure.batch(index))
            ).mean

        return batch_error(torch.stack([mean_of(index) for index in range(BATCHES)], -1), -1)

    @cached_property
    def floored(self) -> Tensor:
        """The ``[batch] x t`` variances of :meth:`cross`, but none below rounding."""
        return torch.maximum(self.cross(None), ROUNDING_FLOOR * self.prior_variance)

    @cached_property
    def model_variance(self) -> Tensor:
        """``[batch] x t``, the process's own variance: infinite where an unknown mean is open."""
        if not (basis := self.basis).shape[-1] and basis.shape[:-1] == self.floored.shape:
            return self.floored
        return torch.where((basis != 0).any(-1), torch.inf, self.floored)

    @cached_property
    def variance(self) -> Tensor:
        """``[batch] x t``, with the error of any discretisation or draws."""
        variance = self.model_variance + self.sampling_error.square().sum(-1)
        return torch.broadcast_tensors(variance, self.mean)[0]

    @property
    def stddev(self) -> Tensor:
        """``[batch] x t``."""
        return self.variance.sqrt()

    @cached_property
    def covariance(self) -> Tensor:
        """``[batch] x t x t``, with :attr:`variance` on its diagonal."""
        t = self.mean.shape[-1]
        check_size(t)
        covariance = self.cross(self) + self.sampling_error @ self.sampling_error.mT
        diagonal = torch.eye(t, dtype=torch.bool, device=covariance.device)
        return torch.where(diagonal, self.variance.unsqueeze(-1), covariance)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """``sample_shape x [batch] x t`` differentiable draws."""
        check_proper(self.variance)
        root = cholesky(self.covariance, self.prior_variance)
        base = torch.randn(*sample_shape, *root.shape[:-1], dtype=root.dtype, device=root.device)
        return self.mean + torch.einsum("...ij,...j->...i", root, base)


class Updated(Marginal):
    """A marginal after observations, which keeps the prior variance of that ``before`` them."""

    def __init__(self, process: Process, before: Marginal, method: Method | None = None) -> None:
        super().__init__(process, before.functional, before.method if method is None else method)
        self.before = before

    @property
    def basis(self) -> Tensor:
        return self.before.basis

    @property
    def prior_variance(self) -> Tensor:
        return self.before.prior_variance


def whitener(marginal: Marginal) -> tuple[Tensor, Tensor]:
    """The eigenvectors of the covariance C, and B with B^T C B = I but for columns of zeros.

    Those columns are the directions in which rounding decides.
    """
    unit = marginal.prior_variance.clamp_min(TINY).sqrt().unsqueeze(-1)
    values, vectors = torch.linalg.eigh(marginal.cross(marginal) / unit.mT / unit)
    kept = values > (-4 * values[..., :1]).clamp_min(values.shape[-1] * ROUNDING_FLOOR)
    return vectors, vectors * values.where(kept, torch.inf).rsqrt().unsqueeze(-2) / unit


def check_proper(variance: Tensor) -> None:
    """Refuse to sample where the variance is infinite."""
    if variance.isinf().any():
        raise ValueError(
            "The variance is infinite, because the data do not determine the unknown mean or "
            "scale. Add observations, or give the model a mean_module such as ZeroMean()."
        )
