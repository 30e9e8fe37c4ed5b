"""What happens far out in a tail, where nothing in the bulk foretells it."""

import math

import pytest
import torch
from scipy import stats

import pn_torch as pn
from pn_torch.discrepancy.regimes import regime_changes, regime_error
from pn_torch.families import Stationary
from pn_torch.families.setting import Chart, Charts, Setting
from pn_torch.inference.data import Data
from pn_torch.inference.fit import fit
from pn_torch.inference.table import Table
from pn_torch.methods.dense import Inference, TableFit
from pn_torch.methods.dense.probes import tail_probes

NORMAL = pn.Gaussian([0, 0, 0], 1)


def smooth(X):
    return (-0.3 * X[:, 0] + 0.1 * X[:, 1] - 0.05 * X[:, 2]).exp()


def with_rise(height, start, power):
    """A function that rises below -``start`` in the first input, and its mean."""
    tail = height * stats.norm.expect(lambda z: (z - start) ** power, lb=start)
    mean = math.exp((0.3**2 + 0.1**2 + 0.05**2) / 2) + tail
    return lambda X: smooth(X) + height * (-X[:, 0] - start).relu() ** power, mean


@pytest.mark.parametrize("seed", range(4))
def test_a_simulator_that_grows_steeply_far_out_in_one_input(seed):
    f, truth = with_rise(40, 3.2, 3)
    inputs = pn.Gaussian([1100, 0, 0], [1600, 1, 1])
    result = pn.integrate(lambda X: f(inputs.standardize(X)), inputs, seed=seed)
    lower, upper = result.interval()
    assert lower <= truth <= upper < lower + 0.1


def test_a_rise_beyond_every_planned_node_is_found():
    f, truth = with_rise(3000, 3.7, 2)
    planned = pn.integrate(smooth, NORMAL, adaptive=False, seed=1).X
    assert f(planned).equal(smooth(planned))
    intervals = [torch.cat(pn.integrate(f, NORMAL, seed=seed).interval()) for seed in (1, 2, 3)]
    lower, upper = torch.stack(intervals, -1)
    assert ((lower <= truth) & (truth <= upper)).all() and (upper - lower).median() < 0.1


def test_each_tail_of_a_smooth_function_gets_one_probe_and_the_plan_goes_on():
    def waves(X):  # which are not learnt so well that their extremes get probes too
        return X.sin().sum(-1) + (X[:, 0] - X[:, 1]).cos() / 2

    X = pn.integrate(waves, NORMAL, seed=1).X
    assert (X > 3.9).sum(0).tolist() == (X < -3.9).sum(0).tolist() == [1, 1, 1]
    planned = pn.integrate(waves, NORMAL, adaptive=False, seed=1).X
    assert (torch.cdist(X, planned).amin(-1) < 1e-6).sum() == 58


def test_a_probe_does_not_take_an_input_past_zero():
    load = pn.Gaussian([1, 0], [0.24**2, 1])
    result = pn.integrate(lambda X: X[:, 0] ** 2 + X[:, 1].sin(), load, 32)
    assert result.X[:, 0].min() > 0 and result.X[:, 0].max() > 2


@pytest.mark.parametrize("seed", range(3))
def test_a_change_of_regime_that_no_stage_follows_is_in_the_interval(seed):
    f, truth = with_rise(50, 3.2, 2)
    X = torch.cat([NORMAL.sample(48, seed, "sobol"), torch.tensor([[-4.3, 0.2, -0.1]]).double()])
    result = pn.integrate_data(X, f(X), NORMAL)
    lower, upper = result.interval()
    assert lower <= truth <= upper and abs(result.mean - truth) < 0.02


def test_the_gap_behind_a_change_of_regime_may_hold_its_value():
    inner = torch.linspace(-2.5, 2.5, 20).double()
    X = torch.cat([inner, inner.new_tensor([4.3])]).unsqueeze(-1)
    table = Table(X, X.sin() + 100 * (X > 4), None, 1e-16)
    fit = TableFit(Inference(), table, pn.Gaussian(0, 1))
    found = list(regime_changes(fit.groups[0].fitted, fit.probability, X))
    stddev = regime_error(found, X.new_zeros(1), 1).item()
    assert fit.beliefs[0].unseen >= stddev
    assert stddev == pytest.approx(100 * stats.norm.sf((2.5 + 4.3) / 2) / 2, rel=0.02)


def test_an_exponential_does_not_run_away_from_a_lone_large_value():
    f, _ = with_rise(600, 3.4, 2)
    X = torch.cat([NORMAL.sample(48, 0, "sobol"), torch.tensor([[-4.3, 0.2, -0.1]]).double()])
    family = Stationary(
        Setting(X, f(X).unsqueeze(-1), Charts(NORMAL)), Chart(NORMAL), logarithm=True
    )
    posterior = fit([family], Data(pn.Evaluation(X), f(X).unsqueeze(-1)))
    beyond, largest = X[-1] * torch.linspace(1, 2, 9).unsqueeze(-1), f(X).max()
    assert posterior.warp.values(posterior.best(pn.Evaluation(beyond)).mean).max() > 1e4 * largest
    assert posterior.mean(beyond).max() < 100 * largest


def test_probes_keep_to_their_count_though_a_learnt_fit_has_extremes():
    X = NORMAL.sample(32, 0, "sobol")
    fit = TableFit(Inference(), Table(X, smooth(X).unsqueeze(-1), None, 1e-16), NORMAL)
    assert len(tail_probes(fit, X, 4, 0)) == 4 < len(tail_probes(fit, X, 4, 0, spare=4))
