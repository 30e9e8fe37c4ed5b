"""From observed values to one calibrated belief about the function, and results from it.

``fit`` takes ``data`` and a list of ``family`` objects. Each gives a ``candidate`` at its best
parameters. Their ``average`` and an ``allowance`` for all of them being wrong make a ``posterior``.
"""

from pn_torch.inference.result import Result

__all__ = ["Result"]
