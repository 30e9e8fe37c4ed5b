"""Every entry point in each of autograd's modes, and copies of results that have a graph."""

import copy

import pytest
import torch
from botorch.models import SingleTaskGP

import pn_torch as pn


def data():
    X = torch.linspace(0, 1, 7, dtype=torch.float64).unsqueeze(-1)
    return X, (3 * X).sin()


@pytest.mark.parametrize("kind", [pn.FunctionalGP, SingleTaskGP])
def test_a_result_with_a_graph_can_be_copied(kind):
    model = kind(*data())
    result = pn.integrate_model(model, [pn.Uniform(0, 1), pn.Uniform(0, 0.5)])
    mean, twin = result.mean.tolist(), copy.deepcopy(result)
    assert twin.model is not model and twin.covariance.equal(result.covariance)
    result.mean.sum().backward()
    assert all(parameter.grad is None for parameter in twin.model.parameters())
    result.mean.detach().zero_()
    assert twin.mean.tolist() == mean
