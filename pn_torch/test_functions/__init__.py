"""Problems with known answers."""

from pn_torch.test_functions.problem import Problem

__all__ = ["Problem"]
