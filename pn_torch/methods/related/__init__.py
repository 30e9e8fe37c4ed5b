"""Integrals of f(x, t) over x for many rows t, from one fit over (x, t)."""

from pn_torch.methods.related.result import RelatedResult
from pn_torch.methods.related.rows import Rows
from pn_torch.methods.related.strategy import Related

__all__ = ["Related", "RelatedResult", "Rows"]
