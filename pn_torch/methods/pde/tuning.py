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
        short: Likewise for the RBF kernels that are tried on a problem that amplifies.
        degree: The largest degree of a polynomial mean.
        rows_per_coefficient: The fewest rows for each of its coefficients.
        interpolation: A fit may miss its own data by this share of the solution's variation.
        anisotropy: On a grid, the lengthscales may differ by about this factor.
        leverage: Without a node that the problem cannot do without, such as an end of an interval,
            the variance explodes. That weights nothing about the full solution, so one node may add
            this multiple at most.
        few: Residuals at n nodes are themselves uncertain, and count 1 + few / n times.
        typical: The share of the check's error, and of the median jackknife, that is everywhere.
        typical_on_grid: The same on a grid, whose nodes all miss a feature in the same way.
        rounding: The solution's own rounding error, in units of its largest value's last digit.
        decisive: Another kernel drops out of the band once its score is this far below the best.
    """

    searched: int = 600
    effort: Effort = Effort(evaluations=10, tolerance=1e-2, margin=0.0, settled=0.0)
    starts: int = 4
    prior_width: float = 1.5
    longest: float = 20.0
    shortest: tuple[float, float] = (1.2, 1.4)
    reference: float = 0.5
    short: tuple[float, ...] = (0.5, 0.9, 1.3)
    degree: int = 8
    rows_per_coefficient: int = 3
    interpolation: float = 1e-5
    anisotropy: float = 2.5
    leverage: float = 12.0
    few: float = 8.0
    typical: float = 0.25
    typical_on_grid: float = 2.0
    rounding: float = 64.0
    decisive: float = 1.5


TUNING = Tuning()


class CheckTuning(NamedTuple):
    """Chosen on ``python -m benchmarks.pde generated --seed 0``.

    Attributes:
        terms: The least number of polynomials in one input and in more, and the largest.
        scattered: Their highest degree at the user's points, or at nodes.
        points_per_term: The rows for each polynomial.
        points: The fewest rows of the equation in a box.
        cells: The most cells in a box.
        per_cell: The values that are asked for in each.
        rough: A cell is rough if a quadratic misses them by this many times the average.
        refined: The most such cells.
        peak: A row's size over its leading terms' counts up to this many times the median.
        resolution: Polynomials follow wave numbers up to this share of their degree.
        smooth: The highest degree of a residual that counts as smooth.
        left: The degree rises while the polynomials leave this share of a constant source.
        lost: The factor on what the check misses, if no degree follows the operator.
        spare: The fewest rows beyond a polynomial mean's coefficients, for residuals to mean much.
        boundary_share: The most polynomials on the boundary for each of the user's points there.
        amplified: A function with a higher gain gets an error of its own. Poisson's is about 1.
        modes: The most such functions.
        mean_share: The most coefficients of a polynomial mean for each row, if there are any.
        rising: A gain has not settled if a sixth of the degrees raise it by this factor.
        unsettled: Such a gain, or that of short waves, raises the degree from here on.
        unbounded: It is refused from here on, even if it rose only in the last sixth.
        singular: Any gain is refused from here on, where rounding decides.
        margin: An interpolated value may be wrong by this many of its standard deviations.
    """

    terms: tuple[int, int, int] = (64, 370, 900)
    scattered: int = 48
    points_per_term: int = 4
    points: int = 1400
    cells: int = 729
    per_cell: int = 64
    rough: float = 8.0
    refined: int = 32
    peak: float = 3.0
    resolution: float = 0.7
    smooth: int = 4
    left: float = 0.1
    lost: float = 2.0
    spare: int = 8
    boundary_share: float = 0.6
    amplified: float = 10.0
    modes: int = 16
    mean_share: float = 0.7
    rising: float = 2.0
    unsettled: float = 3.0
    unbounded: float = 1e3
    singular: float = 1e11
    margin: float = 3.0


class StageTuning(NamedTuple):
    """Chosen on ``python -m benchmarks.pde added``.

    Attributes:
        growth: Each stage adds this share of the nodes so far.
        default_growth: The same with no tolerance.
        followed: With none, the check's error may be this share of the solution's spread.
        stalled: Or this share, if twice the nodes have not halved it, as beside a singularity. That
            is only for several inputs, where a stage is slow.
        default: And the nodes may grow to these numbers, in one input and in more.
        even: The share of the new nodes that fill gaps, in a problem that amplifies.
        pool: The even candidates for each condition and for the equation, and as many dense ones.
        most: The default limit on the nodes, as a multiple of the first ones.
        peak: A slope that is this many times its average marks a layer.
        thickness: The layer's thickness, in half-widths of that peak.
    """

    growth: float = 0.35
    default_growth: float = 1.0
    followed: float = 0.01
    stalled: float = 0.1
    default: tuple[int, int] = (600, 1000)
    even: float = 0.25
    pool: int = 1024
    most: int = 4
    peak: float = 5.0
    thickness: float = 2.0


CHECK, STAGES = CheckTuning(), StageTuning()
