"""The family that observes gradients too."""

from pn_torch.families.gradients.family import WithGradients

__all__ = ["WithGradients"]
