"""Multilevel quadrature against multilevel Monte Carlo, on runs of a tsunami simulator.

    python benchmarks/tsunami.py tsunami.csv

The data are those of Li, Giles, Karvonen, Guillas and Briol, Multilevel Bayesian Quadrature (2023).
"""

import sys

import numpy as np

import pn_torch as pn

INPUTS = pn.Uniform([0.125, 100, 5], [0.5, 200, 15])
REFERENCE = 8520.1  # the authors' estimate


def levels_of(rows):
    groups = (rows[rows["level"] == level] for level in np.unique(rows["level"]))
    return [
        (np.stack([g["thickness"], g["length"], g["slope"]], -1), g["fine"] - g["coarse"])
        for g in groups
    ]


def main(path):
    table = np.genfromtxt(path, delimiter=",", names=True)
    print("budget  RMSE  Monte Carlo  ratio  covered  half-width")
    for budget in np.unique(table["budget"]):
        rows, found = table[table["budget"] == budget], []
        for repetition in np.unique(rows["repetition"]):
            levels = levels_of(rows[rows["repetition"] == repetition])
            result = pn.integrate_multilevel(levels, INPUTS)
            width = (result.interval()[1] - result.mean).item()
            found.append((result.mean.item(), sum(Y.mean() for _, Y in levels), width))
        *estimates, widths = np.array(found).T
        errors = np.array(estimates) - REFERENCE
        ours, plain = np.sqrt((errors**2).mean(1))
        covered = f"{(abs(errors[0]) <= widths).sum()}/{len(widths)}"
        print(
            f"{budget:6.0f} {ours:5.1f} {plain:12.1f} {plain / ours:6.1f} {covered:>8} "
            f"{np.median(widths):11.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
