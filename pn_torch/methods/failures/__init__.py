"""Runs that fail: where they do, how nodes keep away, and what a result must admit."""

from pn_torch.methods.failures.admission import NOT_FINITE, admitted, estimate, reported
from pn_torch.methods.failures.avoidance import at_edge, propose
from pn_torch.methods.failures.learning import learnt

__all__ = ["NOT_FINITE", "admitted", "at_edge", "estimate", "learnt", "propose", "reported"]
