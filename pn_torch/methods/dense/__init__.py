"""The default method: chosen nodes and a dense fit."""

from pn_torch.methods.dense.strategy import Integration

__all__ = ["Integration"]
