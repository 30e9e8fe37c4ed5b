"""Test simulators from the uncertainty-quantification literature, with their input laws.

Tune on ``development()`` and report on ``held_out()``, which is the second half of this file.
The outputs' means and standard deviations are stored in ``simulators.json``. To compute them
again, and check each against scrambled Sobol points, run
``python -m benchmarks.problems.simulators``.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch
from numpy import cos, exp, log, pi, sin, sqrt
from scipy import integrate, linalg, special, stats

import pn_torch as pn
from pn_torch.test_functions import Problem

REFERENCES = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class Simulator(Problem):
    """A problem whose ``integral`` is the mean of its output.

    Attributes:
        stddev: The standard deviation of the output.
        inputs: The independent inputs, as frozen SciPy distributions.
    """

    stddev: float
    inputs: tuple = field(repr=False)


@dataclass
class Model:
    """A formula with one NumPy array for each input, and the way to its mean and variance.

    That is ``exact``, or else a product of Gauss rules with ``orders`` nodes in each input.
    """

    name: str
    formula: Callable
    inputs: list
    orders: int | tuple[int, ...] = 400
    exact: tuple[float, float] | None = None


def development() -> list[Simulator]:
    """The simulators to tune on, in 1 to 30 inputs."""
    return _simulators(_development_models())


def held_out() -> list[Simulator]:
    """The simulators to report on, in 1 to 30 inputs."""
    return _simulators(_held_out_models())


def _simulators(models):
    references = json.loads(REFERENCES.read_text())
    return [
        Simulator(
            model.name,
            partial(on_columns, model.formula),
            _measure(model.inputs),
            *references[model.name],
            tuple(model.inputs),
        )
        for model in models
    ]


def on_columns(formula, X):
    """The values at ``n x d`` points of a formula that takes one NumPy array for each input."""
    return torch.as_tensor(formula(*X.detach().cpu().numpy().T)).to(X)


def _measure(inputs):
    if all(law.dist.name == "uniform" for law in inputs):
        return pn.Uniform(*np.transpose([law.support() for law in inputs]))
    return pn.Product(*inputs) if len(inputs) > 1 else pn.measures.as_measure(inputs[0])


# Input laws, by the parameters that papers quote.

normal = stats.norm


def uniform(lower, upper):
    return stats.uniform(lower, upper - lower)


def box(*bounds):
    return [uniform(*pair) for pair in bounds]


def cube(dim, lower=0, upper=1):
    return [uniform(lower, upper)] * dim


def triangular(lower, upper):
    return stats.triang(0.5, lower, upper - lower)


def lognormal(mean, variation):
    return stats.lognorm(sqrt(log(1 + variation**2)), scale=mean / sqrt(1 + variation**2))


def gumbel(mean, stddev):
    scale = stddev * sqrt(6) / pi
    return stats.gumbel_r(mean - np.euler_gamma * scale, scale)


def truncated_normal(location, scale, lower, upper):
    return stats.truncnorm((lower - location) / scale, (upper - location) / scale, location, scale)


class TruncatedGumbel(stats.rv_continuous):
    """The standard Gumbel law between ``a`` and ``b``."""

    def _argcheck(self, a, b):
        return a < b

    def _get_support(self, a, b):
        return a, b

    def _pdf(self, x, a, b):
        return exp(-x - exp(-x)) / (exp(-exp(-b)) - exp(-exp(-a)))

    def _cdf(self, x, a, b):
        return (exp(-exp(-x)) - exp(-exp(-a))) / (exp(-exp(-b)) - exp(-exp(-a)))

    def _ppf(self, u, a, b):
        return -log(-log((1 - u) * exp(-exp(-a)) + u * exp(-exp(-b))))


def truncated_gumbel(location, scale, lower, upper):
    ends = (lower - location) / scale, (upper - location) / scale
    return TruncatedGumbel(name="truncgumbel")(*ends, location, scale)


# References.


def _product_moments(means, squares):
    """The mean and variance of a product, from the first two moments of independent factors."""
    return np.prod(means), np.prod(squares) - np.prod(means) ** 2


def _product_model(name, inputs, factor=1.0):
    moments = [[factor, *(law.mean() for law in inputs)]]
    moments.append([factor**2, *(law.var() + law.mean() ** 2 for law in inputs)])
    return Model(name, lambda *x: factor * math.prod(x), inputs, exact=_product_moments(*moments))


def _panels(lower, upper, panels, order):
    nodes, weights = special.roots_sh_legendre(order)
    nodes = (np.arange(panels)[:, None] + nodes).ravel() / panels
    return lower + (upper - lower) * nodes, np.tile(weights, panels) / panels


def _gauss_rule(law, order):
    """Nodes and weights for a law. A uniform law of a high order gets 50 equal panels."""
    if law.dist.name == "uniform":
        return _panels(*law.support(), *((50, order // 50) if order > 200 else (1, order)))
    order = min(order, 60)
    if law.dist.name in ("norm", "lognorm"):
        z, weights = special.roots_hermitenorm(order)
        return _at_scores(law, z), weights / weights.sum()
    # Lanczos on a fine rule in the normal score gives the Jacobi matrix (Golub and Welsch, 1969).
    z, weights = _panels(-8, 8, 32, 16)
    x, root = _at_scores(law, z), sqrt(weights * exp(-z * z / 2))
    basis = [root / linalg.norm(root)]
    for _ in range(order - 1):
        basis.append(linalg.qr(np.c_[(*basis, x * basis[-1])], mode="economic")[0][:, -1])
    nodes, vectors = linalg.eigh(np.array(basis) * x @ np.transpose(basis))
    return nodes, vectors[0] ** 2


def _at_scores(law, z):
    return np.where(z < 0, law.ppf(special.ndtr(z)), law.isf(special.ndtr(-z)))


def _gauss_moments(model, orders):
    nodes, weights = zip(*map(_gauss_rule, model.inputs, orders))
    weights = reduce(np.multiply.outer, weights)
    values = model.formula(*np.meshgrid(*nodes, indexing="ij", sparse=True))
    mean = (weights * values).sum()
    return mean, (weights * (values - mean) ** 2).sum()


def _reference(model):
    """The mean, the standard deviation, and the mean's change under a coarser rule."""
    if model.exact:
        return model.exact[0], sqrt(model.exact[1]), 0.0
    orders = np.broadcast_to(model.orders, len(model.inputs))
    mean, variance = _gauss_moments(model, orders)
    coarse, _ = _gauss_moments(model, np.where(orders > 2, orders - 1, orders))
    return mean, sqrt(variance), abs(coarse - mean)


