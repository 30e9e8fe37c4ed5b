"""Every tuned number of the evidence."""

from __future__ import annotations

from typing import NamedTuple


class LogNormal(NamedTuple):
    """A prior, by its median and the standard deviation of its logarithm."""

    median: float
    width: float


class Priors(NamedTuple):
    """The hyperparameters of a peak. The first six are in nats per nat of the frame's depth."""

    quadratic: LogNormal = LogNormal(0.4, 2.0)
    smooth: LogNormal = LogNormal(0.4, 3.0)
    rough: LogNormal = LogNormal(0.05, 3.0)
    misfit: LogNormal = LogNormal(0.007, 3.0)
    nugget: LogNormal = LogNormal(1e-4, 2.5)
    knee: LogNormal = LogNormal(1.0, 0.8)
    power: LogNormal = LogNormal(1.0, 0.8)
    smooth_length: LogNormal = LogNormal(1.6, 0.7)
    rough_length: LogNormal = LogNormal(1.3, 0.7)


class Tuning(NamedTuple):
    """Chosen with ``benchmarks/evidence.py``, on its development models and on seeds below 100."""

    # The model.
    #: A value that lies this many nats below another counts for under 1% of it.
    negligible: float = 5.0
    priors: Priors = Priors()
    #: The prior of the nugget, if the values are said to be noisy.
    noise: LogNormal = LogNormal(0.05, 1.5)
    #: The prior standard deviation of each entry of the logarithm of the kernel's metric.
    metric_width: float = 0.5
    #: The fixed amplitudes of the kernel's linear and radial parts.
    linear: float = 2.0
    radial: float = 1.0
    #: A second start, in prior widths: a smooth part so long that it is nearly a polynomial.
    polynomial: tuple[float, ...] = (0, 3.5, 0, -1.5, 0, 0, 0, 3.0, 0)
    #: Below so many frame depths a value is mostly misfit, and below so many it is minus infinity.
    deep: float = 2.0
    bottomless: float = 1e3
    #: A prediction whose standard deviation is more nats than this is left out of the sum.
    vague: float = 3.0
    #: Trials of a fit that only chooses nodes, and of one that gives the result.
    quick: int = 25
    thorough: int = 80
    #: A fit of more trials than this follows both starts, and any fit stops at this gain.
    one_start: int = 40
    gain: float = 0.003

    # The design.
    #: Standard deviations of optimism, and the most that it adds, in frame depths.
    optimism: float = 2.0
    ceiling: float = 0.3
    #: The power of the likelihood that stands for the peak's wider surroundings.
    heat: float = 0.15
    #: Once the best nodes predict each other to this many nats, more turns go to optimism.
    known: float = 0.05

    # The interval.
    #: The share of the pointwise errors that may all have one sign.
    common: float = 0.2
    #: Fitting the hyperparameters makes the residuals look this many times smaller than errors.
    flattery: float = 2.5
    #: The degrees of freedom of the result.
    dof: float = 5.0


TUNING = Tuning()
