"""A covariance as a linear operator that is built only when more than its diagonal is read."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from linear_operator.operators import DenseLinearOperator, LinearOperator, TriangularLinearOperator
from torch import Tensor

from pn_torch.gp.process import check_proper
from pn_torch.gp.solvers.cholesky import MAX_TRIES, cholesky


class Recipe(NamedTuple):
    """How to compute some rows and columns of a ``[batch] x t x t`` covariance.

    Attributes:
        like: A ``[batch] x t`` tensor, for the shape, the type and the device.
        variances: Computes the ``[batch] x t`` diagonal.
        matrix: Computes the whole matrix.
        rows: The indices of the rows that are wanted; ``None`` for all.
        columns: Those of the columns.
        last: A number of last rows, and how to compute them without the others.
        root: Computes the whole matrix's Cholesky factor, if there is a better way than from it.
    """

    like: Tensor
    variances: Callable[[], Tensor]
    matrix: Callable[[], Tensor]
    rows: Tensor | None = None
    columns: Tensor | None = None
    last: tuple[int, Callable[[], Tensor]] | None = None
    root: Callable[[], Tensor] | None = None


class Covariance(DenseLinearOperator):
    """A covariance that may be singular, and whose factor has a relative jitter.

    What ``ModelListGP`` does to join its members' covariances leaves a recipe a recipe, so the
    variances at any number of points never need the matrix.
    """

    _stacked = False

    def __init__(self, source: Recipe | Tensor) -> None:
        if isinstance(source, Tensor):
            matrix, (*batch, rows, columns) = source, source.shape
            source = Recipe(
                matrix.new_zeros(()).expand(*batch, columns),
                lambda: matrix.diagonal(dim1=-2, dim2=-1),
                lambda: matrix,
                torch.arange(rows, device=matrix.device),
            )
        every = torch.arange(source.like.shape[-1], device=source.like.device)
        self.recipe = source._replace(matrix=cache(source.matrix))
        self.rows, self.columns = (every if i is None else i for i in (source.rows, source.columns))
        # The base class's constructor would ask for the matrix.
        self.__dict__.update(_differentiable_kwargs={}, _nondifferentiable_kwargs={})

    @property
    def tensor(self) -> Tensor:
        matrix, (rows, columns) = self.recipe.matrix(), (self.recipe.rows, self.recipe.columns)
        return matrix if columns is None else matrix[..., rows, :][..., columns]

    @property
    def _args(self) -> tuple[Tensor]:
        return (self.tensor,)

    @property
    def dtype(self) -> torch.dtype:
        return self.recipe.like.dtype

    @property
    def device(self) -> torch.device:
        return self.recipe.like.device

    def _size(self) -> torch.Size:
        return torch.Size([*self.recipe.like.shape[:-1], len(self.rows), len(self.columns)])

    def _diagonal(self) -> Tensor:
        if self.recipe.columns is None:
            diagonal = self.recipe.variances()
        elif self.rows.equal(self.columns):
            diagonal = self.recipe.variances()[..., self.rows]
        else:
            diagonal = super()._diagonal()
        marked = self._stacked and type(diagonal) is Tensor  # a tensor has only one subclass
        return diagonal.as_subclass(_Unfloored) if marked else diagonal

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Covariance:
        """The operator after ``change``, which acts on the batch of a ``[batch] x r x c`` array."""
        recipe = self.recipe
        new = Covariance(
            recipe._replace(
                like=change(recipe.like.unsqueeze(-1)).squeeze(-1),
                variances=lambda: change(recipe.variances().unsqueeze(-1)).squeeze(-1),
                matrix=lambda: change(recipe.matrix()),
                last=None,
                root=None,
            )
        )
        new._stacked = self._stacked
        return new

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        new = self._mapped(lambda array: array.unsqueeze(dim))
        new._stacked = True
        return new

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._mapped(lambda array: array.permute(*dims, -2, -1))

    def _expand_batch(self, batch_shape: Any) -> LinearOperator:
        return self._mapped(lambda array: array.expand(*batch_shape, -1, -1))

    def __getitem__(self, index: Any) -> Any:
        # BoTorch extends a cached root by these rows.
        count, rows = self.recipe.last or (0, None)
        plain = isinstance(index, tuple) and all(i is ... or type(i) is slice for i in index)
        if rows and plain and index == (..., slice(-count, None), slice(None)):
            return DenseLinearOperator(rows())
        return super().__getitem__(index)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        recipe = self._mapped(lambda array: array[batch_indices]).recipe
        return Covariance(
            recipe._replace(rows=self.rows[row_index], columns=self.columns[col_index])
        )

    def clone(self) -> LinearOperator:
        return self._mapped(Tensor.clone)

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return self._mapped(lambda array: array.to(*args, **kwargs))

    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        factor = self.recipe.root() if self.recipe.root else root_of(self.tensor)
        return TriangularLinearOperator(factor.mT if upper else factor, upper=upper)


def root_of(matrix: Tensor) -> Tensor:
    """The Cholesky factor of a ``[batch] x t x t`` covariance."""
    variances = matrix.detach().diagonal(dim1=-2, dim2=-1)
    check_proper(variances)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if not failed.any():
        return factor
    # At an observed node all that is left is rounding, which can be far from definite.
    return cholesky(matrix, variances.amax(-1, keepdim=True).expand_as(variances), tries=MAX_TRIES)


class _Unfloored(Tensor):
    """Variances on their way through the distribution that a ``ModelListGP`` builds.

    That is GPyTorch's own class, which lifts variances to 1e-10 in any units if ``lt`` finds one
    below, and only a global setting turns that off. Here ``lt`` finds negative ones alone. Any step
    but those on that way returns a plain tensor, so this class never reaches the user.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(
            func, types, (args[0], 0) if func is Tensor.lt else args, kwargs
        )
        on_the_way = func in (Tensor.to, torch.cat, Tensor.contiguous, Tensor.view, Tensor.expand)
        if on_the_way or not isinstance(result, cls):
            return result
        return result.as_subclass(Tensor)
