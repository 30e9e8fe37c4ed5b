"""What leaving out observations would change in a linear estimate, from one factorisation.

Leaving out row i changes the estimate by w_i r_i: its weight times its leave-one-out residual.
Leaving out the rows g together changes it by w_g . r_g, for their joint residuals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor

from pn_torch.gp.conditioned import Conditioned, ConditionedMarginal, Residuals
from pn_torch.tensors import sum_of


def weights_of_sum(chunks: Sequence[ConditionedMarginal], loadings: Tensor) -> Tensor:
    """``k x n`` weights of the sums, with ``k x N`` loadings, of the ``N`` components in chunks."""
    parts = loadings.split([chunk.mean.shape[-1] for chunk in chunks], -1)
    chunks = [chunk.linear for chunk in chunks]
    cross = sum_of(chunk.observed_cross @ part.mT for chunk, part in zip(chunks, parts))
    basis = sum_of(part @ chunk.before.basis for chunk, part in zip(chunks, parts))
    solver = chunks[0].process.solver
    return solver.weights(solver.project(cross, basis))


class Jackknife:
    """That of a process which is given ``n`` observations of each of ``k`` functions.

    Args:
        process: The process.
        groupings: Each is a list of the rows that vouch for each other, as the lines of a grid do.
    """

    def __init__(self, process: Conditioned, groupings: Sequence[Sequence[Tensor]] = ()) -> None:
        self.process, self.groupings = process, groupings

    @cached_property
    def left_out(self) -> Residuals:
        return self.process.leave_one_out()

    def changes(self, weights: Tensor) -> Tensor:
        """The ``... x n`` changes in estimates with these weights."""
        return weights * self.left_out.values

    @cached_property
    def _groups(self) -> list[list[tuple[Tensor, tuple[Tensor, Tensor]]]]:
        return [list(zip(own, self.process.leave_groups_out(own))) for own in self.groupings]

    def by_groups(self, weights: Tensor) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """For each group of each grouping, the squared changes and what the process expects."""
        for groups in self._groups:
            parts = [(weights[..., rows], *joint) for rows, joint in groups]
            yield [((w * r).sum(-1).square(), (w @ c * w).sum(-1)) for w, r, c in parts]
