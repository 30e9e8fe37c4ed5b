"""What became of a table's gradients, where the user should know."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from pn_torch.families import WithGradients
from pn_torch.families.gradients.family import FEWEST_NODES
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.posterior import Fitted
from pn_torch.methods.dense.inference import TableFit

# Noise is worth a word from this share of the gradients' variance. Where they are few beside the
# inputs, a smooth function shows some too, and the second share counts.
_NOISY = 0.015, 0.05

# A fit that misses no value by this share has no need of gradients.
_SETTLED = 1e-4

_UNUSED = "The gradients are not used, because {}."


@torch.no_grad()
def gradient_cautions(fit: TableFit) -> tuple[str, ...]:
    """A message for each reason why gradients were dropped or doubted."""
    found = defaultdict[str, list[int]](list)
    # A loaded result has those that were saved, and no search should be made for them again.
    if fit.table.gradients is not None and not fit.exhausted and fit.options.records is None:
        for (outputs, fitted, _), families in zip(fit.groups, fit.families):
            if message := _caution(fit, fitted, families):
                found[message] += outputs.tolist()
    everything = fit.Y.shape[-1] - len(fit.constant)
    return tuple(
        f"Output {', '.join(map(str, some[:8]))}{', ...' * (len(some) > 8)}: "
        * (len(some) < everything)
        + message
        for message, some in found.items()
    )


def _caution(fit: TableFit, fitted: Fitted, families: Sequence[ProcessFamily]) -> str | None:
    tried = [family for family in families if isinstance(family, WithGradients)]
    if not tried:
        return _UNUSED.format(_obstacle(fit, fitted))
    if tried[0].is_refuted:
        return _disagreement(fit, tried)
    used = [own.family for own, _ in fitted.members if isinstance(own.family, WithGradients)]
    noise = min(family.agreement.noise for family in used or tried)
    if noise > _NOISY[tried[0].sample.needs_folds]:
        return (
            f"The gradients are doubted: about {min(noise, 1):.0%} of their variance is taken for "
            "noise, as from kinks, an inexact adjoint or features between the nodes."
            + " The values alone predict better, and are used instead."
            * (not used)
        )
    if used and all(family.agreement.unexplained for family in tried):
        return (
            "The gradients are doubted: the values vary in ways that they do not show, and the "
            "interval allows for that. See that no part of f is detached from the graph."
        )
    if not used and fitted.errors.doubt.max() > _SETTLED:
        return _UNUSED.format("a model of the values alone predicts them better")
    return None


def _disagreement(fit: TableFit, tried: Sequence[WithGradients]) -> str:
    # Only in the user's coordinates is a derivative that of one input.
    own = [family for family in tried if not family.chart.label] or tried
    family = max(own, key=lambda family: family.agreement.evidence.max().item())
    evidence, factor, mistaken, *_ = family.agreement
    start = "The gradients disagree with the values, so none is used."
    end = "If they are right, f may have a kink or a jump."
    if mistaken and evidence[-1] >= evidence.max():
        return (
            f"{start} The values need about {factor:.3g} times them: check their sign and scale. "
            f"{end}"
        )
    if (culprit := family.culprit()) is not None:
        return (
            f"{start} The fault seems to lie with {fit.measure.label(culprit)}: check that "
            "derivative's sign and scale, and that nothing detaches the input. To use the other "
            f"derivatives, give NaN for it. {end}"
        )
    return f"{start} A part of f may be detached from the graph, have a wrong adjoint, or jump."


def _obstacle(fit: TableFit, fitted: Fitted) -> str:
    family: Any = fitted.best.family
    if not family.setting.gradients_in(family.setting.charts.own).isfinite().all(1).any():
        return (
            "none is known. If they are to come from autograd, the value of f must have a graph "
            "that leads to its argument, with no detach, no_grad or NumPy between them"
        )
    if WithGradients not in fit.options.families:
        return "families= lacks pn.families.WithGradients"
    if fit.options.degree:
        return "they cannot be combined with degree="
    if len(fit.X) < FEWEST_NODES:
        return f"fewer than {FEWEST_NODES} values cannot check them"
    return f"{len(fit.table.X):,} rows are too many for a fit with them"
