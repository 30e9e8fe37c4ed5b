"""The mean of values on blocks of a net or on shifted lattices, and its error.

Under a shift-invariant kernel with an unknown constant, the posterior mean of the integral on one
lattice is the plain average. Its error is the sum of the Fourier coefficients that the lattice
aliases to frequency 0, and the kernel says which other frequencies hold as little as that one. A
net aliases Walsh coefficients in the same way, and the means of its parts show their size.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from pn_torch.gp.solvers.circulant import eigenvalues
from pn_torch.kernels import ShiftInvariantKernel
from pn_torch.measures.lattice import bit_reversal, generator
from pn_torch.models.hyperparameters import log_scale
from pn_torch.optimize import minimize
from pn_torch.tensors import TINY

#: The kernel is fitted on sub-lattices of at most this size.
_FIT_SIZE = 2048
#: At most this many frequencies of each lattice set the kernel's scale.
_PEERS = 64
#: A block of a net is split into so many parts. If one Walsh coefficient makes up the error, all
#: parts share it with the probability 1 / _PARTS.
_PARTS = 16


@dataclass(frozen=True, eq=False)
class BlockRule:
    """An estimate of ``m`` means. Each error is a root R whose covariance is R^T R.

    Attributes:
        mean: ``m``.
        model_error: ``r x m``, a GP's posterior error.
        scatter: ``r' x m``, the error that the differences between blocks or their parts show.
        shares: ``B x m``, the weight of each block.
        blocks: The ``B`` blocks, as indices of nodes.
        kernel: The fitted kernel, on the unit cube before the periodising transform.
        likely: The ``m`` shares of :attr:`spread` that are a fair guess at the squared error, and
            so serve to choose between rules.
    """

    mean: Tensor
    model_error: Tensor
    scatter: Tensor
    shares: Tensor
    blocks: list[Tensor]
    kernel: ShiftInvariantKernel | None = None
    likely: Tensor | float = 1.0

    @property
    def spread(self) -> Tensor:
        """``m``, the sum of the two variances."""
        return self.model_error.square().sum(0) + self.scatter.square().sum(0)

    def weights(self, jacobian: Tensor) -> Tensor:
        """``n x m`` weights on the nodes."""
        weights = jacobian.new_zeros(len(jacobian), len(self.mean))
        for rows, share in zip(self.blocks, self.shares):
            weights[rows] = torch.outer(jacobian[rows] / jacobian[rows].sum(), share)
        return weights


def net_rule(Y: Tensor, blocks: list[Tensor]) -> BlockRule:
    """Average ``n x m`` values over the blocks of a scrambled net, largest first.

    Each block weighs as its size squared, which suits an error that falls as 1 / n. Its variance
    is that of independent parts, though their errors tend to cancel. How much they do at the next
    finer level is a noisy guide to the likely share, which is its square root.
    """

    def scatter_of(rows: Tensor, parts: int) -> Tensor:
        means = Y[rows].unflatten(0, (min(parts, len(rows)), -1)).mean(1)
        return (means - means.mean(0)) / math.sqrt(len(means) * (len(means) - 1))

    shares = Y.new_tensor([len(rows) for rows in blocks]).square()
    shares = (shares / shares.sum()).unsqueeze(-1).expand(-1, Y.shape[-1])
    mean = (shares * torch.stack([Y[rows].mean(0) for rows in blocks])).sum(0)
    scatter = torch.cat([share * scatter_of(rows, _PARTS) for share, rows in zip(shares, blocks)])
    coarse, fine = (scatter_of(blocks[0], k).square().sum(0) for k in (_PARTS, _PARTS**2))
    likely = (coarse / fine.clamp_min(TINY)).clamp(_PARTS**-2, 1).sqrt()
    return BlockRule(mean, Y[:0], scatter, shares, blocks, likely=likely)


def lattice_rule(Y: Tensor, jacobian: Tensor, lattices: list[Tensor], dim: int) -> BlockRule:
    """Average ``n x m`` values of order 1 over whole lattices in ``dim`` inputs, largest first."""
    means = torch.stack([jacobian[rows] @ Y[rows] / jacobian[rows].sum() for rows in lattices])
    periodic = [jacobian[rows, None] * (Y[rows] - mean) for rows, mean in zip(lattices, means)]
    size = min(len(lattices[0]), _FIT_SIZE)
    samples = [_coefficients(values[:size]) for values in periodic if len(values) >= size]
    kernel = fit_kernel(torch.stack(samples).abs().square().mean(0), dim)
    sizes = [len(rows) for rows in lattices]
    spectra = {n: _spectrum(kernel, n, dim) for n in set(sizes)}
    waves = [_coefficients(values) for values in periodic]
    errors = [_model_error(own, spectra[n]) for n, own in zip(sizes, waves)]

    # Lattices of one size weigh the same: one that has missed a peak must not look the best.
    variances, least = {}, Y.new_full((), TINY**0.5)
    for n in sorted(spectra, reverse=True):
        pooled = [_sublattice_variance(w, e, n) for w, e, k in zip(waves, errors, sizes) if k >= n]
        variances[n] = torch.maximum(torch.stack(pooled).mean(0), least / n)
        least = variances[n] * n
    shares = torch.stack([1 / variances[n] for n in sizes])
    shares[0] = shares[0].minimum(shares[1:].sum(0))  # or the others could not check it
    shares = shares / shares.sum(0)
    mean = (shares * means).sum(0)
    # Unbiased when the shares are inverse variances, and sound when they are not.
    scatter = shares * (means - mean) / (1 - shares).sqrt()
    model_error = torch.cat([share * error for share, error in zip(shares, errors)])
    return BlockRule(mean, model_error, scatter, shares, lattices, kernel)


def _coefficients(values: Tensor) -> Tensor:
    """``(n / 2 + 1) x m`` Fourier coefficients of values in the extensible order."""
    return torch.fft.rfft(values[bit_reversal(len(values), values.device)], dim=0, norm="forward")


def _offsets(n: int, dim: int, like: Tensor) -> Tensor:
    """The unshifted lattice in its natural order."""
    return torch.outer(torch.arange(n).to(like) / n, like.new_tensor(generator(dim))).frac_()


def _spectrum(kernel: Kernel, n: int, dim: int) -> Tensor:
    """The prior variance of each Fourier coefficient; at frequency 0, that of the rule's error."""
    offsets = _offsets(n, dim, kernel.weights)
    column = kernel.forward(offsets, offsets[:1], diag=True)
    return eigenvalues(column - 1) / n


