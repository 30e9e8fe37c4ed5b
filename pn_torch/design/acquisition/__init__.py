"""The design criteria as BoTorch acquisition functions, and the search for optimal nodes."""

from pn_torch.design.acquisition.base import DesignAcquisition
from pn_torch.design.acquisition.classical import (
    qAOptimality,
    qCOptimality,
    qDOptimality,
    qEOptimality,
    qInformationGain,
    qUncertaintySampling,
)
from pn_torch.design.acquisition.knowledge import qIntegratedKnowledgeGradient
from pn_torch.design.acquisition.risk import qBayesRisk, qBPN
from pn_torch.design.acquisition.search import optimal_design
from pn_torch.design.acquisition.simulated import qSimulated

__all__ = [
    "DesignAcquisition",
    "optimal_design",
    "qAOptimality",
    "qBPN",
    "qBayesRisk",
    "qCOptimality",
    "qDOptimality",
    "qEOptimality",
    "qInformationGain",
    "qIntegratedKnowledgeGradient",
    "qSimulated",
    "qUncertaintySampling",
]
