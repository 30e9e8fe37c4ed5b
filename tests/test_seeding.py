"""Fixed draws leave the user's generators alone, also on GPUs, which a mock stands for here."""

import contextlib

import pytest
import torch
from botorch.models import SingleTaskVariationalGP
from botorch.models.model import Model
from botorch.posteriors import TorchPosterior

import pn_torch as pn
from pn_torch.seeding import seeded

LINE = pn.Uniform(0, 1)
X = LINE.sample(8, seed=0)


class Cuda:
    """Two GPUs' generators, with the functions of ``torch.cuda`` as its documentation has them."""

    def __init__(self):
        self.states, self.current = ["the user's first", "the user's second"], 0

    def device_count(self):
        return 2

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, torch.device(device).index
        yield
        self.current = before

    def manual_seed(self, seed):
        self.states[self.current] = seed

    def manual_seed_all(self, seed):  # which torch.manual_seed calls
        self.states = [seed, seed]

    def get_rng_state(self, device):
        return self.states[getattr(device, "index", device)]

    def set_rng_state(self, state, device):
        self.states[getattr(device, "index", device)] = state


@pytest.fixture
def cuda(monkeypatch):
    mock = Cuda()
    for name in vars(Cuda):
        if not name.startswith("_"):
            monkeypatch.setattr(torch.cuda, name, getattr(mock, name))
    return mock


def test_only_the_devices_in_use_are_seeded_and_all_are_put_back(cuda):
    before = torch.get_rng_state()
    with pytest.raises(KeyError), seeded(7, torch.device("cuda", 1)):
        assert cuda.states == ["the user's first", 7]
        assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(7)))
        raise KeyError
    assert cuda.states == Cuda().states and torch.get_rng_state().equal(before)


class Drawn(Model):
    """A model whose posterior is known only through draws."""

    num_outputs = 1

    def posterior(self, X):
        return TorchPosterior(torch.distributions.Laplace(X, 1.0))


@pytest.mark.parametrize("build", [lambda: SingleTaskVariationalGP(X, X.sin()), Drawn])
def test_an_integral_leaves_the_random_state(cuda, build):
    model = build()
    before = torch.get_rng_state()
    pn.integrate_model(model, pn.Empirical(X))
    assert cuda.states == Cuda().states and torch.get_rng_state().equal(before)
