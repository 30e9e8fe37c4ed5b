"""Ax generates trials with the design criteria, and its raw data are integrated."""

import json
import math

import pytest
import scipy.stats
import torch
from ax.adapter.registry import Generators
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
from botorch.acquisition.input_constructors import get_acqf_input_constructor

import pn_torch as pn
from pn_torch.ax import generation_strategy, integrate_experiment

# Ax's own use of itself and of pandas.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ax.*")


def client_for(*ranges, objective="y", others=()):
    client = Client(random_seed=0)
    parameters = [RangeParameterConfig(name, ends, "float", scaling=s) for name, ends, s in ranges]
    client.configure_experiment([*others, *parameters])
    client.configure_optimization(objective)
    return client


def attach(client, points, f):
    for point in points:
        client.complete_trial(client.attach_trial(point), f(**point))


def test_ax_generates_trials_with_qbpn_and_goes_on_from_a_file(tmp_path):
    fixed = ChoiceParameterConfig("mesh", ["fine"], "str")
    client = client_for(("z", (1, 100), "log"), ("a", (0, 1), "linear"), others=[fixed])
    measure = pn.Product(torch.distributions.LogNormal(4.0, 0.1), pn.Uniform(0.6, 1))
    client.set_generation_strategy(generation_strategy(measure, initial=6))

    def complete(trials):
        for index, p in trials.items():
            client.complete_trial(index, {"y": 1e-8 * p["z"] * math.exp(p["a"])})

    complete(client.get_next_trials(6))
    first = client.get_next_trials(1)
    client.save_to_json_file(str(tmp_path / "ax.json"))
    client = Client.load_from_json_file(str(tmp_path / "ax.json"))
    trials = first | client.get_next_trials(3)
    X = torch.tensor([[p["z"], p["a"]] for p in trials.values()], dtype=torch.float64)
    assert list(client.summarize()["generation_node"]) == ["Sobol"] * 6 + ["qBPN"] * 4
    # They lie where the measure does, in its own units, and away from the pending ones.
    assert (X[:, 0] - 55).abs().max() < 25 and X[:, 1].min() > 0.5
    assert torch.pdist(measure.standardize(X)).min() > 0.02
    complete(trials)
    truth = 1e-8 * math.exp(4.005) * (math.e - math.exp(0.6)) / 0.4
    assert integrate_experiment(client, measure).mean.item() == pytest.approx(truth, rel=1e-2)


def test_the_model_sees_raw_values_of_several_metrics():
    client = client_for(("x", (0, 10), "linear"), objective="y, -w")
    client.configure_tracking_metrics(["other"])
    client.set_generation_strategy(generation_strategy(acquisition=pn.qBayesRisk, initial=0))
    X = [0.0, 1.0, 2.0, 3.0, 4.0, 9.0, 10.0]
    attach(client, [{"x": x} for x in X], lambda x: {"y": 9.0**x, "w": math.sin(x), "other": x})
    (trial,) = client.get_next_trials(1).values()
    model = client._generation_strategy.adapter.generator.surrogate.model
    result = pn.integrate_model(model, pn.Uniform(0, 10))
    assert result.Y.max() == 9.0**10 and 5.5 < trial["x"] < 7.5


def test_a_stock_ax_generator_takes_qbpn():
    client = client_for(("x", (0, 1), "linear"))
    X = [0.0, 0.1, 0.2, 0.3, 0.9, 1.0]
    attach(client, [{"x": x} for x in X], lambda x: {"y": math.sin(9 * x)})
    experiment = client._experiment
    adapter = Generators.BOTORCH_MODULAR(experiment=experiment, botorch_acqf_class=pn.qBPN)
    assert 0.4 < adapter.gen(1).arms[0].parameters["x"] < 0.8


def test_the_input_constructor_passes_options_and_checks_the_measure():
    model = pn.FunctionalGP([0.0, 1.0, 3.0], [0.0, 1.0, 0.0])
    construct = get_acqf_input_constructor(pn.qBPN)
    pending, loss = torch.tensor([[2.0]]), pn.losses.Norm(1)
    inputs = construct(model=model, bounds=[(0, 4)], X_pending=pending, loss=loss, objective=None)
    by_hand = pn.qBPN(model, pn.Uniform(0, 4), loss, X_pending=pending)
    assert pn.qBPN(**inputs)([0.5]) == by_hand([0.5])
    for target in (pn.Uniform(10, 100), pn.Uniform([0, 0], 1)):
        with pytest.raises(ValueError, match="does not lie in the model's search space"):
            construct(model=model, bounds=[(0, 4)], target=target)


