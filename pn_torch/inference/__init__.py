"""The default inference, from a table of values to a result.

``fit`` standardises the ``data`` and makes a ``candidate`` of each of the kernel ``families``.
``averaging`` weighs them, ``rule`` integrates each, and ``allowance`` and ``tails`` add what
they all miss.
"""

from pn_torch.inference.fit import Inference
from pn_torch.inference.result import Result

__all__ = ["Inference", "Result"]
