"""Linear PDEs by collocation: conditions, nodes, the fit, and the one-call entry point."""

from pn_torch.pde.conditions import Condition, Dirichlet, Initial, Neumann, Robin
from pn_torch.pde.nodes import boundary_of
from pn_torch.pde.solve import PDESolution, solve_pde

__all__ = [
    "Condition",
    "Dirichlet",
    "Initial",
    "Neumann",
    "PDESolution",
    "Robin",
    "boundary_of",
    "solve_pde",
]
