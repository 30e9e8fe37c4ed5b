"""Matrix-valued kernels: sums of B[i, j] k(x, x')."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from linear_operator import to_linear_operator
from linear_operator.operators import KroneckerProductLinearOperator
from torch import Tensor

from pn_torch.kernels.tasks import as_task_kernel
from pn_torch.tensors import ArrayLike, as_tensor, check_finite

#: Maps two index tensors that broadcast to the entries of B.
Entries = Callable[[Tensor, Tensor], Tensor]


class MatrixKernel(Kernel):
    """A kernel with ``num_tasks`` outputs, which run fastest as in ``MultitaskKernel``."""

    num_tasks: int

    def terms(self) -> list[tuple[Entries, Kernel]]:
        """Each summand's B and its scalar kernel."""
        raise NotImplementedError

    def num_outputs_per_input(self, x1: Any, x2: Any) -> int:
        return self.num_tasks

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        every = torch.arange(self.num_tasks, device=x1.device)

        def summand(task: Entries, kernel: Kernel) -> Any:
            k = kernel(x1, x2, diag=diag, **params)
            if diag:
                return (k.unsqueeze(-1) * task(every, every).to(x1)).flatten(-2)
            B = task(every.unsqueeze(-1), every.unsqueeze(0)).to(x1)
            B = to_linear_operator(B.expand(*k.shape[:-2], -1, -1))
            return KroneckerProductLinearOperator(to_linear_operator(k.to_dense()), B)

        first, *others = (summand(*term) for term in self.terms())
        return sum((other.to_dense() for other in others), first.to_dense()) if others else first


def _scalar(kernel: Kernel) -> Kernel:
    if not isinstance(kernel, Kernel) or kernel.num_outputs_per_input(None, None) > 1:
        raise ValueError(f"Expected a scalar GPyTorch kernel, but got {type(kernel).__name__}.")
    return kernel


class SeparableKernel(MatrixKernel):
    """K(x, x') = B k(x, x'). A sum of these is the linear model of coregionalisation.

    Source: Álvarez, Rosasco and Lawrence (2012), *Kernels for Vector-Valued Functions*.

    Args:
        data_kernel: The scalar kernel k.
        task_covariance: B, as a matrix, an ``IndexKernel`` or one of this package's task kernels.

    Example:
        >>> kernel = pn.kernels.SeparableKernel(pn.kernels.BrownianKernel(), [[3, -3], [-3, 6]])
        >>> pn.kernel_variance(kernel, pn.Uniform(0, 1)).round(decimals=9).tolist()
        [[1.0, -1.0], [-1.0, 2.0]]
    """

    def __init__(self, data_kernel: Kernel, task_covariance: Any) -> None:
        super().__init__()
        self.data_kernel, self.task_kernel = _scalar(data_kernel), as_task_kernel(task_covariance)
        self.num_tasks = self.task_kernel.num_tasks

    def terms(self) -> list[tuple[Entries, Kernel]]:
        return [(self.task_kernel.entries, self.data_kernel)]


class AutoregressiveKernel(MatrixKernel):
    """Fidelities f_0 = d_0 and f_l = rho_l f_(l-1) + d_l, for independent processes d_l.

    Source: Kennedy and O'Hagan (2000), *Predicting the Output from a Complex Computer Code When
    Fast Approximations Are Available*.

    Args:
        kernels: The scalar kernel of each d_l, from the lowest fidelity to the highest.
        rho: The factors at which a fit starts: one in all, or one per step.
        rho_prior: Their prior, if any.
    """

    def __init__(
        self, kernels: Sequence[Kernel], rho: ArrayLike = 1.0, rho_prior: Prior | None = None
    ) -> None:
        super().__init__()
        self.kernels, self.num_tasks = torch.nn.ModuleList(map(_scalar, kernels)), len(kernels)
        rho, steps = check_finite(as_tensor(rho, "rho"), "rho").detach().flatten(), len(kernels) - 1
        if steps < 0 or len(rho) not in (1, steps):
            raise ValueError(f"There are {len(kernels)} kernels, but {len(rho)} values of rho.")
        self.register_parameter("rho", torch.nn.Parameter(rho.expand(steps).clone()))
        if rho_prior is not None:
            self.register_prior("rho_prior", rho_prior, "rho")

    def terms(self) -> list[tuple[Entries, Kernel]]:
        def product(level: int, i: Tensor, j: Tensor) -> Tensor:
            rho = self.rho.double()
            loadings = torch.cat([rho.new_zeros(level), rho.new_ones(1), rho[level:].cumprod(0)])
            return loadings[i] * loadings[j]

        return [(partial(product, level), kernel) for level, kernel in enumerate(self.kernels)]
