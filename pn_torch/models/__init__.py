"""BoTorch models that condition on functionals, and the read-only view of a user's model."""

from pn_torch.gp.means import PolynomialMean
from pn_torch.models import paths  # noqa: F401  (registers them with BoTorch)
from pn_torch.models.base import ProcessModel
from pn_torch.models.functional_gp import FunctionalGP
from pn_torch.models.integrated import IntegratedModel
from pn_torch.models.lattice import LatticeGP
from pn_torch.models.linear import LinearRegression
from pn_torch.models.model_list import ModelListGP
from pn_torch.models.multi_output import KroneckerGP, MultiOutputGP
from pn_torch.models.view import as_process, posterior_of

__all__ = [
    "FunctionalGP",
    "IntegratedModel",
    "KroneckerGP",
    "LatticeGP",
    "LinearRegression",
    "ModelListGP",
    "MultiOutputGP",
    "PolynomialMean",
    "ProcessModel",
    "as_process",
    "posterior_of",
]
