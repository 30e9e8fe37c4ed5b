"""The allowance of the default inference: what the residuals show, and what they cannot."""

from __future__ import annotations

from pn_torch.discrepancy.residuals import LocalAllowance
from pn_torch.families.growth import Growth
from pn_torch.families.pieces import InPieces
from pn_torch.functionals import Evaluation
from pn_torch.gp.conditioned import ConditionedMarginal
from pn_torch.inference.posterior import Error, Fitted
from pn_torch.methods.dense.tails import EXTRAPOLATED


class WithUnseen(LocalAllowance):
    """The usual allowance, plus the doubt about a break's place and a power beyond the nodes.

    Attributes:
        pieces: The likeliest member's family that is in pieces, if there is one.
    """

    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted)
        families = (member.candidate.family for member in fitted.members)
        self.pieces = next((family for family in families if isinstance(family, InPieces)), None)
        if self.pieces is not None:
            self.doubt = self.doubt.maximum(self.pieces.largest_break)

    def at(self, points: Evaluation, best: ConditionedMarginal) -> list[Error]:
        X, family = points.blocks[0][0].atom.X, self.best.family
        errors = super().at(points, best) + (self.pieces.unseen_errors(X) if self.pieces else [])
        if isinstance(family, Growth):
            errors.append(Error(EXTRAPOLATED * family.extrapolated(self.best.theta, X) * best.mean))
        return errors
