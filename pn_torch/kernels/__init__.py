"""GPyTorch kernels that GPyTorch lacks. Each also works in a ``SingleTaskGP``."""

from pn_torch.kernels.brownian import BrownianKernel
from pn_torch.kernels.matern import ProductMaternKernel
from pn_torch.kernels.shift_invariant import ShiftInvariantKernel
from pn_torch.kernels.sphere import SphereRBFKernel, SphereSobolevKernel
from pn_torch.kernels.standardized import StandardizedKernel

__all__ = [
    "BrownianKernel",
    "ProductMaternKernel",
    "ShiftInvariantKernel",
    "SphereRBFKernel",
    "SphereSobolevKernel",
    "StandardizedKernel",
]
