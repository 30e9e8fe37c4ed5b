"""The sphere's own kernels, against its uniform measure."""

from __future__ import annotations

import torch
from torch import Tensor

from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.rbf import radius_of, rbf
from pn_torch.embeddings.registry import plain_values, rule
from pn_torch.kernels import SphereRBFKernel, SphereSobolevKernel
from pn_torch.measures import UniformSphere
from pn_torch.measures.sphere import check_unit_vectors


def _check_points(pair: Pair) -> None:
    for points, other in ((pair.a, pair.b), (pair.b, pair.a)):
        if points.is_value and isinstance(other.measure, UniformSphere) and not pair.probe:
            check_unit_vectors(points.X, "X")


@rule(SphereSobolevKernel)
def _sobolev(kernel: SphereSobolevKernel, pair: Pair) -> Tensor:
    """The mean distance between concentric spheres is R + r^2 / 3R, so 4/3 for unit ones."""
    if not (pair.a.measure or pair.b.measure):
        return plain_values(kernel, pair)
    _check_points(pair)
    r, s = radius_of(pair.a), radius_of(pair.b).mT
    outer, inner = torch.maximum(r, s), torch.minimum(r, s)
    return 8 / 3 - outer - inner**2 / (3 * outer)


@rule(SphereRBFKernel)
def _smooth(kernel: SphereRBFKernel, pair: Pair) -> Tensor:
    _check_points(pair)
    return rbf(kernel.lengthscale, pair)
