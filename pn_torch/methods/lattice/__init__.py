"""Large budgets: a dense fit on the first nodes, and a scrambled net or lattices for the rest."""

from pn_torch.methods.lattice.strategy import SWITCH, WithLattices

__all__ = ["SWITCH", "WithLattices"]
