"""Integrals from several levels or fidelities, each fitted by the default inference."""

from pn_torch.estimate.fidelities.autoregression import best_fidelity, fit_fidelities
from pn_torch.estimate.fidelities.levels import multilevel
from pn_torch.estimate.fidelities.strategy import MultiFidelity

__all__ = ["MultiFidelity", "best_fidelity", "fit_fidelities", "multilevel"]
