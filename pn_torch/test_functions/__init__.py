"""Problems with known answers."""

from pn_torch.test_functions.assorted import development_suite, held_out_suite
from pn_torch.test_functions.classic import GENZ_FAMILIES, borehole, genz, keister
from pn_torch.test_functions.fidelities import forrester_pair, step_pair
from pn_torch.test_functions.illumination import Illumination, camera_path, procedural_sky
from pn_torch.test_functions.problem import Problem

__all__ = [
    "GENZ_FAMILIES",
    "Illumination",
    "Problem",
    "borehole",
    "camera_path",
    "development_suite",
    "forrester_pair",
    "genz",
    "held_out_suite",
    "keister",
    "procedural_sky",
    "step_pair",
]