def main():
    references = {}
    print("In standard deviations: the change under a coarser rule, and the gaps to Sobol's sums.")
    for model in _development_models() + _held_out_models():
        mean, stddev, change = _reference(model)
        references[model.name] = [float(mean), float(stddev)]
        values = on_columns(model.formula, _measure(model.inputs).sample(2**16, 0, "sobol"))
        gaps = change, abs(values.mean() - mean), abs(values.std(correction=0) - stddev)
        print(f"{model.name:26}{len(model.inputs):3}", *(f"{gap / stddev:8.0e}" for gap in gaps))
    rows = (f"{json.dumps(name)}: {json.dumps(pair)}" for name, pair in references.items())
    REFERENCES.write_text("{\n  " + ",\n  ".join(rows) + "\n}\n")


# The development set.


def _franke(x, y):
    """Franke (1979), the first function."""
    x, y = 9 * x, 9 * y
    hills = 0.75 * exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
    hills = hills + 0.5 * exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
    slope = 0.75 * exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
    return hills + slope - 0.2 * exp(-((x - 4) ** 2) - (y - 7) ** 2)


def _currin(x, y):
    """Currin, Mitchell, Morris and Ylvisaker (1988)."""
    ratio = np.polyval([2300, 1900, 2092, 60], x) / np.polyval([100, 500, 4, 20], x)
    return (1 - exp(-0.5 / np.maximum(y, 1e-9))) * ratio


def _dette_curved(x, y, z):
    """Dette and Pepelyshev (2010)."""
    bend = 4 * (x - 2 + 8 * y - 8 * y**2) ** 2
    return bend + (3 - 4 * y) ** 2 + 16 * sqrt(z + 1) * (2 * z - 1) ** 2


def _park(a, b, c, d):
    """Park (1991), the first function."""
    return (sqrt(a**2 + (b + c**2) * d) - a) / 2 + (a + 3 * d) * exp(1 + sin(c))


def _shaft(diameter, span, force, torque, strength):
    """The stress margin of a speed reducer's shaft in MPa; Du and Sudjianto (2004)."""
    return strength - 32e3 / (pi * diameter**3) * sqrt((force * span / 4e3) ** 2 + torque**2)


