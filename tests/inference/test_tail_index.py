"""The tail index, on values whose growth is known."""

import math

import pytest
import torch
from scipy import integrate

import pn_torch as pn
from pn_torch.discrepancy.tail_index import Ends, TailIndex

UNIT = pn.Uniform(0, 1)
NODES = torch.cat([(torch.arange(64) + 0.5) / 64, 0.3 ** torch.arange(5, 9)]).double()[:, None]


@pytest.mark.parametrize("power, moments", [(0.3, 2), (0.6, 1), (0.9, 1), (1.0, 0), (2.0, 0)])
@pytest.mark.parametrize("shift, factor", [(0, 1), (100, -1e-3)])
def test_a_power_is_found_in_any_units(power, moments, shift, factor):
    Y = shift + factor * NODES**-power
    ends = Ends.of(UNIT, NODES, Y)
    assert ends.growth.power[0].item() == pytest.approx(power, abs=0.03)
    assert ends.moments(Y, 1)[:, 0].tolist() == [moments, 2]


def test_a_log_normal_tail_has_a_power_that_falls():
    z = torch.linspace(-3, 3, 25).double().unsqueeze(-1)
    growth = Ends.of(pn.Gaussian(0, 1), z, (3.2 * z).exp()).growth
    assert growth.inner[1] > growth.outer[1] > 0.95 and growth.excess()[1].isfinite()


@pytest.mark.parametrize("outer, inner", [(0.6, 0.6), (1.1, 2.0), (0.3, 0.9)])
def test_the_excess_is_the_integral_of_the_continued_growth(outer, inner):
    index = TailIndex(*torch.tensor([0, 1, 1, outer, outer, inner, 2]).double())
    fall = max(0.88 * inner - outer, 0) / 2
    whole, _ = integrate.quad(lambda t: math.exp((outer - 1) * t - fall * t * t / 2), 0, math.inf)
    assert index.excess().item() == pytest.approx(max(whole - 1, 0), rel=1e-5)
