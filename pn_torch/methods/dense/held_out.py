"""Each value of a table as the others predict it, in the user's units."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pn_torch.inference.censored import Censored
from pn_torch.inference.limited import Limited
from pn_torch.inference.mixing import Derived
from pn_torch.inference.posterior import Fitted, HeldOut, Posterior
from pn_torch.methods.dense.all_rows import AllRows

if TYPE_CHECKING:
    from pn_torch.methods.dense.inference import TableFit


def residuals_of(fit: TableFit) -> Tensor:
    """The table's ``n x m`` leave-one-out residuals. What was not left out has NaN."""
    residuals, kept = torch.full_like(fit.table.Y.detach(), torch.nan), fit.kept.nonzero()
    for (outputs, fitted, _), part in zip(fit.groups, fit.parts):
        if isinstance(part, Censored) and part.atoms.logistic:
            logits: Any = part.latent.inner
            residuals[kept, outputs] = fitted.data.Y - part.atoms(_left_out(logits.fitted))
        elif not fit.thinned:
            residuals[kept, outputs] = fitted.data.Y - _left_out(fitted)
        elif isinstance(part, AllRows) and not fit.noisy:  # its mean passes through every row
            rows, own = part.left_out()
            residuals[fit.distinct.nonzero()[rows], outputs] = own
    for span, whole in zip(fit.spans, fit.spanned):
        if isinstance(whole, Derived):
            predicted = whole.left_out(fit.Y[:, span.fitted] - residuals[kept, span.fitted])
            residuals[kept, span.outputs] = whole.Y - predicted
    return residuals


def held_out_of(fit: TableFit, whole: Posterior) -> HeldOut:
    """The fitted rows with their predictions, within any atoms of the ``whole`` belief."""
    residuals = residuals_of(fit)[fit.kept].nan_to_num(0, 0, 0)
    for span in fit.spans:  # behind a plateau, they are only those of the ordinary fit
        latents = (fit.censored.get(group.fitted) for group in span.groups)
        if not fit.noisy and any(own and not own.atoms.logistic for own in latents):
            residuals[:, span.outputs] = 0
    predictions = fit.Y - residuals
    shown = whole.atoms.of_values(predictions) if isinstance(whole, Limited) else predictions
    return HeldOut(fit.Y, shown.where(residuals != 0, fit.Y), fit.noisy)


def _left_out(fitted: Fitted) -> Tensor:
    """The ``n x k`` values, each as the others predict it."""
    return fitted.values((fitted.best.hypothesis.values - fitted.errors.residuals).mT)
