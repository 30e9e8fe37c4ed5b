"""Where a likelihood is zero: a noise-free GP classifier."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.gp.classifier import Sites, propagate
from pn_torch.gp.solvers.cholesky import cholesky
from pn_torch.methods.evidence.depth import Frame
from pn_torch.methods.evidence.kernel import PeakKernel

# The amplitudes of a PeakKernel for a flat, a curved and a ragged boundary.
_SHAPES = ((1, 0.03, 0.03, 0, 0.01), (1, 0.5, 0.5, 0.3, 0.1), (1, 0.5, 0.5, 1, 1))


def classify(Z: Tensor, possible: Tensor, frame: Frame) -> tuple[PeakKernel, Sites]:
    """A GP that is positive at the ``possible`` ones of ``n x d`` nodes and negative elsewhere."""
    lengths, metric = Z.new_tensor([1.6, 1.3]), torch.eye(Z.shape[-1]).to(Z)
    kernels = [
        PeakKernel(frame.center, frame.whitening, Z.new_tensor(shape), lengths, metric)
        for shape in _SHAPES
    ]
    signs = 2 * possible.to(Z) - 1
    fits = [(kernel, propagate(kernel.forward(Z, Z), signs)) for kernel in kernels]
    kernel, sites = max(fits, key=lambda pair: pair[1].score)
    return kernel, _with_fixed_scale(kernel.forward(Z, Z), sites)


def _with_fixed_scale(covariance: Tensor, sites: Sites) -> Sites:
    """``sites``, with the GP held at its mean at the node whose sign is surest.

    Signs say nothing of a factor on g, and no sign depends on it. Under a Gaussian approximation
    that factor can be negative, which would leave every sign uncertain, however far from the edge.
    """
    gain = torch.cholesky_solve(covariance, cholesky(covariance, noise=sites.noise)).mT
    mean, variance = gain @ sites.values, gain.diagonal() * sites.noise
    surest = torch.arange(len(mean), device=mean.device) == (mean.square() / variance).argmax()
    noise = sites.noise * ~surest
    return sites._replace(values=sites.values.where(~surest, mean), noise=noise)
