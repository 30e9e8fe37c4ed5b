"""Where a likelihood is zero: a noise-free GP classifier."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.gp.classifier import of_signs
from pn_torch.gp.solvers.cholesky import cholesky
from pn_torch.methods.evidence.depth import Frame
from pn_torch.methods.evidence.kernel import PeakKernel

# The amplitudes of a PeakKernel for a flat, a curved and a ragged boundary.
_SHAPES = ((1, 0.03, 0.03, 0, 0.01), (1, 0.5, 0.5, 0.3, 0.1), (1, 0.5, 0.5, 1, 1))


def classify(Z: Tensor, possible: Tensor, frame: Frame) -> tuple[PeakKernel, Tensor, Tensor]:
    """A GP that is positive at the ``possible`` ones of ``n x d`` nodes and negative elsewhere.

    Returns:
        Its kernel, and noisy values that say as much as those signs, with their variances.
    """
    lengths, metric = Z.new_tensor([1.6, 1.3]), torch.eye(Z.shape[-1]).to(Z)
    kernels = [
        PeakKernel(frame.center, frame.whitening, Z.new_tensor(shape), lengths, metric)
        for shape in _SHAPES
    ]
    signs = 2 * possible.to(Z) - 1
    fits = [(kernel, *of_signs(kernel.forward(Z, Z), signs)) for kernel in kernels]
    kernel, values, noise, _ = max(fits, key=lambda fit: fit[-1])
    return kernel, *_with_fixed_scale(kernel.forward(Z, Z), values, noise)


def _with_fixed_scale(covariance: Tensor, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The sites, with the GP held at its mean at the node whose sign is surest.

    Signs say nothing of a factor on g, and no sign depends on it. Under a Gaussian approximation
    that factor can be negative, which would leave every sign uncertain, however far from the edge.
    """
    gain = torch.cholesky_solve(covariance, cholesky(covariance, noise=noise)).mT
    mean, variance = gain @ values, gain.diagonal() * noise
    surest = torch.arange(len(mean), device=mean.device) == (mean.square() / variance).argmax()
    return values.where(~surest, mean), noise * ~surest