def test_an_experiment_is_integrated_from_its_raw_data():
    client = client_for(("z", (1, 2), "log"), ("a", (0, 1), "linear"))
    with pytest.raises(ValueError, match="No completed trial has a value of y"):
        integrate_experiment(client)
    measure = pn.Uniform([1, 0], [2, 1])
    X = measure.sample(10, 0, "sobol")
    Y = torch.stack([X[:, 0] ** 20, X[:, 1]], -1)
    for (z, a), (y, b) in zip(X.tolist(), Y.tolist()):
        index = client.attach_trial({"a": a, "z": z})
        client.attach_data(index, {"y": 0.0, "b": (0.0, 0.1)}, progression=1)
        client.complete_trial(index, {"y": y, "b": (b, 0.1)}, progression=2)
    for finish in (client.mark_trial_failed, lambda index: None):
        client.attach_data(index := client.attach_trial({"z": 1.5, "a": 0.5}), {"y": 1e9}, 1)
        finish(index)
    assert integrate_experiment(client).mean.equal(pn.integrate_data(X, Y[:, 0], measure).mean)
    both = integrate_experiment(client._experiment, metrics=["y", "b"])
    direct = pn.integrate_data(X, Y, measure, [[0, 0.1**2]])
    assert both.Y.equal(Y) and both.variance.equal(direct.variance)


def test_named_inputs_are_matched_to_the_parameters():
    client = client_for(("z", (0, 1), "linear"), ("a", (0, 1), "linear"))
    X = pn.Uniform([0, 0], 1).sample(10, seed=0, method="sobol").tolist()
    attach(client, [{"z": z, "a": a} for z, a in X], lambda z, a: {"y": z})
    result = integrate_experiment(client, {"a": pn.Uniform(0, 1), "z": pn.Uniform(0.6, 1)})
    assert result.mean.item() == pytest.approx(0.8, abs=0.02)


def test_trials_follow_the_names_of_the_measure_also_from_a_file(tmp_path):
    client = client_for(("a", (0, 1), "linear"), ("b", (0, 1), "linear"))
    measure = {"b": pn.Uniform(0.8, 1), "a": scipy.stats.beta(2, 2, scale=0.2)}
    client.set_generation_strategy(generation_strategy(measure, initial=0))
    X = pn.Uniform([0, 0], 1).sample(6, seed=0, method="sobol").tolist()
    attach(client, [{"a": a, "b": b} for a, b in X], lambda a, b: {"y": math.sin(5 * a) * b})
    client.save_to_json_file(str(tmp_path / "ax.json"))
    for own in (client, Client.load_from_json_file(str(tmp_path / "ax.json"))):
        for trial in own.get_next_trials(3).values():
            assert trial["a"] <= 0.2 and trial["b"] >= 0.8
    assert integrate_experiment(client, measure).outputs == ("y",)


def test_a_measure_on_other_parameters_is_refused_by_name():
    client = client_for(("a", (0, 1), "linear"), ("b", (0, 1), "linear"), objective="y, w")
    client.set_generation_strategy(generation_strategy(pn.Uniform({"a": 0, "c": 0}, 1), initial=0))
    attach(client, [{"a": x, "b": x * x} for x in (0.1, 0.5, 0.9)], lambda a, b: {"y": a, "w": b})
    with pytest.raises(ValueError, match="has no input 'b'; it has 'a', 'c'"):
        client.get_next_trials(1)


def test_names_are_stored_as_text():
    names = ("__type", "b c")
    copula = pn.GaussianCopula(dict.fromkeys(names, scipy.stats.expon()), 0.5)
    with pytest.warns(UserWarning, match="draws from it are saved"):
        assert stored(copula).names == names
    text = json.dumps(object_to_json(pn.Uniform([0, 0], 1).named(names)))
    assert object_from_json(json.loads(text)).names == names
    with pytest.raises(ValueError, match="format 3; upgrade"):
        object_from_json(json.loads(text.replace('"version": 2', '"version": 3')))


