"""Nodes aimed at a quantity of the output, such as a probability of failure."""

from pn_torch.methods.propagation.strategy import Propagation

__all__ = ["Propagation"]
