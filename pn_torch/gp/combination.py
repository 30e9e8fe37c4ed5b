"""Processes made from others by linear maps: rescaled, side by side, or partly integrated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from pn_torch.embeddings.outputs import entries
from pn_torch.functionals import Atom, Functional, Term
from pn_torch.gp.prior import check_functional
from pn_torch.gp.process import Marginal, Process
from pn_torch.tensors import join, sum_of


@dataclass(frozen=True, eq=False)
class Member:
    """One summand of a :class:`Combination`.

    Attributes:
        process: A process that is independent of the other members.
        lift: Maps a term, with explicit outputs, to the term that it means for ``process``.
        summed: Whether the last batch dimension of ``process`` holds further summands.
        units: The size of one unit of each of its observed values, in the user's units.
    """

    process: Process
    lift: Callable[[Term], Term]
    summed: bool = False
    units: Tensor | float = 1.0


class Combination(Process):
    """``offset`` plus a sum of linear maps of independent processes.

    Args:
        members: The summands.
        dim: The number of inputs.
        noise: ``[batch] x m`` noise variances.
        offset: ``[batch] x m`` constants.
        same_data: Whether all members rest on the same observed values, or each on its own.
    """

    def __init__(
        self,
        members: Sequence[Member],
        dim: int,
        noise: Tensor,
        offset: Tensor | None = None,
        same_data: bool = True,
    ) -> None:
        self.members, self.dim, self.same_data = members, dim, same_data
        self.noise, self.num_outputs = noise, noise.shape[-1]
        self.offset = torch.zeros_like(noise) if offset is None else offset

    def __call__(self, functional: Functional) -> Marginal:
        check_functional(functional, self.dim, self.num_outputs)
        return _Combined(self, functional.to(self.noise.device))


def per_output(values: Tensor, outputs: Tensor) -> Tensor:
    """``[batch] x m`` values, looked up at ``[batch] x n x k`` indices."""
    return entries(values.unsqueeze(-2), torch.zeros_like(outputs), outputs)


def side_by_side(processes: Sequence[Process]) -> Combination:
    """Independent processes as the consecutive outputs of one."""
    dims = {process.dim for process in processes}
    if len(dims) > 1:
        raise ValueError(f"The models' numbers of inputs differ: {sorted(dims)}.")

    def member(process: Process, start: int) -> Member:
        def lift(term: Term) -> Term:
            shifted = term.outputs(0) - start
            own = shifted.clamp(0, process.num_outputs - 1)
            return Term(term.atom, own, term.coefficient * (own == shifted).double())

        return Member(process, lift)

    starts = accumulate((process.num_outputs for process in processes), initial=0)
    noise = join([process.noise for process in processes], dim=-1, event_dims=1)
    return Combination(list(map(member, processes, starts)), dims.pop(), noise, same_data=False)


class _Combined(Marginal):
    process: Combination

    def __init__(self, process: Combination, functional: Functional) -> None:
        explicit = functional.map(lambda t: replace(t, output=t.outputs(process.num_outputs)))
        self.parts = [member.process(explicit.map(member.lift)) for member in process.members]
        super().__init__(process, functional, max(part.method for part in self.parts))

    def _sum(self, values: Sequence[Tensor], event_dims: int) -> Tensor:
        pairs = zip(self.process.members, values)
        return sum_of(v.sum(-1 - event_dims) if m.summed else v for m, v in pairs)

    def _columns(self, values: Sequence[Tensor]) -> list[Tensor]:
        """``t x c`` matrices, with those of a batch of summands interleaved."""
        pairs = zip(self.process.members, values)
        return [v.movedim(-3, -1).flatten(-2) if m.summed else v for m, v in pairs]

    @cached_property
    def mean(self) -> Tensor:
        def constant(atom: Atom, outputs: Tensor) -> Tensor:
            return (per_output(self.process.offset, outputs) * (not any(atom.order))).unsqueeze(-1)

        offset = self.functional.apply(constant, self.process.num_outputs).squeeze(-1)
        return offset + self._sum([part.mean for part in self.parts], 1)

    @property
    def basis(self) -> Tensor:
        return join(self._columns([part.basis for part in self.parts]), dim=-1)

    @cached_property
    def prior_variance(self) -> Tensor:
        return self._sum([part.prior_variance for part in self.parts], 1)

    @cached_property
    def sampling_error(self) -> Tensor:
        # Members that use draws use the same ones, so their errors add batch by batch.
        errors = [part.sampling_error for part in self.parts]
        width = max(error.shape[-1] for error in errors)
        return self._sum([torch.nn.functional.pad(e, (0, width - e.shape[-1])) for e in errors], 2)

    @property
    def weights(self) -> Tensor:
        members = self.process.members
        own = self._columns([part.weights / m.units for m, part in zip(members, self.parts)])
        return sum_of(own) if self.process.same_data else join(own, dim=-1)

    def cross(self, other: Marginal | None) -> Tensor:
        if other is None:
            return self._sum([part.cross(None) for part in self.parts], 1)
        assert isinstance(other, _Combined)
        return self._sum([a.cross(b) for a, b in zip(self.parts, other.parts)], 2)
