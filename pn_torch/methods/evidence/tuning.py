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
    trend: LogNormal = LogNormal(0.3, 2.0)


class Search(NamedTuple):
    """The trust-region search. Lengths are in the region's radii, and depths in its edge's."""

    #: The first radius, in prior standard deviations.
    first_radius: float = 0.3
    #: The region holds about this many nodes for each input.
    neighbours: float = 0.81
    #: Prior sizes of the fit's linear, radial, axis-aligned, quadratic and cubic terms.
    amplitudes: tuple[float, ...] = (2.8, 0.65, 0.85, 0.28, 0.33)
    #: A node's misfit, per radius cubed and per depth to the power 3/2.
    far: float = 0.013
    deep: float = 0.01
    #: Depths beyond this count by their logarithm.
    knee: float = 300.0
    #: Each of the last so many batches stretches the region by this power of a Hessian of at most
    #: this condition. The first also does so along the axes. No axis is shorter than the last.
    memory: int = 24
    stretch: float = 0.34
    condition: float = 15.0
    first_stretch: float = 0.22
    flattest: float = 1e-5
    #: The most length of the long step, and the short one's share of its length.
    long: float = 2.2
    short: float = 0.33
    #: Probes start at this share of the short step, and have this share of the long one's length.
    probe_center: float = 0.83
    probe: float = 0.2
    #: They are lengthened until they fall by this many nats for each input, but at most to this:
    #: without noise, and with it.
    probe_depth: float = 0.5
    longest_probe: tuple[float, float] = (0.3, 2.0)
    #: A climb goes on while its last 3d/2 nodes or so gained this many nats.
    settled: float = 2.0
    #: No search is needed if a quadratic has at most this relative error.
    exact: float = 1e-3
    #: A local maximum is climbed if its depth is at most so many times the drop to its neighbours.
    promise: float = 2.0


class Modes(NamedTuple):
    """The search for other modes. Shares are of the budget."""

    #: The most share for mirror images, and for each ray; the usual number of rays.
    mirrors: float = 1 / 10
    ray: float = 1 / 32
    rays: int = 2
    #: Where a ray's nodes lie, from the peak to a draw from the prior; and one more on the first.
    places: tuple[float, ...] = (0.18, 0.38, 0.65, 1.0)
    check: float = 0.82
    #: A valley is at least so many nats deep, plus so many standard deviations of the noise.
    valley: float = 0.5
    noise: float = 4.0
    #: A peak is low if a third of the rays end within so many bulk depths of it, or within so
    #: many nats for each observation that a scale has.
    low: float = 2.0
    low_per_count: float = 4.0
    #: The share of the rays with a valley that makes a low peak part of a rough plateau.
    rugged: float = 0.33
    #: A transect's length in normal scores, its nodes, the least second difference of the depth's
    #: logarithm that counts, the most transects, and the excess of inflections that ends them.
    length: float = 5.5
    nodes: int = 12
    bend: float = 1 / 300
    transects: int = 4
    decisive: int = 2
    #: So many climbs must meet a known mode: if the fit is poor, and if there are ripples.
    repeats: tuple[int, int] = (2, 4)
    #: A point lies on a peak within so many times its best nodes' spread. Two climbs have met if
    #: one ends there, and within so many bulk depths.
    within: float = 2.5
    met: float = 0.3
    #: This search begins at the first share. Transects end at the second, and climbs at the third.
    shares: tuple[float, float, float] = (0.36, 0.72, 0.8)
    #: Transects go on to this share while they lean to ripples.
    undecided: float = 0.9
    #: A node on another mode's flank counts down to so many bulk depths, and so many with a start.
    deepest: tuple[float, float] = (4.0, 2.0)
    #: The most starts, and the most high mirror images, that are each followed up.
    starts: int = 8
    images: int = 2
    #: The nodes rule out a higher mode if at most this share of the supposed ones would not show.
    open: float = 0.3
    #: A line is rugged with so many valleys, and stays open while a peak could hide in this share.
    valleys: int = 3
    hidden: float = 0.05


class Tuning(NamedTuple):
    """Chosen on the development models of ``benchmarks/evidence_real.py`` and a few like them, and
    on the seeds below 100 of ``benchmarks/evidence.py``.
    """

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
    polynomial: tuple[float, ...] = (0, 3.5, 0, -1.5, 0, 0, 0, 3.0, 0, -3.0)
    #: And those for a trend that leaves little, or next to nothing.
    trended: tuple[tuple[float, ...], ...] = (
        (-1.5, -1.0, -0.7, -0.7, 0, 0, 0, 0, 0, 0.6),
        (-3.0, -3.0, -2.5, -2.5, -1.0, 0, 0, 0, 0, 0.6),
    )
    #: Below so many frame depths a value is mostly misfit, and below so many it is minus infinity.
    deep: float = 2.0
    cutoff: float = 1e3
    #: A prediction whose standard deviation is more nats than this is left out of the sum.
    vague: float = 3.0
    #: Trials of a fit that only chooses nodes, and of one that gives the result.
    quick: int = 16
    thorough: int = 60
    #: A fit of more trials than this follows both starts, and any fit stops at this gain.
    one_start: int = 40
    gain: float = 0.003

    # The design.
    search: Search = Search()
    modes: Modes = Modes()
    #: No coordinate passes the larger of this, and ``stride`` times (1 + that of the best node).
    prior_reach: float = 4.5
    stride: float = 1.75
    #: A share u / (u + c s) of a stage explores, for the unseen modes' share u and the model's
    #: leave-one-out standard deviation s. This is c, and then come the limits of that share.
    exploitation: float = 3.0
    exploration: tuple[float, float] = (0.1, 0.85)
    #: Standard deviations of optimism, and the most that it adds, in frame depths.
    optimism: float = 2.0
    ceiling: float = 0.3
    #: A rise above the best value counts by its logarithm beyond so many nats.
    rise: float = 2.0
    #: The peak's wider surroundings lie about so many bulk depths down.
    surroundings: float = 1.3
    #: The model is trusted no farther from the best nodes than so many times their spread.
    trust: float = 3.0
    #: Once the best nodes predict each other to this many nats, more turns go to optimism.
    known: float = 0.05

    # The interval.
    #: The shares that may all have one sign: of the GP's pointwise errors, and of its residuals.
    common: float = 0.2
    common_residual: float = 0.3
    #: Nodes within so many bulk depths fix the peak's shape. So many are needed for each of a
    #: quadratic's coefficients, and with none the error is so many nats for each input.
    near: float = 6.0
    spare: float = 1.3
    freedom: float = 0.25
    #: A rise within this last share of the nodes counts so many times at this residual.
    lately: float = 0.25
    further: float = 2.5
    lost: float = 0.5
    #: The probability of a further mode before any ray, and the number of rays that it is worth.
    unseen_chance: tuple[float, float] = (0.3, 3.0)
    #: The equally likely widths of such a mode, beside the known one's.
    unseen_widths: tuple[float, ...] = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
    #: A node shows a mode down to so many bulk depths below its top.
    shows: float = 2.0
    #: The error, in nats, while a local maximum has not been climbed. So large a part is flagged.
    other_mode: float = 0.5
    #: Fitting the hyperparameters makes the residuals look this many times smaller than errors.
    inflation: float = 2.5
    #: The factor on the errors of the fit that the posterior's batches differ by.
    tilt: float = 1.2
    #: The degrees of freedom of the result.
    dof: float = 5.0


TUNING = Tuning()
