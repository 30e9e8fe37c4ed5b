"""``families=``: a user's kernel or family, alone or beside the default's."""

import copy
import math

import pytest
import torch
from gpytorch import kernels as gk
from gpytorch.priors import LogNormalPrior
from scipy import special

import pn_torch as pn
from pn_torch.families import Local, Stationary, variants
from pn_torch.families.setting import Charts, Setting
from pn_torch.inference.data import Data
from pn_torch.inference.fit import fit

LINE, SQUARE = pn.Uniform(0, 8), pn.Uniform([0, 0], 1)


def seasons(X):
    return (2 * math.pi * X / 0.8).sin().exp() - 1


def periodic(period=0.82):
    kernel = gk.PeriodicKernel(period_length_prior=LogNormalPrior(math.log(period), 0.05))
    kernel.period_length = period
    return kernel


def covers(result, truth):
    lower, upper = result.interval()
    return bool(lower <= truth <= upper)


def best(result):
    weights = result.diagnostics["kernels"][0]
    return max(weights, key=weights.get)


@pytest.mark.parametrize("beside", [False, True])
def test_a_periodic_kernel_learns_its_period_and_wins(beside):
    kernel = periodic()
    before = copy.deepcopy(kernel.state_dict())
    families = [*pn.families.default(), kernel] if beside else [kernel]
    result = pn.integrate(seasons, LINE, 24, families=families, progress=False)
    assert best(result) == "PeriodicKernel" and covers(result, special.i0(1) - 1)
    assert result.stddev < pn.integrate(seasons, LINE, 24, progress=False).stddev / 100
    assert result.model.covar_module.base_kernel.period_length.item() == pytest.approx(0.8, 1e-4)
    assert all(value.equal(before[name]) for name, value in kernel.state_dict().items())
    lower, upper = result.estimate(pn.quantities.Quantile(0.5)).interval()
    assert lower <= 0 <= upper < 0.01


@pytest.mark.parametrize("kernel", [gk.RBFKernel(), gk.LinearKernel(), periodic()], ids=str)
def test_a_kernel_that_is_wrong_still_has_an_interval_that_holds(kernel):
    def f(X):
        return (X - 3.1).abs() + (X > 6.2)

    result = pn.integrate(f, LINE, 32, families=[kernel], progress=False)
    assert covers(result, ((3.1**2 + 4.9**2) / 2 + 1.8) / 8) and result.stddev.isfinite()


def test_lengthscales_follow_the_units_of_the_inputs():
    measure = pn.Uniform([0, 0], [1e-4, 1e5])
    X = measure.sample(32, 0, "sobol")
    kernel = gk.ScaleKernel(gk.RQKernel(active_dims=[1])) + gk.MaternKernel(active_dims=[0])
    result = pn.integrate_data(X, (3e4 * X[:, 0]).sin() + X[:, 1] / 1e5, measure, families=kernel)
    assert covers(result, (1 - math.cos(3)) / 3 + 0.5) and result.stddev < 2e-3


def test_a_frozen_parameter_stays_and_noise_is_learnt():
    kernel = periodic(0.8).double()
    kernel.raw_period_length.requires_grad_(False)
    X = LINE.sample(48, 0)
    Y = seasons(X) + 0.05 * torch.randn(48, 1, generator=torch.Generator().manual_seed(0))
    result = pn.integrate_data(X, Y, LINE, learn_noise=True, families=[kernel])
    assert result.model.covar_module.base_kernel.period_length.equal(kernel.period_length)
    assert covers(result, special.i0(1) - 1) and result.stddev < 0.02


class Arrhenius(pn.families.Family):
    parameters = 1

    def trend(self, X, parameters):
        return X[..., 1] * (-10 * parameters[0].exp() / (1 + X[..., 0])).exp()


def test_a_trend_with_a_parameter_of_its_own():
    def f(X):
        return 1e3 * X[:, 1] * (-13 / (1 + X[:, 0])).exp() + 0.02 * X[:, 0] - 0.01

    X = SQUARE.sample(12, 0, "sobol")
    truth = f(SQUARE.sample(2**17, 0, "sobol")).mean()
    result = pn.integrate_data(X, f(X), SQUARE, families=[*pn.families.default(), Arrhenius])
    assert best(result).endswith("with Arrhenius") and covers(result, truth)
    assert result.stddev < pn.integrate_data(X, f(X), SQUARE).stddev / 30


