"""The result type, the default inference, and the strategies that a study runs."""

from pn_torch.estimate.result import Result

__all__ = ["Result"]
