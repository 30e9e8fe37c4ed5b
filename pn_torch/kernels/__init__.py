"""GPyTorch kernels that GPyTorch lacks. Each also works in a ``SingleTaskGP``."""

from pn_torch.kernels.brownian import BrownianKernel
from pn_torch.kernels.matern import ProductMaternKernel, RadialMaternKernel
from pn_torch.kernels.matrix import AutoregressiveKernel, SeparableKernel
from pn_torch.kernels.shift_invariant import ShiftInvariantKernel
from pn_torch.kernels.sphere import SphereRBFKernel, SphereSobolevKernel
from pn_torch.kernels.standardized import StandardizedKernel
from pn_torch.kernels.tasks import FeatureTaskKernel, LearntTaskKernel

__all__ = [
    "AutoregressiveKernel",
    "BrownianKernel",
    "FeatureTaskKernel",
    "LearntTaskKernel",
    "ProductMaternKernel",
    "RadialMaternKernel",
    "SeparableKernel",
    "ShiftInvariantKernel",
    "SphereRBFKernel",
    "SphereSobolevKernel",
    "StandardizedKernel",
]
