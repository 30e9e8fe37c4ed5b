"""Every kind of answer from long tables, against the functions behind them.

python benchmarks/long_tables.py [--seed 0] [--count 10] [--shrink 8]

Each table has one of Genz's families in 2 to 6 inputs, and half have a bump that ten rows show.
The values are exact, or have known or learnt noise, and the rows follow the measure or lean to a
corner. ``shrink`` divides the rows and the limits on them, for a quicker run.
"""

import argparse
import math
import time

import numpy as np
import torch

import pn_torch as pn
from pn_torch.methods.dense import inference

Q = pn.quantities
FAMILIES = "gaussian", "continuous", "oscillatory", "discontinuous", "product peak"


def case(index, seed, rows):
    """Whether each answer covers, and the share of new points that the band holds."""
    random, dim = np.random.default_rng([seed, index]), (2, 3, 4, 6)[index % 4]
    name, bumpy, kind = FAMILIES[index % 5], random.random() < 0.5, index % 3
    problem, power = pn.test_functions.genz(name, dim, seed=seed + index), random.choice([1, 1.5])
    cube, center = problem.measure, torch.as_tensor(random.uniform(0.3, 0.7, dim))
    many = cube.sample(2**20, seed, "sobol")
    unit, half = problem(many).std(), (10 / rows) ** (1 / dim) / 2

    def f(X):
        return problem(X).flatten() + bumpy * 60 * unit * ((X - center).abs().amax(-1) < half)

    X, truth = cube.sample(rows, seed=seed + index) ** power, f(many)
    Y = f(X) + bool(kind) * 0.2 * unit * torch.as_tensor(random.standard_normal(rows))
    options = ({}, {"Yvar": 0.04 * unit**2}, {"learn_noise": True})[kind]
    result = pn.integrate_data(X, Y, cube, **options)
    level = float(truth.mean() + 30 * unit if bumpy else truth.quantile(0.99))
    asked = [Q.Mean(), Q.StdDev(), Q.Quantile(0.9), Q.Probability(above=level)]
    exact = [
        truth.mean(),
        truth.std(correction=0),
        truth.quantile(0.9),
        (truth > level).double().mean(),
    ]
    found = [result, result.estimate(asked[1:], progress=False)]
    lower, upper = (torch.cat(ends) for ends in zip(*(own.interval() for own in found)))
    errors = (torch.cat([own.mean for own in found]) - torch.stack(exact)).abs()
    band = result.predict(new := cube.sample(400, seed=seed + 1))
    held = ((band.mean[:, 0] - f(new)).abs() < 1.96 * band.stddev[:, 0]).double().mean()
    units = torch.stack([exact[1]] * 3 + exact[3:])
    label = (
        f"{name}{' with a bump' * bumpy}, {dim}-D, {('exact', 'known', 'learnt')[kind]}, {power}"
    )
    covered = (lower <= torch.stack(exact)) & (torch.stack(exact) <= upper)
    return label, covered, errors / units, (upper - lower) / 2 / units, held


def main(seed, count, shrink):
    inference._SOLVED //= shrink
    inference._CENTRES //= shrink
    rows = []
    for index in range(count):
        start = time.process_time()
        label, *row = case(index, seed, 40_000 // shrink)
        cells = [f"{e:.1e} ± {w:.1e}{' missed' * (not c)}" for c, e, w in zip(*row[:3])]
        seconds = time.process_time() - start
        print(label, *cells, f"{row[3]:.0%}", f"{seconds:.0f} s", sep=" | ", flush=True)
        rows.append(row)
    covered, errors, widths, held = (torch.stack(own).double() for own in zip(*rows))
    for i, name in enumerate(["Mean", "Standard deviation", "90% quantile", "Probability"]):
        error, width = (math.exp(t[:, i].log().median()) for t in (errors, widths))
        print(f"| {name} | {error:.1e} | {width:.1e} | {covered[:, i].sum():.0f} of {count} |")
    print(f"The bands hold {held.mean():.1%} of new points, and at least {held.min():.1%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--shrink", type=int, default=8)
    main(**vars(parser.parse_args()))
