"""Problems with known answers."""

from pn_torch.test_functions.assorted import development_suite, held_out_suite
from pn_torch.test_functions.classic import GENZ_FAMILIES, borehole, genz, keister
from pn_torch.test_functions.problem import Problem

__all__ = [
    "GENZ_FAMILIES",
    "Problem",
    "borehole",
    "development_suite",
    "genz",
    "held_out_suite",
    "keister",
]
