"""What we integrate against."""

from pn_torch.measures import from_scipy, from_torch  # noqa: F401  (they register conversions)
from pn_torch.measures.alignment import aligned
from pn_torch.measures.base import (
    BATCHES,
    Measure,
    MeasureLike,
    NoExactRule,
    as_measure,
    batch_error,
)
from pn_torch.measures.box import Lebesgue, Uniform
from pn_torch.measures.categorical import Categorical
from pn_torch.measures.composite import Mixture, Product
from pn_torch.measures.continuous import Continuous
from pn_torch.measures.copula import GaussianCopula
from pn_torch.measures.draws import Draws, cautions_of, draws_in, widening_of
from pn_torch.measures.empirical import Empirical, discretize
from pn_torch.measures.gaussian import Gaussian
from pn_torch.measures.sphere import UniformSphere

__all__ = [
    "BATCHES",
    "Categorical",
    "Continuous",
    "Draws",
    "Empirical",
    "Gaussian",
    "GaussianCopula",
    "Lebesgue",
    "Measure",
    "MeasureLike",
    "Mixture",
    "NoExactRule",
    "Product",
    "Uniform",
    "UniformSphere",
    "aligned",
    "as_measure",
    "batch_error",
    "cautions_of",
    "discretize",
    "draws_in",
    "widening_of",
]
