"""Draws of whole functions from any process, for BoTorch's pathwise sampling.

Importing this registers them with ``draw_matheron_paths``, and so with Thompson sampling.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from botorch.sampling.pathwise.paths import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from pn_torch.functionals import Evaluation
from pn_torch.gp.process import ROUNDING_FLOOR, Marginal, check_proper, whitener
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky
from pn_torch.measures import Uniform
from pn_torch.models.base import ProcessModel
from pn_torch.models.inputs import transform_of, transformed
from pn_torch.tensors import TINY, as_points

# A draw is exact at this many points, or at fewer if they rest on more than `_VALUES` values.
_ANCHORS, _VALUES = 256, 3072

# Random Fourier features of what the anchors leave open, and points that measure its lengthscales.
_FEATURES, _PROBES = 256, 16

# Less than this share of the prior variance, what is left open may be nothing but rounding.
_ROUNDING = 1e-9


class ProcessPaths(SamplePath):
    """Fixed, differentiable functions that are draws from a model's posterior.

    A draw is exact at quasi-random anchors in the box of the data, and its conditional mean carries
    it to other points. What the anchors leave open there is a stationary field of random Fourier
    features, scaled to the variance that is missing. So every point has its exact mean and
    variance. This needs no spectrum of a kernel, and holds for any process.
    """

    def __init__(self, model: ProcessModel, sample_shape: torch.Size) -> None:
        super().__init__()
        self.center, self.observe = model.process(), model.observe
        self._read_points, self._transform = model._read_points, transform_of(model)
        self.process, summed = model.for_draws()
        self._is_coarse = summed > 1
        self.is_ensemble, self.ensemble_as_batch = model._is_ensemble, False
        m, (lower, upper) = self.process.num_outputs, model.region()
        widths = torch.where(upper > lower, upper - lower, 1.0)
        unit = Uniform(torch.zeros_like(lower), torch.ones_like(upper))
        count = max(min(_ANCHORS, _VALUES // (m * summed)), 2)
        with torch.no_grad():
            self.anchors = self.process(Evaluation(lower + widths * unit.sample(count, 0, "sobol")))
            check_proper(self.anchors.model_variance)
            self.whitener = whitener(self.anchors)[1]
            step = widths / count ** (1 / len(lower)) / 4
            probes = lower + (widths - step) * unit.sample(_PROBES, 1, "sobol")
            probes = probes.view(_PROBES, *[1] * len(model.batch_shape), 1, -1)
            lengthscales, mixing = self._lengthscales(probes, step, widths), self._mixing(probes)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=lower.dtype, device=lower.device)

        draws = (*sample_shape, *model.batch_shape)
        self.weights = normal(*draws, self.whitener.shape[-1], 1)
        self.frequencies = normal(len(lower), _FEATURES // 2) / lengthscales.unsqueeze(-1)
        self.amplitudes = normal(*draws, _FEATURES, m) @ mixing / math.sqrt(_FEATURES // 2)

    def _loadings(self, marginal: Marginal) -> Tensor:
        return marginal.cross(self.anchors) @ self.whitener

    def _rest(self, values: Evaluation) -> tuple[Tensor, Tensor]:
        """The covariance that the anchors leave open, and its rounding, averaged over the batch."""
        marginal = self.process(values)
        loadings = self._loadings(marginal)
        rest = (marginal.cross(marginal) - loadings @ loadings.mT).flatten(end_dim=-3).mean(0)
        return rest, _ROUNDING * marginal.prior_variance.flatten(end_dim=-2).mean(0) + TINY

    def _mixing(self, probes: Tensor) -> Tensor:
        """An ``m x m`` root of the correlation of the outputs in what is left open."""
        rest, least = self._rest(Evaluation(probes))
        root = cholesky(rest, least, noise=least, tries=MAX_TRIES)
        return (root / root.norm(dim=-1, keepdim=True)).mT

    def _lengthscales(self, probes: Tensor, step: Tensor, widths: Tensor) -> Tensor:
        """The ``d`` lengthscales of an RBF kernel that changes over ``step`` as the rest does."""
        rest, least = self._rest(Evaluation(probes + torch.cat([0 * step[None], step.diag()]), 0))
        variances = rest.diagonal()
        change = (variances[0] + variances[1:] - 2 * rest[0, 1:]).clamp_min(0)
        # If only rounding is left, the field matters outside the box alone, and should be smooth.
        least = least.mean()
        slopes = (change / step**2 + least * (4 / widths) ** 2) / (variances.mean().abs() + least)
        return slopes.rsqrt()

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.ensemble_as_batch = ensemble_as_batch

    def forward(self, X: Tensor, **kwargs: Any) -> Tensor:
        """The draws at ``[batch] x n x d`` points, whose batch broadcasts with theirs.

        As for BoTorch's own paths, that is ``[batch] x n``, and ``[batch] x m x n`` for several
        outputs, for which the points may have a last batch dimension of 1.
        """
        X = transformed(self._transform, as_points(self._read_points(X)))
        several = self.process.num_outputs > 1
        X = X.squeeze(-3) if several and X.ndim > 2 else X
        X = X.unsqueeze(-3) if self.is_ensemble and not self.ensemble_as_batch else X
        marginal = self.process(functional := self.observe(X))
        loadings, exact = self._loadings(marginal), self.center(functional)
        missing = (exact if self._is_coarse else marginal).cross(None) - loadings.square().sum(-1)
        missing = torch.maximum(missing, ROUNDING_FLOOR * marginal.prior_variance + TINY)
        phases = next(functional.terms()).atom.X @ self.frequencies
        field = _times(torch.cat([phases.cos(), phases.sin()], -1), self.amplitudes)
        shape = X.shape[-2], -1
        carried = (exact.mean + _times(loadings, self.weights).squeeze(-1)).unflatten(-1, shape)
        values = carried + missing.sqrt().unflatten(-1, shape) * field[..., : carried.shape[-1]]
        return values.mT if several else values.squeeze(-1)


def _times(features: Tensor, weights: Tensor) -> Tensor:
    """``features @ weights``, without a copy of the features for each draw."""
    return torch.einsum("...nf,...fm->...nm", features, weights)


@DrawMatheronPaths.register(ProcessModel)
def _draw(model: ProcessModel, *, sample_shape: torch.Size, **unused: Any) -> ProcessPaths:
    return ProcessPaths(model, sample_shape)
