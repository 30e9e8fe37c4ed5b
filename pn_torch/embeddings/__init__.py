"""The prior covariance of two functionals under a kernel."""

# Importing a kernel family registers its rules.
from pn_torch.embeddings import (  # noqa: F401
    brownian,
    matern,
    periodic,
    polynomial,
    radial,
    rbf,
    shift_invariant,
    sphere,
    structure,
)
from pn_torch.embeddings.covariance import (
    covariance,
    discretized,
    embedding_method,
    kernel_mean,
    kernel_variance,
    make_exact,
)
from pn_torch.embeddings.outputs import num_outputs, output_structure
from pn_torch.embeddings.pair import Method
from pn_torch.embeddings.registry import register_embedding, registered_kernels
from pn_torch.embeddings.separable import Factor, separable

__all__ = [
    "Factor",
    "Method",
    "covariance",
    "discretized",
    "embedding_method",
    "kernel_mean",
    "kernel_variance",
    "make_exact",
    "num_outputs",
    "output_structure",
    "register_embedding",
    "registered_kernels",
    "separable",
]