def test_measures_are_stored_as_json():
    box = pn.Lebesgue(0, 2)
    measure = pn.Product(
        pn.Gaussian([0, 1], [[1, 0.5], [0.5, 2]]),
        pn.Mixture([1, 3], [pn.Uniform(0, 1), pn.Empirical([4, 5], [1, 2])]),
        scipy.stats.lognorm(0.5, scale=3),
        torch.distributions.Beta(2.0, 5.0),
        box,
    )
    text = json.dumps(object_to_json(measure))
    loaded = object_from_json(json.loads(text))
    assert loaded.sample(32, 0).equal(measure.sample(32, 0)) and loaded.mass == 2
    with pytest.raises(ValueError, match="not a distribution"):
        object_from_json(json.loads(text.replace("lognorm", "describe")))


def design_of(client):
    """The criterion with which Ax would choose the next trial."""
    seen, original = [], pn.qBPN.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pn.qBPN, "forward", lambda self, X: seen.append(self) or original(self, X))
        client.get_next_trials(1)
    return seen[0]


def test_integers_and_choices_are_summed_over():
    client = Client(random_seed=0)
    client.configure_experiment(
        [
            RangeParameterConfig("a", (0, 3), "int"),
            ChoiceParameterConfig("b", [1, 2, 9], "int", True),
        ]
    )
    client.configure_optimization("y")
    client.set_generation_strategy(generation_strategy(initial=0))
    *first, last = [{"a": a, "b": b} for a in range(4) for b in (1, 2, 9)]
    attach(client, first, lambda a, b: {"y": a * a + b})
    assert design_of(client).belief.target.mean.item() == pytest.approx(3.5 + 4, abs=0.01)
    attach(client, [last], lambda a, b: {"y": a * a + b})
    assert integrate_experiment(client).mean.item() == pytest.approx(3.5 + 4, abs=1e-4)


def test_the_design_sees_only_the_objective_of_completed_trials():
    client = client_for(("x", (0, 1), "linear"))
    client.configure_optimization("y", outcome_constraints=["c <= 5"])
    client.set_generation_strategy(generation_strategy(initial=0))
    points = [{"x": x} for x in (0.0, 0.2, 0.3, 1.0)]
    attach(client, points, lambda x: {"y": (x, 0.1) if x < 0.25 else x, "c": 1e6 * x * x})
    for x, finish in ((0.6, client.mark_trial_early_stopped), (0.8, lambda index: None)):
        client.attach_data(index := client.attach_trial({"x": x}), {"y": 50.0, "c": 0.0}, 1)
        finish(index)
    model = design_of(client).model
    assert model.num_outputs == 1
    at = model.posterior(torch.tensor([[0.0], [0.3], [0.6], [0.8]]).double())
    assert at.variance[0] > 1e-4 and at.variance[1] < 1e-10 and at.variance[2:].min() > 1e-5
    assert at.mean.abs().max() < 2


class Triangle(pn.measures.Measure):
    dim, bounds = 1, torch.tensor([[0.0], [1.0]]).double()

    def from_unit(self, U):
        return U.sqrt()


def stored(measure):
    generation_strategy(measure)
    return object_from_json(json.loads(json.dumps(object_to_json(pn.as_measure(measure)))))


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_measure_that_is_saved_loads_again():
    histogram = scipy.stats.rv_histogram(([1, 3, 2], [0, 1, 2, 4]), density=True)
    for given in (
        torch.distributions.ContinuousBernoulli(0.3),
        histogram(loc=1),
        pn.UniformSphere(3),
    ):
        torch.testing.assert_close(stored(given).sample(32, 0), pn.as_measure(given).sample(32, 0))
    squared = torch.distributions.TransformedDistribution(
        torch.distributions.Uniform(0.0, 1.0), torch.distributions.PowerTransform(torch.tensor(0.5))
    )
    for given in (squared, Triangle()):
        with pytest.warns(UserWarning, match="draws from it are saved"):
            assert stored(given).points.mean().item() == pytest.approx(2 / 3, abs=1e-4)
