"""The choice among the families, for outputs that share their hyperparameters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from pn_torch.discrepancy.residuals import LocalAllowance
from pn_torch.families import (
    Average,
    Family,
    FamilyLike,
    Nugget,
    Setting,
    Sphere,
    Stationary,
    WithGradients,
    default,
    variants,
)
from pn_torch.inference.average import best_only, by_evidence, by_sampling
from pn_torch.inference.candidate import (
    Candidate,
    Hypothesis,
    cross_validation,
    marginal_likelihood,
)
from pn_torch.inference.data import Data, subset
from pn_torch.inference.family import ProcessFamily
from pn_torch.inference.fit import Effort
from pn_torch.inference.posterior import Fitted
from pn_torch.inference.record import Fitter
from pn_torch.methods.dense.choice import checked

_SIMPLEST = Stationary, Sphere

# The most nodes on which hyperparameters are fitted, and on which families are ranked.
_FITTED, _RANKED = 256, 1024

# Evidence overstates its case when every model is wrong, so it counts by this power.
_TEMPERING = 0.5


class Group(NamedTuple):
    """Outputs that share their hyperparameters.

    Attributes:
        outputs: Their ``k`` indices.
        fitted: Their posterior.
        plain: The most probable ordinary GP: no warp, and closed forms.
    """

    outputs: Tensor
    fitted: Fitted
    plain: Candidate


def for_flags(families: Sequence[FamilyLike]) -> list[FamilyLike]:
    """Without the default's richer families, whose parameters two values cannot fix."""
    richer = set(default()) - {*_SIMPLEST, Nugget, Average}
    return [each for each in families if each not in richer]


def offered(families: Sequence[FamilyLike], setting: Setting) -> list[Family]:
    """Their variants. Where none applies, as with no break to find, the simplest do."""
    found = variants(families, setting)
    none = all(isinstance(family, WithGradients) for family in found)
    return variants(_SIMPLEST, setting) + found if none else found


def chosen(
    fitter: Fitter,
    families: Sequence[Family],
    outputs: Tensor,
    data: Data,
    calibration: str,
    alone: bool,
) -> Group:
    """The fit to some ``outputs``: an average of the ``families``, or the best ``alone``."""
    setting = families[0].setting
    averages: Any = {"average": partial(by_evidence, power=_TEMPERING), "full_bayes": by_sampling}
    average = best_only if alone else averages.get(calibration, best_only)
    fitted = fitter(
        families,
        data,
        LocalAllowance,
        score=cross_validation if calibration == "cross_validation" else marginal_likelihood,
        average=partial(checked, measure=setting.charts.measure, average=average),
        subsets=(subset(data, _FITTED), subset(data, _RANKED)),
        effort=Effort(refined=2),
    )
    return Group(outputs, fitted, _plain(fitted, setting, fitter))


def _plain(fitted: Fitted, setting: Setting, fit: Fitter) -> Candidate:
    """The most probable candidate that is an ordinary GP."""
    for member in fitted.members:
        if _is_plain(member.candidate.family):
            return member.candidate
    ranking = [pair for pair in fitted.ranking if _is_plain(pair[0])]
    if not ranking:  # the user's families have none
        few = subset(fitted.data, _FITTED)
        simple = [family for family in variants(_SIMPLEST, setting) if family.integral()]
        ranking = fit(simple, few, average=best_only).ranking
    return Hypothesis(ranking[0][0], fitted.data).like(ranking[0][1])


def _is_plain(family: ProcessFamily) -> bool:
    return family.integral() is not None and not (family.is_exact or family.is_floor)
