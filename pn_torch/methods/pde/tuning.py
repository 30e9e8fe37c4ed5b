"""The numbers of the PDE's fit and band."""

from typing import NamedTuple

from pn_torch.inference.fit import Effort


class Tuning(NamedTuple):
    """Chosen on the 41 problems of ``python -m benchmarks.pde suite nodes convergence``.

    Attributes:
        searched: Lengthscales are searched on at most this many rows.
        effort: How hard. Rounding makes the score of a smooth kernel noisy, so not very.
            With no margin, a polynomial mean is tried only once RBF has won without it.
        starts: The number of lengthscales that are scanned first.
        prior_width: The prior standard deviation of a log lengthscale.
        longest: The longest lengthscale, in widths of the box.
        shortest: The shortest is a + b / (nu - order) spacings, for these a and b.
        reference: The log lengthscale of the kernel that is not fitted, above the shortest.
        degree: The largest degree of a polynomial mean.
        rows_per_coefficient: The fewest rows for each of its coefficients.
        interpolation: A fit may miss its own data by this share of the solution's variation.
        consistency: It may miss a known smooth solution by this share of that one's.
        anisotropy: On a grid, the lengthscales may differ by about this factor.
        leverage: Without a node that the problem cannot do without, such as an end of an interval,
            the variance explodes. That says nothing about the full solution, so one node may add
            this multiple at most.
        few: Residuals at n nodes are themselves uncertain, and count 1 + few / n times.
        typical: The share of the median jackknife that is added everywhere.
        typical_on_grid: The same on a grid, whose nodes all miss a feature in the same way.
        decisive: A rival loses its say in the band once its score is this far below the best.
    """

    searched: int = 600
    effort: Effort = Effort(evaluations=10, tolerance=1e-2, margin=0.0, settled=0.0)
    starts: int = 4
    prior_width: float = 1.5
    longest: float = 20.0
    shortest: tuple[float, float] = (1.2, 1.4)
    reference: float = 0.5
    degree: int = 8
    rows_per_coefficient: int = 3
    interpolation: float = 1e-5
    consistency: float = 0.2
    anisotropy: float = 2.5
    leverage: float = 12.0
    few: float = 8.0
    typical: float = 0.25
    typical_on_grid: float = 2.0
    decisive: float = 1.5


TUNING = Tuning()
