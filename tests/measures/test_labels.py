"""Inputs have names, and what carries labels is matched by them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.distributions as td
import xarray as xr
from scipy import stats

import pn_torch as pn
from pn_torch.measures import aligned, discretize
from pn_torch.tensors import precision_of

INPUTS = {"load": stats.gamma(20), "gap": 2, "area": td.LogNormal(0.0, 0.2)}
NAMED = pn.as_measure(INPUTS)
X = NAMED.sample(12, seed=0, method="sobol")
FRAME = pd.DataFrame(X.numpy(), columns=list(INPUTS), index=[f"run {i}" for i in range(12)])
SHUFFLED = FRAME[["area", "load", "gap"]].assign(note="fine", when=pd.Timestamp(0))
POLARS = pl.DataFrame(SHUFFLED.drop(columns="when").to_dict("list"))
ARRAY = xr.DataArray(FRAME[["area", "load", "gap"]], dims=["run", "input"])
COVARIANCE = pd.DataFrame([[4, 1], [1, 9]], index=["a", "b"], columns=["a", "b"])


def with_cell(value, dtype=object):
    frame = FRAME.astype(dtype)
    frame.loc["run 3", "area"] = value
    return frame


@pytest.mark.parametrize(
    "measure",
    [
        {"a": stats.gamma(2), "b": stats.poisson(2)},
        {"a": pn.Lebesgue(0, 2), "b": pn.Lebesgue(1, 2)},
        {"a": pn.Lebesgue(0, 2), "b": 3},
        {("a", "b"): td.Dirichlet(torch.ones(2))},
        pn.Product({"a": stats.norm()}, {"b": stats.expon()}),
        pn.Gaussian(0, COVARIANCE),
        pn.Uniform({"a": 0, "b": 1}, 2),
        pn.Empirical(COVARIANCE),
        pn.Mixture([1, 1], [{"a": 0, "b": stats.expon()}, pn.Gaussian([0, 0], 1)]),
        pn.GaussianCopula({"a": stats.expon(), "b": stats.uniform()}, 0.5),
    ],
)
def test_names_are_kept(measure):
    measure, one = pn.as_measure(measure), torch.ones(2, dtype=torch.float64)
    plain = measure.normalized()
    for kept in (plain, measure.to("cpu"), plain.affine(one, one), measure.standard()):
        assert kept.names == ("a", "b")
    assert measure.batch(0).names == discretize(measure, 64).names == ("a", "b")
    assert plain.marginal([1, 0]).names == ("b", "a") and plain.marginal([1]).names == ("b",)
    assert pn.Product(stats.norm(), measure).names == ("input 0", "a", "b")
    assert measure.label(1) == "b" and measure.named(None).label(1) == "input 1"


def test_a_dict_is_the_product_of_its_values():
    assert X.equal(pn.Product(*INPUTS.values()).sample(12, seed=0, method="sobol"))
    assert pn.as_measure({"a": pn.Lebesgue(0, 2), "b": pn.Lebesgue(1, 4)}).mass == 6
    assert pn.as_measure({"x": pn.UniformSphere(3)}).names == ("x[0]", "x[1]", "x[2]")
    result = pn.integrate(lambda X: X.sum(-1), INPUTS, budget=16, progress=False)
    assert result.mean.item() == pytest.approx(22 + np.exp(0.02), abs=0.02)


@pytest.mark.parametrize(
    "table",
    [
        SHUFFLED,
        SHUFFLED.convert_dtypes(),
        SHUFFLED.astype(str),
        SHUFFLED.rename(columns=lambda label: f" {label}"),
        SHUFFLED.to_dict(),
        SHUFFLED.to_dict("list"),
        SHUFFLED.to_dict("records"),
        SHUFFLED.to_records(),
        [row for _, row in SHUFFLED.iterrows()],
        {"area": FRAME["area"][::-1], "load": FRAME["load"], "gap": X[:, 1]},
        X.numpy(),
        POLARS,
        POLARS.to_dicts(),
        ARRAY,
        ARRAY.T,
        list(ARRAY),
        ARRAY.to_dataset("input"),
        ARRAY.to_dataset("input").set_coords("gap"),
        xr.DataArray(X.numpy()),
        X.numpy().astype(">f8"),
        FRAME.to_records(index=False).astype([(name, ">f8") for name in INPUTS]),
        X.numpy().astype(np.longdouble),
        X.numpy().astype(object),
    ],
)
def test_tables_are_matched_by_label(table):
    assert NAMED.check_points(table).equal(X)


def test_one_point_and_one_column():
    assert NAMED.check_points(SHUFFLED.iloc[2]).equal(X[2:3])
    assert NAMED.check_points(SHUFFLED.iloc[2].to_dict()).equal(X[2:3])
    assert NAMED.marginal([0]).check_points(FRAME["load"]).equal(X[:, :1])
    assert NAMED.check_points(ARRAY[2]).equal(X[2:3])
    for column in (POLARS["load"], ARRAY.sel(input="load"), pl.Series(X[:, 0].numpy())):
        assert NAMED.marginal([0]).check_points(column).equal(X[:, :1])
    assert NAMED.check_points(ARRAY.expand_dims(batch=2)).equal(X.expand(2, -1, -1))


def test_without_names_a_table_is_taken_by_position():
    assert NAMED.named(None).check_points(FRAME.iloc[:, ::-1]).equal(X.flip(-1))


def test_columns_keep_their_graph_and_their_precision():
    leaf = X.clone().requires_grad_()
    assert NAMED.check_points(dict(zip(INPUTS, leaf.mT))).requires_grad
    assert pn.Uniform({"a": leaf[0, 0], "b": 0.0}, 100).bounds.requires_grad
    single = SHUFFLED.astype({name: "float32" for name in INPUTS})
    nodes, values, _ = aligned(NAMED.names, single, single["load"].astype("Float32"))
    assert nodes.dtype == values.dtype == torch.float32
    assert precision_of(np.ones(3, ">f4")) == torch.finfo(torch.float32).eps


@pytest.mark.parametrize(
    "table, cause",
    [
        (SHUFFLED.drop(columns="gap"), "no column 'gap'; it has 'area', 'load'"),
        (pd.DataFrame(X.numpy()), "no column 'load', 'gap', 'area'"),
        (pd.concat([FRAME, FRAME["area"]], axis=1), "'area' more than once"),
        (pd.read_csv(io.StringIO("load,gap,area,gap\n1,2,3,4")), "'gap' and also 'gap.1'"),
        (with_cell("1,5"), r"'area' of X has '1,5', which is no number, in row 3 \(.*'run 3'"),
        (with_cell(None), "'area' of X.*empty.*row 3"),
        (with_cell(pd.NA, "Float64"), "'area' of X.*empty.*row 3"),
        (with_cell(np.inf, float), "'area' of X.*inf in row 3"),
        (SHUFFLED.assign(gap=SHUFFLED["when"]), "'gap' of X has '1970.*no number"),
        ({"load": [1, 2], "gap": [2], "area": [1, 1]}, "'gap' of X has 1 rows"),
        (POLARS.drop("gap"), "no column 'gap'; it has 'area', 'load'"),
        (POLARS.with_columns(gap=None), "'gap' of X.*empty.*row 0"),
        (ARRAY.assign_coords(input=["area", "load", "gaps"]), "no column 'gap'"),
        (ARRAY.where(ARRAY.run != "run 3"), r"'load' of X.*empty.*row 3 \(.*'run 3'"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(table, cause):
    with pytest.raises(ValueError, match=cause):
        NAMED.check_points(table)


def test_values_follow_the_rows_of_the_nodes():
    Y = FRAME[["load", "area"]].set_axis(["p", "q"], axis=1)
    noise = Y / 1e4
    clean = pn.integrate_data(X, Y.to_numpy(), INPUTS, noise.to_numpy())
    found = pn.integrate_data(SHUFFLED, Y[::-1].convert_dtypes(), INPUTS, noise.iloc[::-1, ::-1])
    torch.testing.assert_close((found.mean, found.variance), (clean.mean, clean.variance))
    assert aligned(NAMED.names, FRAME, Y["p"][::-1])[1].equal(X[:, 0])
    assert aligned(None, X, Y, pd.Series({"q": 2.0, "p": 1.0}))[2].tolist() == [[1, 2]]


def test_xarray_is_matched_by_coordinates_and_by_the_names_of_its_dimensions():
    Y = ARRAY.sel(input=["load", "area"]).rename(input="output")
    nodes, values, noise = aligned(NAMED.names, ARRAY.T, Y[::-1].T, (Y / 4)[:, ::-1])
    assert nodes.equal(X) and values.equal(X[:, ::2]) and noise.equal(values / 4)
    assert aligned(NAMED.names, ARRAY, Y[::-1, 0])[1].equal(X[:, 0])
    square = pn.Uniform({"a": -1, "b": 0}, {"a": 1, "b": 2})
    points = xr.DataArray(square.sample(12, 0, "sobol"), {"input": ["a", "b"]}, ["run", "input"])
    result = pn.integrate_data(points[:, ::-1], 3 * points.sel(input="a"), square)
    assert result.mean.item() == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize(
    "noise", [[[0.2, 0.1]], {"p": 0.1, "q": 0.2}, pd.Series({"q": 0.2, "p": 0.1})]
)
def test_values_and_their_noise_take_the_order_of_the_outputs(table, noise):
    Y = table({"q": [3.0, 4.0], "p": [1.0, 2.0]})
    _, values, variances = aligned(None, X[:2], Y, noise, outputs=("p", "q"))
    assert values.tolist() == [[1, 3], [2, 4]] and variances.tolist() == [[0.1, 0.2]]
    assert aligned(None, X[:2], Y, [5, 6], outputs=("p", "q"))[2].tolist() == [5, 6]  # by row


@pytest.mark.parametrize(
    "Y, cause",
    [
        (pd.DataFrame({"p": [1], "r": [2]}), "Y has no column 'q'; it has 'p', 'r'"),
        (pl.DataFrame({"p": [1], "q": [2], "r": [3]}), "'r', where only 'p', 'q' belong"),
        (pd.DataFrame([[1, 2, 3]], columns=["p", "q", "p"]), "'p' more than once"),
        (pd.Series([1], name="p"), "no column 'q'"),
    ],
)
def test_values_of_other_outputs_are_refused_by_name(Y, cause):
    with pytest.raises(ValueError, match=cause):
        aligned(None, X[:1], Y, outputs=("p", "q"))


def test_levels_are_matched_to_the_best_one():
    frame = FRAME[["load", "area"]]
    Y = pd.DataFrame({0.5: frame["load"], 1.5: frame["area"]})
    box = pn.Uniform(*pn.Empirical(frame).bounds)
    levels = [(frame.iloc[:, ::-1], Y.iloc[:, ::-1]), (frame[:6], Y[:6] / 10)]
    result = pn.integrate_multilevel(levels, box)
    assert result.names == ("load", "area") and result.outputs == ("0.5", "1.5")
    assert result.X[:12, :2].equal(X[:, ::2]) and result.Y[:12].equal(X[:, ::2])


@pytest.mark.parametrize("table", [POLARS.select("area", "load"), ARRAY[:, :2].to_dataset("input")])
def test_the_statistics_of_a_table_make_measures(table):
    bounds = pn.Empirical(X[:, [2, 0]]).bounds
    box = pn.Uniform(table.min(), table[["load", "area"]].max())
    assert box.names == ("area", "load") and box.bounds.equal(bounds)
    normal = pn.Gaussian(table.mean(), table[["load", "area"]].max())
    assert normal.names == box.names and normal.covariance.equal(bounds[1].diag())
    assert pn.Lebesgue(table.min(), np.inf).names == pn.Empirical(table).names == box.names


def test_a_study_takes_a_table():
    study = pn.Study(INPUTS, 16)
    study.add(SHUFFLED, FRAME["load"][::-1])
    assert study.X.equal(X) and study.Y.equal(X[:, :1])


@pytest.mark.parametrize(
    "nodes, values, cause",
    [
        (FRAME, FRAME["load"].reset_index(drop=True), "which belong together"),
        (FRAME.reset_index()[::-1], pd.Series(X[:, 0].numpy()), "which belong together"),
        (FRAME, with_cell("failed")["area"], "Y has 'failed'.*row 3"),
        (FRAME, FRAME["load"][1:], "lengths differ"),
    ],
)
def test_values_that_may_belong_to_other_rows_are_refused(nodes, values, cause):
    with pytest.raises(ValueError, match=cause):
        pn.integrate_data(nodes, values, INPUTS)


@pytest.mark.parametrize(
    "covariance",
    [
        COVARIANCE,
        COVARIANCE[::-1],
        COVARIANCE.reset_index(drop=True),
        COVARIANCE.to_dict(),
        [[9, 1], [1, 4]],
    ],
)
def test_a_covariance_follows_the_mean(covariance):
    normal = pn.Gaussian(pd.Series({"b": 2, "a": 1}), covariance)
    assert normal.names == ("b", "a") and normal.matches(pn.Gaussian([2, 1], [[9, 1], [1, 4]]))


def test_labelled_bounds_weights_and_components():
    box = pn.Lebesgue(pd.Series({"a": 0, "b": 10}), {"b": 20, "a": 1})
    assert box.names == ("a", "b") and box.bounds.tolist() == [[0, 10], [1, 20]]
    draws = pn.Empirical(FRAME, FRAME["load"][::-1])
    torch.testing.assert_close(draws.weights, X[:, 0] / X[:, 0].sum())
    assert pn.Empirical(FRAME["load"]).names == ("load",)
    assert pn.Empirical(pd.DataFrame(X.numpy())).names is None
    mixture = pn.Mixture([1, 1], [{"a": 0, "b": 10}, {"b": 20, "a": 1}])
    assert mixture.moments(torch.eye(2, dtype=torch.long)).tolist() == [0.5, 15]


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: pn.Gaussian({"a": 0, "c": 0}, COVARIANCE), "mean has no entry 'b'"),
        (lambda: pn.Uniform({"a": 0, "b": 0}, {"a": 1}), "upper has no entry 'b'"),
        (lambda: pn.Uniform({"a": 0, "b": 2}, 1), "of b are reversed"),
        (lambda: pn.Product(INPUTS, {"gap": 1}), "named 'gap'"),
        (lambda: pn.as_measure({"load": stats.gamma(-1)}), "'load'.*invalid"),
        (lambda: pn.as_measure({("a", "b"): stats.norm()}), "2 names"),
        (lambda: pn.Mixture([1, 1], [{"a": 0}, {"b": 0}]), "no input 'a'"),
        (lambda: pn.Empirical(SHUFFLED), "'note' of points has 'fine'"),
    ],
)
def test_labels_that_do_not_fit_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
