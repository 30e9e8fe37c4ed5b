"""The chance that a run fails."""

from __future__ import annotations

from dataclasses import dataclass

from pn_torch.quantities.base import Quantity


@dataclass(frozen=True)
class Failure(Quantity):
    """The chance that a run fails: the mass of any region where runs do, and any stray failures.

    It is one number, however many outputs there are. If none of n runs has failed it is 0, with an
    interval up to 3 / n.

    Example:
        >>> f = lambda X: (X - 0.2).sqrt()
        >>> result = pn.integrate(f, pn.Uniform(0, 1), budget=24, catch=ValueError)
        >>> round(result.estimate(pn.quantities.Failure()).mean.item(), 1)
        0.2
    """

    name = "Chance of failure"
    bounds = (0.0, 1.0)
    moments = -1
    of_runs = True
