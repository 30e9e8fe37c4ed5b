"""The kernel and the mean of a ``MultiTaskGP``, as those of a function with several outputs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from gpytorch.kernels import Kernel, ProductKernel
from gpytorch.means import Mean
from torch import Tensor

from pn_torch import embeddings
from pn_torch.embeddings.outputs import Component, entries
from pn_torch.embeddings.pair import Pair
from pn_torch.embeddings.registry import embed
from pn_torch.embeddings.structure import inputs_read
from pn_torch.functionals import Atom
from pn_torch.gp.means import DerivedMean, known_mean
from pn_torch.tensors import sum_of


def _at_task(atom: Atom, column: int, task: int) -> Atom:
    """The atom with one more input, which is held at the index ``task``."""
    X, order = atom.X, atom.order
    X = torch.cat([X[..., :column], X.new_full((*X.shape[:-1], 1), task), X[..., column:]], -1)
    dims = tuple(i + (i >= column) for i in atom.dims)
    return Atom(X, (*order[:column], 0, *order[column:]), atom.measure, dims)


class TaskColumnKernel(Kernel):
    """A product of kernels on ``dim`` inputs and a task ``column``; the last is the task kernel."""

    def __init__(self, kernel: Any, column: int, dim: int) -> None:
        super().__init__()
        *factors, self.task_kernel = kernel.kernels
        self.data_kernel = factors[0] if len(factors) == 1 else ProductKernel(*factors)
        self.column = column
        self.reads_task = column in inputs_read(self.data_kernel, dim + 1)

    def num_outputs_per_input(self, x1: Any, x2: Any) -> int:
        return self.task_kernel.raw_var.shape[-1]

    def rule(self, i: int, j: int, pair: Pair) -> Tensor:
        """The data kernel between the tasks ``i`` and ``j``."""
        a, b = _at_task(pair.a, self.column, i), _at_task(pair.b, self.column, j)
        return embed(
            self.data_kernel, replace(pair, a=a, b=a if pair.a is pair.b and i == j else b)
        )


@embeddings.output_structure(TaskColumnKernel)
def _components(kernel: TaskColumnKernel) -> list[Component]:
    B = kernel.task_kernel.covar_matrix.to_dense().double()
    if not kernel.reads_task:
        return [Component(partial(entries, B), partial(kernel.rule, 0, 0))]
    unit = torch.eye(B.shape[-1]).to(B)
    return [
        Component(partial(entries, B * unit[i].outer(unit[j])), partial(kernel.rule, i, j))
        for i, j in product(range(len(unit)), repeat=2)
    ]


class TaskColumnMean(DerivedMean):
    """A ``mean`` that reads the index of one of ``count`` tasks in its input ``column``."""

    def __init__(self, mean: Mean, column: int, count: int) -> None:
        super().__init__()
        self.mean, self.column, self.count = mean, column, count

    def of(self, atom: Atom, outputs: Tensor) -> Tensor:
        return sum_of(
            known_mean(self.mean, _at_task(atom, self.column, task), outputs) * (outputs == task)
            for task in range(self.count)
        )
