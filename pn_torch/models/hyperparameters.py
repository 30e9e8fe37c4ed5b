"""Default kernels and noise models, in the user's units but free of their scale.

Positive parameters are stored as logarithms and have log-normal priors that are centred on the
data's own scales. Rescaling the problem then only shifts what the optimiser sees.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from gpytorch import Module
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.likelihoods.noise_models import MultitaskHomoskedasticNoise
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from pn_torch.embeddings import covariance
from pn_torch.functionals import Functional
from pn_torch.gp.means import PolynomialMean
from pn_torch.kernels import ProductMaternKernel
from pn_torch.tensors import EPS, TINY


def log_scale() -> Positive:
    """The constraint of a parameter that is stored as its logarithm."""
    return Positive(transform=torch.exp, inv_transform=torch.log)


def log_normal(name: str, median: Tensor, width: float) -> dict[str, Any]:
    """The keywords that put the parameter ``name`` on a log scale, with a log-normal prior."""
    prior = LogNormalPrior(median.log(), torch.full_like(median, width))
    return {f"{name}_prior": prior, f"{name}_constraint": log_scale()}


def input_spans(X: Tensor) -> Tensor:
    """The ``d`` ranges of ``[batch] x n x d`` inputs; 1 where there is none."""
    points = X.detach().flatten(end_dim=-2)
    spans = points.amax(0) - points.amin(0) if len(points) else points.new_zeros(X.shape[-1])
    return torch.where(spans > 0, spans, 1.0)


def output_variances(Y: Tensor) -> Tensor:
    """The ``m`` variances of ``[batch] x n x m`` values; else their mean squares; else 1."""
    values = Y.detach().flatten(end_dim=-2)
    variances = (values - values.mean(0)).square().mean(0)
    variances = torch.where(variances > 0, variances, values.square().mean(0))
    return torch.where(variances > 0, variances, 1.0)


def stationary_kernel(nu: float, lengthscale: Tensor) -> Kernel:
    """A product Matérn kernel (RBF for infinite ``nu``) that starts at its prior's median."""
    options = {"ard_num_dims": len(lengthscale), **log_normal("lengthscale", lengthscale, 1.5)}
    kernel = RBFKernel(**options) if math.isinf(nu) else ProductMaternKernel(nu, **options)
    kernel.to(lengthscale).lengthscale = lengthscale
    return kernel


def scaled(kernel: Kernel, variance: Tensor) -> ScaleKernel:
    """``kernel`` times an output scale that starts at ``variance``, with a wide prior."""
    result = ScaleKernel(kernel, **log_normal("outputscale", variance, 5.0)).to(variance)
    result.outputscale = variance
    return result


def default_kernel(X: Tensor, Y: Tensor) -> ScaleKernel:
    """A scaled product Matérn-5/2 kernel with one lengthscale per input."""
    lengthscale = input_spans(X) * math.sqrt(X.shape[-1]) / 2
    return scaled(stationary_kernel(2.5, lengthscale), output_variances(Y).mean())


def default_kernel_of(functional: Functional, values: Tensor, outputs: int) -> ScaleKernel | None:
    """As :func:`default_kernel`, for ``[batch] x t`` values of any functional.

    ``None`` if they show no scale, because the points coincide or the function may be constant.
    """
    atoms = [term.atom for term in functional.terms()]
    ends = [atom.at(atom.measure.bounds) if atom.measure else atom for atom in atoms]
    X = torch.cat([atom.X.detach().flatten(end_dim=-2) for atom in ends])
    kernel = default_kernel(X, X[:0]).base_kernel
    with torch.no_grad():
        stddev = covariance(kernel, functional, None, outputs).sqrt().clamp_min(TINY)
        ones = functional.apply(partial(PolynomialMean().basis, num_outputs=outputs), outputs)
        ones, values = ones / stddev.unsqueeze(-1), (values / stddev).unsqueeze(-1)
        variance = (values - ones @ (ones.pinverse() @ values)).square().mean()
    varies = variance > (16 * EPS) ** 2 * values.square().mean()
    return scaled(kernel, variance) if varies and (X[:1] != X).any() else None


class NoiseLikelihood(_GaussianLikelihoodBase):
    """The noise of a new observation of each of ``m`` outputs, without GPyTorch's floor.

    Args:
        variances: ``m`` variances, which may be 0; if ``learn``, the medians of their priors.
        learn: Whether they are parameters.
    """

    def __init__(self, variances: Tensor, learn: bool = False) -> None:
        noise_covar = Module()
        if learn:
            options = log_normal("noise", variances, 4.0)
            noise_covar = MultitaskHomoskedasticNoise(len(variances), **options).to(variances)
            noise_covar.noise = variances
        else:
            noise_covar.register_buffer("noise", variances.detach(), persistent=False)
        super().__init__(noise_covar)

    @property
    def noise(self) -> Tensor:
        """The ``m`` variances."""
        return self.noise_covar.noise
