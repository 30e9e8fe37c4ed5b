"""One output of any posterior, with or without the belief that it keeps its sign."""

from __future__ import annotations

from functools import singledispatch
from typing import Any

from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.inference.combined import Constant, Selected, SideBySide, Sum
from pn_torch.inference.limited import Limited
from pn_torch.inference.mixing import Derived, Related
from pn_torch.inference.posterior import Posterior
from pn_torch.inference.sliced import Slice
from pn_torch.quantities.transformed import Transformed


@singledispatch
def one_output(posterior: Any, index: int, signed: bool) -> Posterior:
    """One output, at a cost that does not grow with the number of fits beside its own."""
    return Selected(posterior, index)


@one_output.register
def _of_groups(posterior: SideBySide, index: int, signed: bool) -> Posterior:
    outputs, own = next(group for group in posterior.groups if index in group[0])
    return one_output(own, outputs.tolist().index(index), signed)


@one_output.register
def _of_limited(posterior: Limited, index: int, signed: bool) -> Posterior:
    inner, atoms = one_output(posterior.inner, index, signed), posterior.atoms.of([index])
    if not atoms.matter.any() or isinstance(getattr(inner, "whole", None), Constant):
        return inner
    same = posterior.latent is posterior.inner
    return Limited(inner, inner if same else one_output(posterior.latent, index, signed), atoms)


@one_output.register
def _of_sum(posterior: Sum, index: int, signed: bool) -> Posterior:
    factors = (t[..., [index]] for t in (posterior.means, posterior.errors, posterior.offset))
    return Sum([one_output(term, index, signed) for term in posterior.parts], *factors)


@one_output.register
def _of_derived(posterior: Derived, index: int, signed: bool) -> Posterior:
    if signed and len(posterior.signed) == 1:  # it was selected, so ``columns`` are not its own
        return posterior
    if isinstance(posterior, Related) and index in posterior.columns:
        return one_output(posterior.inner, posterior.columns.tolist().index(index), signed)
    return (posterior if signed else unwarped(posterior)).select([index])


@one_output.register
def _of_slice(posterior: Slice, index: int, signed: bool) -> Posterior:
    return posterior.on(one_output(posterior.inner, index, signed))


@one_output.register
def _of_transform(posterior: Transformed, index: int, signed: bool) -> Posterior:
    return posterior if signed else unwarped(posterior)


@one_output.register
def _of_fit(posterior: WithDiscrepancy, index: int, signed: bool) -> Posterior:
    return Selected(posterior if signed else unwarped(posterior), index)


def unwarped(posterior: Any) -> Any:
    """The same outputs, without the belief that any keeps the sign of its values so far."""
    if isinstance(posterior, WithDiscrepancy):
        return posterior.unwarped if posterior.signed.any() else posterior
    if isinstance(posterior, Limited) and posterior.signed.any():
        return Limited(unwarped(posterior.inner), unwarped(posterior.latent), posterior.atoms)
    if isinstance(posterior, Transformed):
        return Transformed(unwarped(posterior.whole), posterior.transform, posterior.Y)
    if isinstance(posterior, SideBySide):
        return type(posterior)([(outputs, unwarped(part)) for outputs, part in posterior.groups])
    if isinstance(posterior, Sum):
        terms = list(map(unwarped, posterior.parts))
        return Sum(terms, posterior.means, posterior.errors, posterior.offset)
    if isinstance(posterior, Derived | Slice) and posterior.inner.signed.any():
        return posterior.on(unwarped(posterior.inner))
    return posterior
