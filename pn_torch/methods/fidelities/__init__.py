"""Integrals from several levels or fidelities, each fitted by the default inference."""

from pn_torch.methods.fidelities.autoregression import best_fidelity, fit_fidelities
from pn_torch.methods.fidelities.levels import multilevel
from pn_torch.methods.fidelities.strategy import MultiFidelity

__all__ = ["MultiFidelity", "best_fidelity", "fit_fidelities", "multilevel"]