def _model_error(waves: Tensor, spectrum: Tensor) -> Tensor:
    """A root of the posterior covariance, with the scale from the frequencies most like 0.

    The scale from all frequencies is that of the integrand's broad shape, which says little
    about the error. Frequency 0 is never taken to be quieter than all the others.
    """
    ratios = spectrum[0].maximum(spectrum[1:].min()) / spectrum[1:]
    count = min(_PEERS, len(ratios) // 8)
    peers = ratios.log().abs().topk(count, largest=False).indices
    scaled = waves[1:][peers] * (ratios[peers, None] / count).sqrt()
    return torch.cat([scaled.real, scaled.imag])


def _sublattice_variance(waves: Tensor, error: Tensor, n: int) -> Tensor:
    """The variance of a lattice of ``n`` points, which aliases the multiples of ``n`` to 0."""
    aliased = waves[n::n].abs().square()
    return error.square().sum(0) + 2 * aliased.sum(0) - aliased[-1:].sum(0)


def fit_kernel(power: Tensor, dim: int) -> ShiftInvariantKernel:
    """The order and the weights that are most probable, given squared Fourier coefficients.

    Each of the ``m`` columns of ``power`` has its own scale, which is profiled out. A fitted
    nugget takes up noise, and jumps that no order describes.
    """
    n, power = 2 * (len(power) - 1), power[1:] + TINY**0.5
    offsets = _offsets(n, dim, power)
    # Priors on the logarithms of the weights and of the nugget.
    median, width = power.new_tensor([[-2.0, 3.0]] * dim + [[-10.0, 8.0]]).mT

    def fit(order: int) -> tuple[float, ShiftInvariantKernel]:
        kernel = ShiftInvariantKernel(order, weights_constraint=log_scale(), ard_num_dims=dim)
        del kernel.raw_weights

        def loss(theta: Tensor) -> Tensor:
            kernel.raw_weights = theta[None, :-1]
            column = kernel.forward(offsets, offsets[:1], diag=True)
            spectrum = eigenvalues(column, theta[-1].exp() * (column[0] - 1))[1:]
            prior = ((theta - median) / width).square().sum() / n
            return spectrum.log().mean() + (spectrum.reciprocal() @ power).log().mean() + prior

        bounds = power.new_tensor([[-16.0, 6.0]] * dim + [[-36.0, 3.0]]).mT
        theta, value = minimize(loss, median, 30, bounds=tuple(bounds), tolerance=1e-3)
        kernel.raw_weights = torch.nn.Parameter(theta[None, :-1], False)
        return value, kernel

    return min(map(fit, (1, 2)), key=lambda pair: pair[0])[1]