def _otl_circuit(b1, b2, feedback, c1, c2, gain):
    """The midpoint voltage of a push-pull circuit; Ben-Ari and Steinberg (2007)."""
    load = gain * (c2 + 9)
    base = 12 * b2 / (b1 + b2) + 0.74
    return (base * load + 11.35 * feedback + 0.74 * feedback * load / c1) / (load + feedback)


def _damped_oscillator(mp, ms, kp, ks, zp, zs, intensity):
    """The RMS displacement of a secondary mass; Der Kiureghian and De Stefano (1991)."""
    wp, ws = sqrt(kp / mp), sqrt(ks / ms)
    w, z = (wp + ws) / 2, (zp + zs) / 2
    resonance = z * zs / (zp * zs * (4 * z**2 + ((wp - ws) / w) ** 2) + ms / mp * z**2)
    coupling = (zp * wp**3 + zs * ws**3) * wp / (4 * z * w**4)
    return sqrt(pi / (4 * zs * ws**3) * resonance * coupling) * sqrt(intensity)


def _flood(flow, friction, downstream, upstream, dyke, bank, length, width):
    """The overflow of a river; Iooss and Lemaitre (2015)."""
    height = (flow / (width * friction * sqrt((upstream - downstream) / length))) ** 0.6
    return downstream + height - dyke - bank


def _borehole(rw, r, tu, hu, tl, hl, length, kw):
    """The flow of water; Harper and Gupta (1983), with the radius kept to its range."""
    reach = log(r / rw)
    return 2 * pi * tu * (hu - hl) / (reach * (1 + tu / tl) + 2 * length * tu / (rw**2 * kw))


def _sobol_g():
    """Saltelli and Sobol (1995), in eight inputs."""
    weights = np.array([0, 1, 4.5, 9, 99, 99, 99, 99])

    def formula(*x):
        return math.prod((abs(4 * v - 2) + a) / (1 + a) for v, a in zip(x, weights))

    exact = _product_moments(1.0, 1 + 1 / (3 * (1 + weights) ** 2))
    return Model("Sobol g", formula, cube(8), exact=exact)


def _sulfur():
    """The radiative forcing of sulfate aerosols; Charlson et al. (1992), Penner et al. (1994)."""
    medians = 71, 0.5, 5.5, 5, 0.3, 1.7, 0.58, 0.39, 0.72
    spreads = 1.15, 1.5, 1.5, 1.4, 1.3, 1.2, 1.4, 1.1, 1.2
    inputs = [stats.lognorm(log(s), scale=m) for m, s in zip(medians, spreads)]
    return _product_model("sulfur", inputs, -0.5 * 1361 * 3e12 / (5.1e14 * 365))


def _welch():
    """Welch et al. (1992)."""
    slopes = np.array([0, 5, 8, 0, 100, -3, 3, 0, -9, -1, -7, 0, 0, -4, 6, 0, -1, -3, 0, 0]) / 100

    def formula(*x):
        pairs = 5 * x[11] / (1 + x[0]) + 5 * (x[3] - x[19]) ** 2
        return pairs + 40 * x[18] ** 3 - 5 * x[18] + x[12] ** 2 / 4 + slopes @ np.array(x)

    variance = 25 / 9 + 35 / 36 + (25 / 7 - 5 + 25 / 12) + 1 / 2880 + slopes @ slopes / 12
    return Model("Welch", formula, cube(20, -0.5, 0.5), exact=(5 / 6 + 1 / 48, variance))


def _sobol_levitan():
    """Sobol and Levitan (1999), example 6.2, without the constant."""
    b = np.repeat([0.6, 0.4], 10)
    exact = _product_moments(special.exprel(b), special.exprel(2 * b))
    return Model("Sobol-Levitan", lambda *x: exp(b @ np.array(x)), cube(20), exact=exact)


def _morris(active=10):
    """Morris, Moore and McKay (2006)."""
    alpha, beta = sqrt(12) - 6 * sqrt(0.1 * (active - 1)), 12 / sqrt(10 * (active - 1))

    def formula(*x):
        total = sum(x[:active])
        return alpha * total + beta * (total**2 - sum(v**2 for v in x[:active])) / 2

    mean = alpha * active / 2 + beta * active * (active - 1) / 8
    return Model("Morris", formula, cube(30), exact=(mean, 1.05 * active))


