"""What a user should know about a result, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from scipy.special import ndtri

from pn_torch.discrepancy.posterior import WithDiscrepancy
from pn_torch.inference.mixing import Derived
from pn_torch.measures import cautions_of
from pn_torch.methods.dense.inference import TableFit
from pn_torch.methods.dense.repeats import repeats_on_support
from pn_torch.methods.dense.skeleton import Span

# The share of the values' variance above which their residuals mean that nothing is resolved.
_UNEXPLAINED = 0.7

# The rough process's ratio kappa above which the nodes leave much of the measure empty.
_EXTRAPOLATING = 5.0

# A caution about the width is given only if the standard deviation is this share of the values'.
_WIDE = 0.01

# The most outputs that a message lists.
_LISTED = 8

_EQUAL = (
    "All values are equal, so the integrand's scale is unknown. If it is not constant, add nodes "
    "where it differs, or integrate over that region."
)
_ONCE = (
    "Each point of the measure has a value, so the sum is exact if the function is deterministic. "
    "Too few were repeated to show that. If it is noisy, pass learn_noise=True or raise the budget."
)


def cautions(fit: TableFit) -> tuple[tuple[str, ...], list[int]]:
    """The result's messages, and for each output how many of its first two moments look finite."""
    m = fit.Y.shape[-1]
    moments, found = [2] * m, defaultdict(list)
    if fit.exhausted:
        return cautions_of(fit.measure) + (_ONCE,) * bool(len(repeats_on_support(fit))), moments
    for message in _of_table(fit):
        found[message] = list(range(m))
    if fit.groups:
        found[_EQUAL] += fit.constant.tolist()
    bounded = fit.atoms.limits.isfinite().all(0).tolist()
    for (outputs, *_), belief in zip(fit.groups, fit.beliefs):
        if belief.fitted in fit.censored:
            continue  # the answer does not rest on this fit
        for column, output in enumerate(outputs.tolist()):
            if bounded[output] and belief.tails.moments(column) < 2:
                continue  # its limits rule out what the fit fears
            # Beside gaps, a divergence would pass for the only reason why the mean is unknown.
            moments[output] = max(belief.tails.moments(column), bool(fit.coverage.gaps))
            for message in _of_output(fit, belief, column):
                found[message].append(output)
    for span, part in zip(fit.spans, fit.spanned):
        if isinstance(part, Derived):
            _inherit(span, part, moments, found)
    flags = []
    for message, some in found.items():
        listed = ", ".join(map(str, some[:_LISTED])) + ", ..." * (len(some) > _LISTED)
        flags += [f"Output {listed}: " * (len(some) < m) + message] * bool(some)
    return tuple(flags), moments


def _inherit(span: Span, part: Derived, moments: list[int], found: dict[str, list[int]]) -> None:
    """Give each output the moments and the messages of the fitted ones that it rests on."""
    counts = part.nearest.new_tensor(moments)[span.fitted]
    least = counts.where(part.depends, 2).amin(-1)
    for output, count in zip(span.outputs.tolist(), least.tolist()):
        moments[output] = count
    for message, some in found.items():
        named = torch.isin(span.fitted, span.fitted.new_tensor(some))
        rows = named[part.nearest] | (part.depends & named & (counts == 0)).any(-1)
        found[message] = sorted({*some, *span.outputs[rows].tolist()})


def _of_table(fit: TableFit) -> Iterator[str]:
    yield from cautions_of(fit.measure)
    if fit.thinned:
        others = "are not used" if fit.control else "enter by a regression and as near neighbours"
        yield (
            f"This is approximate: the kernel is fitted to {len(fit.X):,} of the "
            f"{len(fit.table.X):,} rows. The others {others}."
        )
    if fit.dof < 1:
        yield "There are too few values to learn the integrand's scale. Add more."
    elif not fit.groups:
        yield _EQUAL
    yield from fit.coverage.messages()


def _of_output(fit: TableFit, belief: WithDiscrepancy, column: int) -> Iterator[str]:
    fitted, left_out, rows = belief.fitted, belief.left_out, fit.kept.nonzero()[:, 0]
    if not belief.tails.moments(column):
        place = belief.tails.place(column)
        yield (
            f"The integral looks divergent: towards {place}, the values grow faster than the mass "
            "falls. If it does exist, more nodes further out will show that."
            if isinstance(place, str)
            else f"The values rise to a peak near {fit.X[place].tolist()} (row {int(rows[place])}) "
            "that the nodes do not resolve, so the integral may be of any size, or diverge. Raise "
            "the budget, or split the domain there. If that value is a mistake, remove it."
        )
        return
    stddev = belief.integral(fit.probability).stddev()[column, 0] / belief.widening
    variance = (stddev / left_out.quadrature.unit[column]).square()
    drawn = belief.integral(fit.probability).shares()["draws"][column] > 0.5
    if fit.coverage.gaps or fit.thinned or drawn or variance < _WIDE**2:
        return
    errors, latent = fitted.errors, fitted.best.hypothesis.values[column]
    size, row = errors.standardized[column].abs().max(0)
    changes = (left_out.quadrature.slope * errors.residuals)[column].square()
    if size > -ndtri(0.001 / len(latent)) and changes[row] > changes.sum() / 2:
        yield (
            f"The value in row {int(rows[row])} is far from what the others predict, and makes "
            "the interval wide. If it is a mistake, remove it. Otherwise add nodes near it."
        )
    elif not fit.noisy and errors.residuals[column].square().mean() > _UNEXPLAINED * latent.var():
        yield (
            "The values hardly predict each other, so the estimate is little better than their "
            "average. "
            + (
                "If they are noisy, pass learn_noise=True. Otherwise add nodes."
                if fit.distinct.all()
                else "A repeated node gave the same value, so they are not noisy. Add nodes."
            )
        )
    if left_out.kappa > _EXTRAPOLATING:
        yield (
            "Much of the integral lies where there are no nodes, so this extrapolates. Add nodes "
            "there, as pn.integrate(f, measure, resume=result) does."
        )