def test_every_entry_point_takes_families(tmp_path):
    options, path = {"families": [periodic()]}, tmp_path / "run.jsonl"
    first = pn.integrate(seasons, LINE, 16, path=path, progress=False, **options)
    assert pn.Study(LINE, path=path, **options).result().mean.equal(first.mean)
    spread = pn.propagate(seasons, LINE, pn.quantities.StdDev(), 16, progress=False, **options)
    assert best(spread) == "PeriodicKernel"
    assert covers(spread, math.sqrt(special.i0(2) - special.i0(1) ** 2))
    pair = [lambda X: seasons(X) - 1, seasons]
    levels = pn.integrate_multi_fidelity(pair, LINE, [1, 4], 40, progress=False, **options)
    assert best(levels.diagnostics["levels"][0]) == "PeriodicKernel"


@pytest.mark.parametrize(
    "families, error, message",
    [
        ([gk.RBFKernel], TypeError, "with its brackets"),
        ([], TypeError, "families must list"),
        ("default", TypeError, "pn.families.default"),
        ([gk.MultitaskKernel(gk.RBFKernel(), 2)], ValueError, "one output"),
        ([gk.RBFKernel(ard_num_dims=3)], ValueError, "ard_num_dims=3"),
        ([gk.RBFKernel(active_dims=[4])], ValueError, "active_dims"),
    ],
)
def test_bad_families_are_refused_before_any_evaluation(families, error, message):
    with pytest.raises(error, match=message):
        pn.integrate(lambda X: pytest.fail("evaluated"), SQUARE, families=families)


@pytest.mark.parametrize("kind", [Stationary, Local])
def test_a_family_observes_derivatives_and_integrals(kind):
    line, X = pn.Gaussian(0.5, 0.2), torch.linspace(0, 1, 6).double().unsqueeze(-1)
    slopes, mean = pn.operators.Gradient().at(X), math.sin(1.5) * math.exp(-0.9)
    observed = pn.Functional.stack(pn.Evaluation(X), slopes, pn.Integral(line))
    Y = torch.cat([(3 * X).sin(), 3 * (3 * X).cos(), X.new_tensor([[mean]])])
    family = next(
        f
        for f in variants([kind], Setting(X, Y[:6], Charts(line), only_values=False))
        if f.nu == 3.5
    )
    posterior, points = fit([family], Data(observed, Y)), X[:-1] + 0.1
    assert (posterior.mean(points) - (3 * points).sin()).abs().max() < 2e-3


@pytest.mark.parametrize("calibration", ["marginal_likelihood", "cross_validation", "full_bayes"])
def test_a_kernel_at_one_theta_is_not_changed_by_the_next(calibration):
    square = pn.Uniform([0, 0], 1)
    X, kernel = square.sample(24, seed=5, method="sobol"), gk.MaternKernel(ard_num_dims=2)
    Y = (3 * X[:, 0]).sin() + X[:, 1] ** 2
    result = pn.integrate_data(X, Y, square, families=[kernel], calibration=calibration)
    assert result.mean.item() == pytest.approx((2 - math.cos(3)) / 3, abs=1e-3)
    torch.testing.assert_close(result.predict(X).mean[:, 0], Y, rtol=0, atol=1e-4)


def test_a_kernel_with_many_parameters_does_not_tune_its_interval_away():
    class Deep(gk.Kernel):
        def __init__(self):
            super().__init__()
            draws = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))
            self.weights, self.base = torch.nn.Parameter(draws - 0.5), gk.RBFKernel()

        def forward(self, a, b, **params):
            a, b = ((x @ self.weights[:2] + self.weights[2]).tanh() for x in (a, b))
            return self.base.forward(a, b, **params)

    def gain(X):
        damping, frequency = 0.35 + 0.12 * X[:, 0], 0.78 + 0.2 * X[:, 1]
        return ((1 - frequency**2) ** 2 + (2 * damping * frequency) ** 2).rsqrt()

    box, covered = pn.Uniform([-1, -1], 1), 0
    truth = gain(box.sample(2**18, seed=9, method="sobol")).mean()
    for seed in range(6):
        X = box.sample(24, seed=seed, method="sobol")
        lower, upper = pn.integrate_data(X, gain(X), box, families=[Deep()]).interval()
        covered += bool(lower < truth < upper)
    assert covered >= 5


def test_a_trend_need_only_be_defined_at_the_nodes():
    class Root(pn.families.Family):
        def trend(self, X, _):
            return (X + 2.5).sqrt()

    X, normal = torch.linspace(-2, 2, 12, dtype=torch.float64), pn.Gaussian(0, 1)
    lower, upper = pn.integrate_data(X, X.cos(), normal, families=[Root]).interval()
    assert lower < math.exp(-0.5) < upper < lower + 0.2
    with pytest.raises(RuntimeError, match=r"trend is not finite at the node \[-4.0\]"):
        pn.integrate_data(2 * X, X.cos(), normal, families=[Root])
