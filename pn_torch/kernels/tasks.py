"""The covariance B between outputs: fixed, learnt, or a kernel over their features.

Each is a GPyTorch kernel on the indices of the outputs, and none has to form the whole matrix.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import IndexKernel, Kernel
from gpytorch.priors import NormalPrior
from linear_operator import to_dense
from torch import Tensor

from pn_torch.tensors import ArrayLike, as_count, as_covariance, as_points, as_tensor


class TaskKernel(Kernel):
    """B[i, j] for ``num_tasks`` outputs. A subclass gives :meth:`block` and :meth:`pairs`."""

    def __init__(self, num_tasks: int) -> None:
        super().__init__()
        self.num_tasks = as_count(num_tasks, "The number of outputs", least=1)

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The ``r x c`` entries for two vectors of indices."""
        raise NotImplementedError

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The diagonal of :meth:`block`."""
        raise NotImplementedError

    def entries(self, i: Tensor, j: Tensor) -> Tensor:
        """B[i, j] for index tensors that broadcast."""
        (rows, row), (columns, column) = (index.unique(return_inverse=True) for index in (i, j))
        shape = np.broadcast_shapes(i.shape, j.shape)
        if len(rows) * len(columns) > 4 * math.prod(shape):
            return self.pairs(i.expand(shape).flatten(), j.expand(shape).flatten()).view(shape)
        block = self.block(rows, columns)
        if i.shape[1:] == j.shape[:-1] == (1,):  # two plain selections are faster than one gather
            return block.index_select(1, column[0]).index_select(0, row[:, 0])
        return block[row, column]

    @property
    def covar_matrix(self) -> Tensor:
        """B itself, ``D x D``."""
        every = torch.arange(self.num_tasks, device=[*self.buffers(), *self.parameters()][0].device)
        return self.block(every, every)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        i, j = x1.long(), x2.long()
        return self.entries(i, j)[..., 0] if diag else self.entries(i, j.mT)


class FixedTaskKernel(TaskKernel):
    """A given positive semi-definite ``D x D`` matrix, which may be singular."""

    def __init__(self, matrix: ArrayLike) -> None:
        matrix = as_covariance(matrix, "task_covariance")
        super().__init__(len(matrix))
        self.register_buffer("matrix", matrix)

    @property
    def covar_matrix(self) -> Tensor:
        return self.matrix.double()

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.entries(rows.unsqueeze(-1), columns.unsqueeze(0))

    def entries(self, i: Tensor, j: Tensor) -> Tensor:
        if i.shape == j.shape[::-1] == (self.num_tasks, 1):
            every = torch.arange(self.num_tasks, device=i.device)
            if i[:, 0].equal(every) and j[0].equal(every):  # a gather costs a third of a solve
                return self.covar_matrix
        return self.matrix[i, j].double()


class LearntTaskKernel(TaskKernel):
    """B = S R S, where S is diagonal and R is the correlation matrix of W W^T + diag(v).

    Correlations may be negative. They start near 0, and weak priors keep the fit proper.

    Args:
        num_tasks: The number of outputs, D.
        rank: The number of columns of W. The default is D.
        stddev: The ``D`` entries of S at which the fit starts, and on which their prior is centred.
    """

    def __init__(self, num_tasks: int, rank: int | None = None, stddev: ArrayLike = 1.0) -> None:
        super().__init__(num_tasks)
        D = self.num_tasks
        rank = D if rank is None else min(D, as_count(rank, "rank", least=1))
        log_stddev = as_tensor(stddev, "stddev").detach().log().expand(D).clone()
        if not log_stddev.isfinite().all():
            raise ValueError("stddev must be positive and finite.")
        # W = 0 is a saddle of the likelihood, so W starts on orthogonal cosines.
        grid = (torch.arange(D).to(log_stddev) + 0.5) * math.pi / D
        waves = torch.outer(grid, torch.arange(rank).to(grid)).cos()
        zero = log_stddev.new_zeros(())
        for name, start, center, width in (
            ("factor", 0.5 * waves / waves.norm(dim=0), zero, 1.0),
            ("log_own", zero.repeat(D), zero - 2, 3.0),
            ("log_stddev", log_stddev, log_stddev.clone(), 2.0),
        ):
            self.register_parameter(name, torch.nn.Parameter(start))
            self.register_prior(f"{name}_prior", NormalPrior(center, zero + width), name)

    def _parts(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the root of B's shared part, and the variances that are not shared."""
        factor, own = self.factor[index].double(), self.log_own[index].double().exp()
        scale = (2 * self.log_stddev[index].double()).exp() / (factor.square().sum(-1) + own)
        return factor * scale.sqrt().unsqueeze(-1), own * scale

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        (left, _), (right, own) = self._parts(rows), self._parts(columns)
        return left @ right.mT + own * (rows.unsqueeze(-1) == columns)

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        (left, _), (right, own) = self._parts(rows), self._parts(columns)
        return (left * right).sum(-1) + own * (rows == columns)


class FeatureTaskKernel(TaskKernel):
    """B[i, j] = kernel(features[i], features[j]). Outputs that were never evaluated count too.

    Args:
        kernel: Any scalar GPyTorch kernel. Its hyperparameters are fitted with the model's.
        features: ``D x f``, or ``D`` numbers: one row per output.

    Example:
        >>> B = pn.kernels.FeatureTaskKernel(pn.kernels.BrownianKernel(), [1.0, 2.0])
        >>> B.covar_matrix.tolist()
        [[1.0, 1.0], [1.0, 2.0]]
    """

    def __init__(self, kernel: Kernel, features: ArrayLike) -> None:
        features = as_points(features, "features")
        if features.ndim != 2 or kernel.batch_shape:
            raise ValueError("The covariance between outputs cannot have batch dimensions.")
        super().__init__(len(features))
        self.kernel = kernel.to(features)
        self.register_buffer("features", features)

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        block = to_dense(self.kernel(self.features[rows], self.features[columns])).double()
        # GPyTorch's distance from a point to itself can be 1e-8.
        return torch.where(rows.unsqueeze(-1) == columns, self.pairs(columns, columns), block)

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.kernel(self.features[rows], self.features[columns], diag=True).double()


def as_task_kernel(B: Any, num_tasks: int | None = None) -> TaskKernel:
    """A matrix, or a kernel on the outputs' indices such as ``IndexKernel``, as a task kernel."""
    if isinstance(B, TaskKernel):
        return B
    if not isinstance(B, torch.nn.Module):
        return FixedTaskKernel(B)
    sizes = [module.raw_var.shape[-1] for module in B.modules() if isinstance(module, IndexKernel)]
    count = sizes[0] if sizes else num_tasks
    if not isinstance(B, Kernel) or count is None:
        raise ValueError(
            "task_covariance must be a matrix, an IndexKernel or FeatureTaskKernel(kernel, "
            f"features), but is a {type(B).__name__}."
        )
    return FeatureTaskKernel(B, torch.arange(count, device=B.device))
