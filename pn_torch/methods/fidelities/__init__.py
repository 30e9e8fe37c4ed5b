"""Integrals from several levels or fidelities, each fitted by the default inference."""

from pn_torch.methods.fidelities.levels import multilevel
from pn_torch.methods.fidelities.limit import as_steps
from pn_torch.methods.fidelities.strategy import MultiFidelity, fit_levels

__all__ = ["MultiFidelity", "as_steps", "fit_levels", "multilevel"]
