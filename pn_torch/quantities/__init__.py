"""What can be asked about an output f(X) beyond its mean, for X from a measure.

``result.estimate(quantity)`` answers from the values in hand, and :func:`~pn_torch.propagate`
chooses the nodes for the answer.
"""

from pn_torch.quantities.base import Quantity
from pn_torch.quantities.failure import Failure
from pn_torch.quantities.indices import SobolIndices
from pn_torch.quantities.moments import Mean, StdDev
from pn_torch.quantities.probability import Probability
from pn_torch.quantities.quantiles import ExpectedShortfall, Quantile
from pn_torch.quantities.summary import Summary

__all__ = [
    "ExpectedShortfall",
    "Failure",
    "Mean",
    "Probability",
    "Quantile",
    "Quantity",
    "SobolIndices",
    "StdDev",
    "Summary",
]
