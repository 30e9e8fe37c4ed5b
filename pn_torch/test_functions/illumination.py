"""The light that a glossy surface reflects from an environment map."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pn_torch.kernels import FeatureTaskKernel, SphereRBFKernel
from pn_torch.measures import UniformSphere
from pn_torch.tensors import ArrayLike, as_count, as_tensor, check_finite


def _directions(polar: Tensor, azimuth: Tensor) -> Tensor:
    parts = polar.sin() * azimuth.cos(), polar.sin() * azimuth.sin(), polar.cos()
    return torch.stack(torch.broadcast_tensors(*parts), -1)


def _grid(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The centres of an equirectangular grid, and each cell's share of the sphere."""
    edges = torch.linspace(0, math.pi, rows + 1, dtype=torch.float64).unsqueeze(-1)
    azimuth = (torch.arange(columns).to(edges) + 0.5) * 2 * math.pi / columns
    areas = -edges.cos().diff(dim=0) / (2 * columns)
    return _directions((edges[1:] + edges[:-1]) / 2, azimuth), areas.expand(rows, columns)


def procedural_sky() -> Tensor:
    """A ``128 x 256 x 3`` map: a cloudy sky, green ground, and a low sun at azimuth 180°."""
    directions = _grid(128, 256)[0]
    (x, y, z), color = directions.unsqueeze(-2).unbind(-1), directions.new_tensor
    clouds = ((7 * x + 3 * (4 * y).sin()).sin() * (9 * z + 2 * y).cos()).clamp_min(0)
    sky = color([0.2, 0.4, 1.0]) + color([0.8, 0.6, 0.2]) * ((-4 * z.abs()).exp() + clouds)
    ground = color([0.12, 0.2, 0.05]) * (1 + 0.5 * (11 * x).sin() * (13 * y).sin())
    sun = directions @ _directions(color(math.radians(70)), color(math.pi))
    glare = color([400.0, 320.0, 200.0]) * (800 * (sun - 1)).exp().unsqueeze(-1)
    return torch.where(z > 0, sky + glare, ground)


def camera_path(
    count: int, polar: ArrayLike = (45.0, 90.0), azimuth: ArrayLike = (0.0, 0.0)
) -> Tensor:
    """``count x 3`` unit vectors, evenly spaced between two pairs of angles in degrees."""
    steps = torch.linspace(0, 1, as_count(count, "count", least=1), dtype=torch.float64)
    ends = (as_tensor(angles, "The angles").deg2rad().expand(2) for angles in (polar, azimuth))
    return _directions(*(torch.lerp(first, last, steps) for first, last in ends))


class Illumination:
    """f_c(w) = L(w) exp(w . c - 1) max(w . c, 0) / (2 pi), uniform over the directions w.

    There is one integrand for each camera direction c, which is also the surface's normal.

    Args:
        environment: The radiance L, as ``rows x columns x channels``. It is constant on each
            pixel; rows follow the polar angle from +z, and columns the azimuth from +x. The
            default is :func:`procedural_sky`.

    Example:
        >>> scene = pn.test_functions.Illumination(torch.ones(64, 128, 1))
        >>> round(4 * torch.pi * torch.e * scene.integrals([[0.0, 0.0, 1.0]]).item(), 3)
        1.0
    """

    def __init__(self, environment: ArrayLike = None) -> None:
        environment = procedural_sky() if environment is None else environment
        self.environment = check_finite(as_tensor(environment, "environment"), "environment")
        if self.environment.ndim != 3 or not self.environment.numel():
            raise ValueError(
                "environment must be rows x columns x channels, but has shape "
                f"{tuple(self.environment.shape)}."
            )
        self.measure = UniformSphere(3, self.environment.device)

    def radiance(self, X: ArrayLike) -> Tensor:
        """L at ``[batch] x n x 3`` directions, as ``[batch] x n x channels``."""
        x, y, z = self.measure.check_points(X).unbind(-1)
        rows, columns, _ = self.environment.shape
        row = (z.clamp(-1, 1).acos() * rows / math.pi).long().clamp_max(rows - 1)
        column = (torch.atan2(y, x) * columns / (2 * math.pi)).floor().long() % columns
        return self.environment[row, column]

    def __call__(self, X: ArrayLike, cameras: ArrayLike) -> Tensor:
        """The ``[batch] x n x channels`` values, for directions and cameras that broadcast."""
        X, cameras = self.measure.check_points(X), self.measure.check_points(cameras, "cameras")
        return self.radiance(X) * _reflectance((X * cameras).sum(-1, keepdim=True))

    def integrals(self, cameras: ArrayLike) -> Tensor:
        """The ``D x channels`` integrals, by the midpoint rule on the pixels or parts of them."""
        cameras, (rows, columns, _) = self.measure.check_points(cameras), self.environment.shape
        grid = _grid(rows * math.ceil(128 / rows), columns * math.ceil(256 / columns))
        X, areas = (part.flatten(0, 1).to(cameras) for part in grid)
        power = self.radiance(X) * areas.unsqueeze(-1)
        return torch.cat([_reflectance(some @ X.mT) @ power for some in cameras.split(8)])

    def task_covariance(self, cameras: ArrayLike) -> FeatureTaskKernel:
        """The slides' B = exp(c . c' - 1) between cameras, as a kernel."""
        kernel = SphereRBFKernel().double()
        kernel.lengthscale = torch.ones((), dtype=torch.float64)
        return FeatureTaskKernel(kernel, self.measure.check_points(cameras, "cameras"))


def _reflectance(cosine: Tensor) -> Tensor:
    return (cosine - 1).exp() * cosine.clamp_min(0) / (2 * math.pi)
