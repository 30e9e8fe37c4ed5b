"""The process that a kernel and a mean define."""

from __future__ import annotations

from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from pn_torch import embeddings
from pn_torch.functionals import Functional
from pn_torch.gp.means import UnknownMean, known_mean
from pn_torch.gp.process import Marginal, Process
from pn_torch.measures import NoExactRule


class Prior(Process):
    """GP(mean, kernel) on R^dim, with the ``[batch] x m`` observation ``noise``."""

    def __init__(self, kernel: Kernel, mean: Mean, dim: int, noise: Tensor) -> None:
        self.kernel, self.mean, self.dim, self.noise = kernel, mean, dim, noise
        self.num_outputs = noise.shape[-1]

    def __call__(self, functional: Functional) -> PriorMarginal:
        check_functional(functional, self.dim, self.num_outputs)
        if functional.device != self.noise.device:
            functional = functional.to(self.noise.device)
        try:
            return PriorMarginal(self, *embeddings.make_exact(self.kernel, functional))
        except NoExactRule:  # the mean has none
            discrete = embeddings.discretized(functional)
            return PriorMarginal(self, discrete, embeddings.Method.DISCRETIZED)


def check_functional(functional: Functional, dim: int, num_outputs: int) -> None:
    """Refuse a functional of a function with other inputs or more outputs."""
    if functional.dim != dim:
        raise ValueError(
            f"The dimensions differ: the model has {dim} inputs, but the points or the measure "
            f"have {functional.dim}."
        )
    for term in functional.terms():
        term.shape(num_outputs)  # refuses a gradient that does not name its outputs
        if term.output is not None and (term.output >= num_outputs).any():
            raise ValueError(
                f"Output {int(term.output.max())} does not exist: the model has {num_outputs}."
            )


class PriorMarginal(Marginal):
    """A functional under a :class:`Prior`."""

    process: Prior

    def __init__(self, prior: Prior, functional: Functional, method: embeddings.Method) -> None:
        super().__init__(prior, functional, method)
        mean, m = prior.mean, prior.num_outputs
        self._mean = functional.apply(lambda a, i: known_mean(mean, a, i).unsqueeze(-1), m)
        if isinstance(mean, UnknownMean):
            self._basis = functional.apply(lambda atom, i: mean.basis(atom, i, m), m)
        else:
            self._basis = torch.zeros_like(self._mean[..., :0])

    @property
    def mean(self) -> Tensor:
        return self._mean.squeeze(-1)

    @property
    def basis(self) -> Tensor:
        return self._basis

    def _covariance(self, other: Functional | None) -> Tensor:
        prior = self.process
        return embeddings.covariance(prior.kernel, self.functional, other, prior.num_outputs)

    @cached_property
    def prior_variance(self) -> Tensor:
        return self._covariance(None)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self.prior_variance
        if other is self and self.mean.shape[-1] == 1:
            return self.prior_variance.unsqueeze(-1)  # a double integral can be costly
        covariance = self._covariance(other.functional)
        if other is self:
            vars(self).setdefault("prior_variance", covariance.diagonal(dim1=-2, dim2=-1).clone())
        return covariance
