"""Our kernels in the hands of GPyTorch and BoTorch."""

import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch import ExactMarginalLogLikelihood
from gpytorch import kernels as gk

import pn_torch as pn
from pn_torch.kernels import (
    BrownianKernel,
    ProductMaternKernel,
    SphereRBFKernel,
    SphereSobolevKernel,
)


@pytest.mark.parametrize(
    "kernel", [BrownianKernel(), ProductMaternKernel(1.5), SphereSobolevKernel(), SphereRBFKernel()]
)
def test_our_kernels_are_ordinary_kernels(kernel):
    X = pn.UniformSphere().sample(12, seed=0).abs()
    model = SingleTaskGP(X, X[:, :1], covar_module=gk.ScaleKernel(kernel))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    torch.testing.assert_close(model.posterior(X).mean, X[:, :1], atol=0.1, rtol=0)
    batch = torch.stack([X, X.flip(0)])
    torch.testing.assert_close(
        kernel(batch, diag=True), kernel(batch).to_dense().diagonal(dim1=-2, dim2=-1)
    )
    assert torch.linalg.eigvalsh(kernel(X).to_dense())[0] > 0
