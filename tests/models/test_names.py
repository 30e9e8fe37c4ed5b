"""A model keeps the labels of its data, and matches tables, measures and functionals to them."""

import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from botorch.models import ModelListGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from torch.testing import assert_close

import pn_torch as pn

INPUTS = {"a": pn.Uniform(0, 1), "b": pn.Uniform(0, 2)}
REVERSED = dict(reversed(INPUTS.items()))
BOX = pn.Uniform([0, 0], [1, 2])
X, NEW = BOX.sample(16, 0, "sobol"), BOX.sample(3, 1)
Y = torch.stack([3 * X[:, 0], 10 + X[:, 1] ** 2], -1)


def frame(array, columns):
    return pd.DataFrame(array.numpy(), columns=list(columns))


def flipped(array, columns="ab"):
    return frame(array, columns).iloc[:, ::-1]


@pytest.fixture(scope="module")
def gp():
    return pn.FunctionalGP(frame(X, "ab"), frame(Y, "pq"))


@pytest.fixture(scope="module")
def result():
    return pn.integrate_data(X, frame(Y, "pq"), INPUTS)


def test_the_model_of_a_result_has_its_names(result):
    again = pn.integrate_model(result.model, REVERSED)
    assert again.mean[0].item() == pytest.approx(1.5, abs=0.01)
    assert_close(again.mean, pn.integrate_model(result.model, BOX).mean)
    assert (again.names, again.outputs) == (("a", "b"), ("p", "q"))
    assert_close(again.predict(flipped(NEW)).mean, again.predict(NEW).mean)
    with pytest.raises(ValueError, match="The measure has no input 'b'; it has 'a', 'c'"):
        pn.integrate_model(result.model, {"a": INPUTS["a"], "c": INPUTS["b"]})


@pytest.mark.parametrize(
    "table",
    [
        flipped(NEW).assign(note="fine"),
        pl.DataFrame(flipped(NEW).to_dict("list")),
        xr.DataArray(flipped(NEW)),
    ],
)
def test_a_posterior_reads_a_table(result, table):
    for model in (result.model, result.model.models[0], result.model.subset_output([1])):
        assert_close(model.posterior(table).mean, model.posterior(NEW).mean)
    assert_close(result.predict(table).mean, result.predict(NEW).mean)
    with pytest.raises(ValueError, match="X has no column 'a'"):
        result.model.posterior(frame(NEW, "cb"))


def test_a_list_of_models_takes_labelled_values(result):
    values = torch.stack([3 * NEW[:, 0], 10 + NEW[:, 1] ** 2], -1)
    model = result.model.condition_on_observations([flipped(NEW)] * 2, flipped(values, "pq"))
    assert_close(model.posterior(flipped(NEW)).mean, values, atol=1e-4, rtol=0)


LATTICE = pn.Uniform([0, 0], 1).sample(16, 0, "lattice")


@pytest.mark.parametrize(
    "build",
    [
        lambda: pn.FunctionalGP(frame(X, "ab"), Y),
        lambda: pn.KroneckerGP(frame(X, "ab"), Y),
        lambda: pn.LatticeGP(frame(LATTICE, "ab"), LATTICE[:, 0].sin()),
        lambda: pn.MultiOutputGP(frame(X, "ab").assign(task=[0, 1] * 8), Y[:, 0]),
        lambda: pn.LinearRegression(flipped(X), Y[:, 0], 0.1, pn.Gaussian({"a": 0, "b": 0}, 1)),
        lambda: pn.SquareRootGP(frame(X, "ab"), Y[:, 0]),
        lambda: pn.LogGP(flipped(X), pd.Series(-Y[:, 0].numpy()), measure=INPUTS, steps=1),
        lambda: ModelListGP(*(pn.FunctionalGP(frame(X, "ab"), y) for y in Y.T)),
        lambda: pn.FunctionalGP(frame(X, "ab"), Y).subset_output([1]),
    ],
)
def test_every_model_takes_names_from_its_data(build):
    model = build()
    assert_close(model.posterior(flipped(NEW)).mean, model.posterior(NEW).mean)
    assert_close(pn.integrate_model(model, REVERSED).mean, pn.integrate_model(model, BOX).mean)


def test_new_values_are_matched_to_the_outputs(gp):
    values, noise = torch.rand(3, 2).double(), torch.tensor([[1e-2, 1.0]]).double()
    expected = gp.condition_on_observations(NEW, values, noise).posterior(NEW).mean
    tables = flipped(NEW), flipped(values, "pq"), {"p": noise[0, 0], "q": noise[0, 1]}
    for model in (
        gp.condition_on_observations(*tables),
        gp.condition(pn.Evaluation(tables[0]), tables[1], flipped(noise.expand(3, 2), "pq")),
    ):
        assert_close(model.posterior(tables[0]).mean, expected)
    known = gp.condition(pn.Integral(REVERSED), {"q": 11.3, "p": 1.5})
    assert known.posterior_of(BOX).mean.tolist() == pytest.approx([1.5, 11.3], abs=1e-4)
    with pytest.raises(ValueError, match="Y has no column 'q'"):
        gp.condition_on_observations(NEW, frame(values, "pr"))


def test_fantasies_and_paths_read_tables(gp):
    fantasy = gp.fantasize(flipped(NEW), SobolQMCNormalSampler(torch.Size([2]), seed=0))
    assert fantasy.train_X[-3:].equal(NEW)
    paths = draw_matheron_paths(gp, torch.Size([2]))
    assert_close(paths(flipped(NEW)), paths(NEW))


