"""The stored forms of measures."""

import math

import gpytorch
import pytest
import torch
import torch.distributions as td
from scipy import stats
from torch.testing import assert_close

import pn_torch as pn
from pn_torch.measures.fingerprint import fingerprint
from pn_torch.measures.stored import NoStoredForm, decode, encode
from pn_torch.saving.file import read, write

MOVED = [td.ExpTransform().inv, td.AffineTransform(1.0, -2.0)]

EXACT = [
    pn.Lebesgue({"a": 0, "kind": 1}, 2),
    pn.Product(pn.Lebesgue(-math.inf, 1), pn.Gaussian([0, 1], [[1, 0.5], [0.5, 2]]), 3.0),
    pn.Mixture([1, 3], [pn.Uniform(0, 1), pn.Empirical([4, 5], [1, 2])]),
    pn.UniformSphere(4),
    pn.GaussianCopula({"a": stats.gumbel_r(10), "b": 2.0, "c": pn.Uniform(0, 1)}, 0.6),
    stats.truncnorm(0, math.inf, scale=2),
    stats.vonmises(2.0),
    stats.poisson(3),
    stats.dirichlet([1, 2, 3]),
    stats.rv_histogram(([1, 3, 2], [0, 1, 2, 4]), density=True),
    stats.gaussian_kde([0.0, 1.0, 3.0], weights=[1, 2, 1]),
    td.Beta(torch.tensor([2.0, 3.0]), 5.0),
    td.LogNormal(0.0, 0.5),
    td.Kumaraswamy(0.7, 3.0),
    td.RelaxedBernoulli(torch.tensor(0.7), 0.3),
    td.TransformedDistribution(td.Gamma(2.0, 1.0), MOVED),
    gpytorch.priors.GammaPrior(2.0, 3.0),
]


@pytest.mark.parametrize("given", EXACT, ids=lambda given: type(given).__name__)
def test_a_measure_comes_back_from_a_file(given, tmp_path):
    measure = pn.as_measure(given)
    write(tmp_path / "file", encode(measure))
    loaded = decode(read(tmp_path / "file"))
    assert type(loaded) is type(measure) and loaded.names == measure.names
    first, second = (fingerprint(m) | {"name": 0} for m in (measure, loaded))
    assert_close(second, first, rtol=1e-12, atol=1e-14)


def test_a_law_from_python_numbers_is_as_exact_as_torch_holds_them():
    measure = pn.as_measure(td.Gumbel(0.1, 0.3))
    assert_close(decode(encode(measure)).sample(64, 1), measure.sample(64, 1), rtol=0, atol=1e-8)


class Tilted(td.Exponential):
    """The draws of its base, with another density."""

    def log_prob(self, value):
        return super().log_prob(value) + 1e-9 * value


class Ramp(stats.rv_continuous):
    def _pdf(self, x):
        return 2 * x

    def _cdf(self, x):
        return x**2


@pytest.mark.parametrize(
    "given",
    [
        pn.Lebesgue([0, 0], [1, lambda x: x]),
        pn.Product(pn.Uniform(0, 1), Tilted(1.0)),
        Ramp(a=0, b=1, name="expon"),
        pn.as_measure(stats.expon()).affine(torch.ones(1), torch.ones(1)),
    ],
)
def test_one_that_would_come_back_as_another_is_refused(given):
    with pytest.raises(NoStoredForm):
        encode(pn.as_measure(given))


@pytest.mark.parametrize("name", ["describe", "kl_divergence", "utils", "__class__"])
def test_a_name_selects_nothing_but_a_distribution(name):
    for form in ({"kind": "Continuous", "args": []}, {"kind": "Torch"}):
        with pytest.raises(ValueError, match="not a distribution"):
            decode({**form, "name": name, "kwds": {}})
