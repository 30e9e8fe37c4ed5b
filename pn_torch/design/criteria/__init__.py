"""Design criteria: for Gaussian targets, for finite problems and for any simulated model."""

from pn_torch.design.criteria.estimate import Estimate
from pn_torch.design.criteria.finite import FiniteProblem
from pn_torch.design.criteria.simulated import SimulatedProblem

__all__ = ["Estimate", "FiniteProblem", "SimulatedProblem"]
