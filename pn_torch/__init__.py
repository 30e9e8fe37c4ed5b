"""Probabilistic numerics for PyTorch, GPyTorch and BoTorch.

As in BoTorch, each name loads on first use, so a script pays only for the layers that it needs.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pn_torch import families, kernels, losses, operators, quantities, test_functions
    from pn_torch.decisions import Constraint, Decision, DecisionStudy, maximize, minimize
    from pn_torch.design.acquisition import (
        optimal_design,
        qAOptimality,
        qBayesRisk,
        qBPN,
        qCOptimality,
        qDOptimality,
        qEOptimality,
        qInformationGain,
        qIntegratedKnowledgeGradient,
        qSimulated,
        qUncertaintySampling,
    )
    from pn_torch.design.criteria import FiniteProblem, SimulatedProblem
    from pn_torch.embeddings import (
        embedding_method,
        kernel_mean,
        kernel_variance,
        register_embedding,
    )
    from pn_torch.evidence import Evidence, log_evidence
    from pn_torch.functionals import Evaluation, Functional, Integral
    from pn_torch.inference import Result
    from pn_torch.measures import (
        Categorical,
        Draws,
        Empirical,
        Gaussian,
        GaussianCopula,
        Lebesgue,
        Measure,
        Mixture,
        Product,
        Uniform,
        UniformSphere,
        as_measure,
    )
    from pn_torch.methods.decisions import qQuantityKnowledgeGradient
    from pn_torch.methods.evidence import LogGP, SquareRootGP
    from pn_torch.methods.pde import (
        Condition,
        Dirichlet,
        Initial,
        Neumann,
        PDESolution,
        Periodic,
        Robin,
        boundary_of,
        solve_pde,
    )
    from pn_torch.models import (
        FunctionalGP,
        IntegratedModel,
        KroneckerGP,
        LatticeGP,
        LinearRegression,
        MultiOutputGP,
        PolynomialMean,
        posterior_of,
    )
    from pn_torch.multi_fidelity import (
        integrate_multi_fidelity,
        integrate_multi_fidelity_data,
        integrate_multilevel,
    )
    from pn_torch.propagation import propagate
    from pn_torch.quadrature import integrate, integrate_data, integrate_model
    from pn_torch.quantities.acquisition import qQuantityRisk
    from pn_torch.related import (
        RelatedResult,
        RelatedStudy,
        integrate_related,
        integrate_related_data,
    )
    from pn_torch.saving import load
    from pn_torch.study import IntegrandError, JournalError, Study, Trial

__version__ = "0.3.0"

__all__ = [
    "Condition",
    "Constraint",
    "Decision",
    "DecisionStudy",
    "Dirichlet",
    "Categorical",
    "Draws",
    "Empirical",
    "Evaluation",
    "Evidence",
    "FiniteProblem",
    "Functional",
    "FunctionalGP",
    "Gaussian",
    "GaussianCopula",
    "Initial",
    "Integral",
    "IntegrandError",
    "IntegratedModel",
    "JournalError",
    "KroneckerGP",
    "LatticeGP",
    "Lebesgue",
    "LinearRegression",
    "LogGP",
    "Measure",
    "Mixture",
    "MultiOutputGP",
    "Neumann",
    "PDESolution",
    "Periodic",
    "PolynomialMean",
    "Product",
    "RelatedResult",
    "RelatedStudy",
    "Result",
    "Robin",
    "SimulatedProblem",
    "SquareRootGP",
    "Study",
    "Trial",
    "Uniform",
    "UniformSphere",
    "as_measure",
    "boundary_of",
    "embedding_method",
    "families",
    "integrate",
    "integrate_data",
    "integrate_model",
    "integrate_multi_fidelity",
    "integrate_multi_fidelity_data",
    "integrate_multilevel",
    "integrate_related",
    "integrate_related_data",
    "kernel_mean",
    "kernel_variance",
    "kernels",
    "load",
    "log_evidence",
    "losses",
    "maximize",
    "minimize",
    "operators",
    "optimal_design",
    "posterior_of",
    "propagate",
    "qAOptimality",
    "qBPN",
    "qBayesRisk",
    "qCOptimality",
    "qDOptimality",
    "qEOptimality",
    "qInformationGain",
    "qIntegratedKnowledgeGradient",
    "qQuantityKnowledgeGradient",
    "qQuantityRisk",
    "qSimulated",
    "qUncertaintySampling",
    "quantities",
    "register_embedding",
    "solve_pde",
    "test_functions",
]

# The modules that the names above come from, lowest layer first.
_HOMES = (
    "measures functionals embeddings models design.criteria design.acquisition inference "
    "quantities.acquisition methods.evidence methods.pde saving study quadrature "
    "propagation multi_fidelity evidence related methods.decisions decisions"
)


def _load(name: str) -> Any:
    if name.isidentifier() and importlib.util.find_spec(f"pn_torch.{name}"):
        return importlib.import_module(f"pn_torch.{name}")
    for home in _HOMES.split() if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"pn_torch.{home}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'pn_torch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would accept any name
    __getattr__ = _load
