"""Linear functionals in one normal form.

A functional is a stack of blocks. A block is a sum of terms. A term is a coefficient times an
output times an atom, and an atom is a derivative at points, an integral, or both at once over
different inputs.
"""

from pn_torch.functionals.algebra import Functional
from pn_torch.functionals.basic import Evaluation, Integral, as_functional
from pn_torch.functionals.terms import Atom, Block, Term, as_outputs, block_shape

__all__ = [
    "Atom",
    "Block",
    "Evaluation",
    "Functional",
    "Integral",
    "Term",
    "as_functional",
    "as_outputs",
    "block_shape",
]
