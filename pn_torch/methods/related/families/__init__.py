"""Families for a table whose last columns are those of its rows. Most are k(x, x') B(t, t').

Source: Xi, Briol and Girolami (2018), *Bayesian Quadrature for Multiple Related Integrals*.
"""

from pn_torch.methods.related.families.aligned import Aligned
from pn_torch.methods.related.families.base import is_sphere
from pn_torch.methods.related.families.labels import Coregionalized, Exchangeable
from pn_torch.methods.related.families.separable import Separable

__all__ = ["Aligned", "Coregionalized", "Exchangeable", "Separable", "is_sphere"]