def _development_models():
    oscillator = zip((1.5, 0.01, 1, 0.01, 0.05, 0.02, 100), (0.1, 0.1, 0.2, 0.2, 0.4, 0.5, 0.1))
    return [
        # Oakley and O'Hagan (2002).
        Model("Oakley-O'Hagan 1-D", lambda x: 5 + x + cos(x), [normal(0, 2)]),
        # Forrester, Sobester and Keane (2008).
        Model("Forrester", lambda x: (6 * x - 2) ** 2 * sin(12 * x - 4), cube(1)),
        # Gramacy and Lee (2012).
        Model(
            "Gramacy-Lee", lambda x: sin(10 * pi * x) / (2 * x) + (x - 1) ** 4, cube(1, 0.5, 2.5)
        ),
        Model("Franke", _franke, cube(2)),
        # McLain (1974), the narrow ridge.
        Model(
            "McLain ridge",
            lambda x, y: exp(-((x + y - 11) ** 2) - (x - y) ** 2 / 10),
            cube(2, 1, 10),
        ),
        Model("Currin", _currin, cube(2)),
        # Webster, Tatang and McRae (1996).
        Model("Webster", lambda a, b: a**2 + b**3, [uniform(1, 10), normal(2, 1)]),
        # Ishigami and Homma (1990).
        Model(
            "Ishigami",
            lambda x, y, z: sin(x) * (1 + 0.1 * z**4) + 7 * sin(y) ** 2,
            cube(3, -pi, pi),
            40,
        ),
        Model("Dette curved", _dette_curved, cube(3), 20),
        # Kuschel and Rackwitz (1997), for a 5 x 15 section, with independent loads.
        Model(
            "short column",
            lambda y, m, p: 1 - 4 * m / (5 * 15**2 * y) - (p / (5 * 15 * y)) ** 2,
            [lognormal(5, 0.1), normal(2000, 400), normal(500, 100)],
            20,
        ),
        # An Arrhenius correlation over three decades. Its constants and laws are ours.
        Model(
            "ignition delay",
            lambda t, p, ratio: 1e-8 * exp(15000 / t) / (p * sqrt(ratio)),
            [uniform(900, 1600), lognormal(10, 0.3), stats.beta(2, 3, 0.5, 1.5)],
            24,
        ),
        Model("Park", _park, cube(4), (60, 40, 16, 60)),
        Model(
            "shaft",
            _shaft,
            [normal(39, 0.1), normal(400, 0.1), gumbel(1500, 350), normal(250, 35)]
            + [uniform(70, 80)],
            (5, 4, 24, 16, 2),
        ),
        # Friedman, Grosse and Stuetzle (1983).
        Model(
            "Friedman",
            lambda a, b, c, d, e: 10 * sin(pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e,
            cube(5),
            12,
        ),
        Model(
            "OTL circuit",
            _otl_circuit,
            box((50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)),
            10,
        ),
        Model(
            "damped oscillator",
            _damped_oscillator,
            [lognormal(*pair) for pair in oscillator],
            (9, 11, 19, 25, 8, 9, 4),
        ),
        Model(
            "flood",
            _flood,
            [truncated_gumbel(1013, 558, 500, 3000), truncated_normal(30, 8, 15, np.inf)]
            + [triangular(49, 51), triangular(54, 56), uniform(7, 9), triangular(55, 56)]
            + [triangular(4990, 5010), triangular(295, 305)],
            (14, 16, 6, 6, 2, 2, 3, 3),
        ),
        Model(
            "borehole",
            _borehole,
            [truncated_normal(0.1, 0.0161812, 0.05, 0.15), stats.lognorm(1.0056, scale=exp(7.71))]
            + box((63070, 115600), (990, 1110), (63.1, 116), (700, 820), (1120, 1680))
            + [uniform(9855, 12045)],
            (8, 5, 4, 2, 6, 2, 7, 4),
        ),
        _sobol_g(),
        _sulfur(),
        # Linkletter et al. (2006), with eight inert inputs.
        Model(
            "Linkletter sine", lambda *x: sin(x[0]) + sin(5 * x[1]), cube(10), (16, 16, *[1] * 8)
        ),
        _welch(),
        _sobol_levitan(),
        _morris(),
    ]


# The held-out set. Whoever tunes a method should stop reading here.


def _two_regimes(x):
    """Gramacy (2007)."""
    return np.where(x <= 9.6, sin(pi * x / 5) + 0.2 * cos(4 * pi * x / 5), x / 10 - 1)


def _pipe_crack(stress, angle):
    """The margin of a cracked pipe in bending; Verma, Ajit and Karanki (2015)."""
    return 4 * 0.03377 * 0.3377**2 * stress * (cos(angle / 2) - sin(angle) / 2) - 3


def _dette_exponential(*x):
    """Dette and Pepelyshev (2010)."""
    return 100 * sum(exp(-2 / np.maximum(v, 1e-9) ** p) for v, p in zip(x, (1.75, 1.5, 1.25)))


def _hartmann(*x):
    """Hartmann's function of three inputs; Dixon and Szego (1978)."""
    rates = [(3, 10, 30), (0.1, 10, 35)] * 2
    centers = (3689, 1170, 2673), (4699, 4387, 7470), (1091, 8732, 5547), (381, 5743, 8828)
    return -sum(
        height * exp(-sum(a * (v - c / 1e4) ** 2 for v, a, c in zip(x, rate, center)))
        for height, rate, center in zip((1, 1.2, 3, 3.2), rates, centers)
    )


def _cantilever(modulus, horizontal, vertical, width=4, thickness=2):
    """The displacement of a beam's tip; Wu et al. (2001)."""
    load = np.hypot(vertical / thickness**2, horizontal / width**2)
    return 4 * 100**3 * load / (modulus * width * thickness)


def _spill(mass, diffusion, place, delay, s=1.5, t=40):
    """A pollutant's concentration after two spills; Bliznyuk et al. (2008)."""

    def plume(distance, time):
        return mass * exp(-(distance**2) / (4 * diffusion * time)) / sqrt(diffusion * time)

    return plume(s, t) + plume(s - place, t - delay)


def _crack_life(rate, stress, crack, power):
    """The cycles until a crack is 20 mm long, by Paris and Erdogan (1963). The laws are ours."""
    growth = 1 - power / 2
    return (0.02**growth - crack**growth) / (growth * rate * (stress * sqrt(pi)) ** power)


def _undamped_oscillator(mass, c1, c2, limit, force, duration):
    """The margin under a rectangular pulse; Gayton, Bourinet and Lemaire (2003)."""
    return 3 * limit - abs(2 * force / (c1 + c2) * sin(sqrt((c1 + c2) / mass) * duration / 2))


def _piston(mass, area, volume, spring, pressure, ambient, filling):
    """The time of a cycle; Kenett and Zacks (1998)."""
    gas = pressure * volume * ambient / filling
    force = pressure * area + 19.62 * mass - spring * volume / area
    volume = area / (2 * spring) * (sqrt(force**2 + 4 * spring * gas) - force)
    return 2 * pi * sqrt(mass / (spring + area**2 * gas / volume**2))


def _dette_eight(*x):
    """Dette and Pepelyshev (2010)."""
    return _dette_curved(*x[:3]) + sum(i * log(1 + sum(x[2:i])) for i in range(4, 9))


def _robot_arm():
    """The reach of four segments; An and Owen (2001). Its mean is that of a random walk."""

    def formula(*x):
        return abs((np.array(x[:4]) * exp(1j * np.cumsum(x[4:], 0))).sum(0))

    # E|R| is the integral of (1 - E J0(t |R|)) / t^2, and the segments' factors multiply.
    t, weights = _panels(0, 400, 400, 12)
    bessel = integrate.quad_vec(lambda length: special.j0(t * length), 0, 1)[0]
    mean = 400 * weights @ ((1 - bessel**4) / t**2) + 1 / 400
    return Model("robot arm", formula, cube(4) + cube(4, 0, 2 * pi), exact=(mean, 4 / 3 - mean**2))


def _wing_weight(area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint):
    """Forrester, Sobester and Keane (2008)."""
    sweep = cos(np.radians(sweep))
    shape = (aspect / sweep**2) ** 0.6 * taper**0.04 * (100 * thickness / sweep) ** -0.3
    loads = fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * area**0.758 * shape * loads + area * paint


def _truss(e1, e2, a1, a2, *loads):
    """The deflection of a truss of 23 bars, by virtual work; Lee and Kwak (2006)."""
    chords = sum(c * p for c, p in zip((36, 100, 140, 140, 100, 36), loads))
    diagonals = sqrt(8) * sum(c * p for c, p in zip((1, 3, 5, 5, 3, 1), loads))
    return chords / (e1 * a1) + diagonals / (e2 * a2)


def _oscillatory(dim=20):
    """Genz (1984), with weights of ours that fall as 1 / i."""
    a = 3 / np.arange(1, dim + 1)
    mean, twice = (cos(k * (1 + a.sum() / 2)) * np.sinc(k * a / (2 * pi)).prod() for k in (1, 2))
    exact = mean, (1 + twice) / 2 - mean**2
    return Model("Genz oscillatory", lambda *x: cos(1 + a @ np.array(x)), cube(dim), exact=exact)


def _morokoff_caflisch(dim=30):
    """Morokoff and Caflisch (1995)."""

    def formula(*x):
        return math.prod((1 + 1 / dim) * v ** (1 / dim) for v in x)

    exact = 1.0, (1 + 1 / (dim * (dim + 2))) ** dim - 1
    return Model("Morokoff-Caflisch", formula, cube(dim), exact=exact)


def _held_out_models():
    return [
        # Santner, Williams and Notz (2003).
        Model("damped cosine", lambda x: exp(-1.4 * x) * cos(3.5 * pi * x), cube(1)),
        Model("Gramacy two regimes", _two_regimes, cube(1, 0, 20)),
        # Holsclaw et al. (2013).
        Model("Holsclaw", lambda x: x * sin(x) / 10, cube(1, 0, 10)),
        # Franke (1979), the second function.
        Model("Franke cliff", lambda x, y: (np.tanh(9 * (y - x)) + 1) / 9, cube(2)),
        # Lim, Sacks, Studden and Welch (2002).
        Model(
            "Lim", lambda x, y: ((30 + 5 * x * sin(5 * x)) * (4 + exp(-5 * y)) - 100) / 6, cube(2)
        ),
        # Alemazkoor and Meidani (2018).
        Model(
            "Alemazkoor 2-D",
            lambda x, y: sum((x * y) ** (2 * i) for i in range(1, 6)),
            cube(2, -1, 1),
        ),
        Model("pipe crack", _pipe_crack, [normal(301.079, 14.78), normal(0.503, 0.049)]),
        Model("Dette exponential", _dette_exponential, cube(3), 60),
        Model("Hartmann", _hartmann, cube(3), 40),
        Model(
            "cantilever beam",
            _cantilever,
            [normal(2.9e7, 1.45e6), normal(500, 100), normal(1000, 100)],
            20,
        ),
        # Park (1991), the second function.
        Model("Park 2", lambda a, b, c, d: 2 / 3 * exp(a + b) - d * sin(c) + c, cube(4), 10),
        Model("spill", _spill, box((7, 13), (0.02, 0.12), (0.01, 3), (30.01, 30.295)), 20),
        Model(
            "crack life",
            _crack_life,
            [lognormal(1e-11, 0.4), gumbel(100, 15), stats.beta(2, 5, 2e-4, 2e-3)]
            + [triangular(2.7, 3.3)],
            20,
        ),
        # Five factors, each with a logarithm of standard deviation 0.4; the laws are ours.
        _product_model("product of log-normals", [stats.lognorm(0.4)] * 5),
        Model(
            "undamped oscillator",
            _undamped_oscillator,
            [normal(1, 0.05), normal(1, 0.1), normal(0.1, 0.01), normal(0.5, 0.05)]
            + [normal(1, 0.2)] * 2,
            (7, 9, 4, 2, 40, 40),
        ),
        Model(
            "piston",
            _piston,
            box((30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000), (9e4, 11e4), (290, 296))
            + [uniform(340, 360)],
            (7, 24, 16, 16, 6, 3, 4),
        ),
        Model("Dette 8-D", _dette_eight, cube(8), (5, 9, 7, 6, 6, 6, 6, 6)),
        _robot_arm(),
        Model(
            "wing weight",
            _wing_weight,
            box((150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18))
            + box((2.5, 6), (1700, 2500), (0.025, 0.08)),
            (4, 3, 5, 5, 5, 5, 7, 6, 4, 2),
        ),
        Model(
            "truss",
            _truss,
            [lognormal(mean, 0.1) for mean in (2.1e11, 2.1e11, 2e-3, 1e-3)]
            + [gumbel(5e4, 7.5e3)] * 6,
            (6,) * 4 + (2,) * 6,
        ),
        # Bratley, Fox and Niederreiter (1992), the alternating sum.
        Model(
            "Bratley",
            lambda *x: sum((-1) ** i * math.prod(x[:i]) for i in range(1, 13)),
            cube(12),
            2,
        ),
        # Alemazkoor and Meidani (2018).
        Model(
            "Alemazkoor 20-D",
            lambda *x: sum(a * b for a, b in zip(x, x[1:])),
            cube(20, -1, 1),
            exact=(0.0, 19 / 9),
        ),
        _oscillatory(),
        _morokoff_caflisch(),
    ]


if __name__ == "__main__":
    main()
