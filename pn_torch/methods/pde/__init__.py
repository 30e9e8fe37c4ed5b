"""Linear PDEs by collocation: conditions, nodes, the fit, and the one-call entry point."""

from pn_torch.methods.pde.conditions import Condition, Dirichlet, Initial, Neumann, Periodic, Robin
from pn_torch.methods.pde.nodes import boundary_of
from pn_torch.methods.pde.solution import PDESolution
from pn_torch.methods.pde.solve import solve_pde

__all__ = [
    "Condition",
    "Dirichlet",
    "Initial",
    "Neumann",
    "PDESolution",
    "Periodic",
    "Robin",
    "boundary_of",
    "solve_pde",
]
