"""Design criteria: for Gaussian targets, for finite problems and for any simulated model."""

from pn_torch.criteria.estimate import Estimate

__all__ = ["Estimate"]
