"""Any supported model as a process."""

from __future__ import annotations

from typing import Any

from pn_torch.functionals import Functional
from pn_torch.models.process import Marginal, Process


def as_process(model: Any) -> Process:
    """The model's posterior, frozen at its present hyperparameters."""
    return model.process()


def posterior_of(model: Any, functional: Functional) -> Marginal:
    """The posterior of a functional."""
    return model.posterior_of(functional)
