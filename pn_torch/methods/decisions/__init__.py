"""The decision x with the best value of a quantity of f(x, w), or of f(x + w).

A ``problem`` says what is wanted. Each of its quantities is a ``score`` of x, to first order in f.
The ``shortlist`` holds the best decision and its challengers, and the ``knowledge`` gradient says
which value of f would help most to choose among them. The ``strategy`` runs that to a ``result``.
"""

from pn_torch.methods.decisions.knowledge import qQuantityKnowledgeGradient
from pn_torch.methods.decisions.problem import Constraint, Problem
from pn_torch.methods.decisions.result import Decision
from pn_torch.methods.decisions.strategy import Deciding

__all__ = ["Constraint", "Deciding", "Decision", "Problem", "qQuantityKnowledgeGradient"]