def test_the_task_column_and_the_task_covariance_are_found_by_label():
    rows = frame(X, "ab").assign(task=[0, 1] * 8)[["a", "task", "b"]]
    model = pn.MultiOutputGP(rows, Y[:, 0], task_feature=1)
    assert_close(model.posterior(rows.iloc[:, ::-1]).mean, Y[:, :1], atol=1e-4, rtol=0)
    B = pd.DataFrame([[4.0, 1], [1, 9]], list("qp"), list("qp"))
    related = pn.KroneckerGP(X, frame(Y, "pq"), task_covariance=B)
    assert related.task_covariance.tolist() == [[9, 1], [1, 4]]


def test_the_model_of_fidelities_tells_its_task_column_from_others():
    levels = [(X, Y[:, 0]), (X[:6], 2 * Y[:6, 0])]
    model = pn.integrate_multi_fidelity_data(levels, INPUTS).model
    both = model.posterior(NEW).mean
    assert_close(model.posterior(flipped(NEW).assign(y=1)).mean, both)
    assert_close(model.posterior(flipped(NEW).assign(fidelity=1)).mean, both[:, 1:])


def test_functionals_are_matched_by_name(gp):
    at = pd.DataFrame({"a": [0.2, 0.7]})
    by_hand = pn.Integral(INPUTS["b"], dims=[1], at=at.to_numpy())
    pairs = [
        (pn.Evaluation(flipped(NEW)), pn.Evaluation(NEW)),
        (pn.Integral({"b": INPUTS["b"]}, dims=[0], at=at), by_hand),
        (
            [pn.Evaluation(frame(NEW, "ab")), pn.Evaluation(flipped(NEW)), REVERSED],
            [pn.Evaluation(NEW), pn.Evaluation(NEW), BOX],
        ),
    ]
    for labelled, plain in pairs:
        assert_close(gp.posterior_of(labelled).mean, gp.posterior_of(plain).mean)
    with pytest.raises(ValueError, match="The measure has 'b' as input 0"):
        gp.posterior_of(pn.Integral({"b": INPUTS["b"]}, dims=[0], at=[0.2]))
    with pytest.raises(ValueError, match="which one a derivative's index means is not clear"):
        gp.posterior_of(pn.operators.Partial(0).at(flipped(NEW)))


def test_without_names_a_model_takes_the_order_of_the_first_measure():
    both = pn.integrate_model(pn.FunctionalGP(X, Y[:, 0]), [INPUTS, REVERSED])
    assert both.mean[0] == both.mean[1] and both.names == ("a", "b")


def test_functionals_of_a_table_are_matched_to_its_columns():
    result = pn.integrate_data(frame(X, "ab"), Y[:, 0], pn.Evaluation(flipped(NEW)))
    assert_close(result.mean, 3 * NEW[:, 0], atol=0.05, rtol=0)
    assert_close(result.predict(flipped(NEW)).mean, result.predict(NEW).mean)


def test_dependent_inputs_may_lie_apart_in_the_model():
    pair = pn.Gaussian({"a": 1, "c": 3}, [[0.04, 0.03], [0.03, 0.04]])
    measure = pn.Product(pair, {"b": pn.Uniform(4, 6)})
    points = frame(measure.sample(32, 0, "sobol"), "acb")[["a", "b", "c"]]
    model = pn.FunctionalGP(points, points["a"] + 10 * points["b"] + 100 * points["c"])
    assert pn.integrate_model(model, measure).mean.item() == pytest.approx(351, abs=0.5)


def test_members_of_a_list_must_agree():
    models = ModelListGP(
        pn.FunctionalGP(frame(X, "ab"), Y[:, 0]), pn.FunctionalGP(flipped(X), Y[:, 1])
    )
    with pytest.raises(ValueError, match=r"inputs \('a', 'b'\) and another \('b', 'a'\)"):
        pn.integrate_model(models, BOX)


def test_an_integrated_model_keeps_the_other_names(gp):
    expectation = pn.IntegratedModel(gp, {"b": INPUTS["b"]}, dims=[1])
    assert_close(expectation.posterior(flipped(NEW)).mean, expectation.posterior(NEW[:, :1]).mean)
    values = torch.stack([3 * NEW[:, 0], 10 + NEW[:, 1] ** 2], -1)
    labelled = expectation.condition_on_observations(flipped(NEW), flipped(values, "pq"))
    plain = expectation.condition_on_observations(NEW, values)
    assert_close(labelled.posterior(flipped(NEW)).mean, plain.posterior(NEW[:, :1]).mean)
    with pytest.raises(ValueError, match=r"At dims=\[0\], the model has no input 'b'"):
        pn.IntegratedModel(gp, {"b": INPUTS["b"]}, dims=[0])


def test_a_design_is_in_the_order_of_the_model(gp):
    labelled = pn.qBayesRisk(gp, REVERSED, X_pending=flipped(NEW[:1]))
    plain = pn.qBayesRisk(gp, BOX, X_pending=NEW[:1])
    assert_close(labelled(flipped(NEW[1:])), plain(NEW[1:]))
    assert_close(*(pn.optimal_design(plain, space, 1, maxiter=0) for space in (REVERSED, BOX)))


def test_the_solution_of_a_pde_has_the_names_of_its_domain():
    problem = -pn.operators.Laplacian(), 1, pn.as_measure(INPUTS)
    kernel = pn.kernels.ProductMaternKernel(3.5)
    u = pn.solve_pde(*problem, pn.Dirichlet(0), nodes=flipped(X), covar_module=kernel)
    assert u.interior.equal(X)
    assert_close(u.predict(flipped(NEW)).mean, u.posterior(NEW).mean)
    with pytest.raises(ValueError, match=r"has the columns \('b', 'a'\), not \('a', 'b'\)"):
        pn.solve_pde(*problem, pn.Dirichlet(0, on=flipped(NEW)))
