"""The global mean temperature from 128 random sites: python benchmarks/temperature.py DATA_FOLDER

The folder holds surface_temperature.npy, six monthly means of the Met Office's GloSea4 forecast
on a 145 x 192 grid (British Crown copyright 2018, Open Government Licence).
"""

import sys
from pathlib import Path

import numpy as np

import pn_torch as pn

fields = np.load(Path(sys.argv[1], "surface_temperature.npy")).astype(float)
edges = np.radians(np.clip(-90.625 + 1.25 * np.arange(146), -90, 90))
truths = fields.mean(-1) @ np.diff(np.sin(edges)) / 2

sphere, runs = pn.UniformSphere(3), []
for draw in range(120):
    month, X = draw % 6, sphere.sample(128, seed=draw)
    x, y, z = X.numpy().T
    row = np.rint((np.degrees(np.arcsin(z)) + 90) / 1.25).astype(int)
    column = np.rint(np.degrees(np.arctan2(y, x)) / 1.875).astype(int) % 192
    Y, truth = fields[month, row, column], truths[month]
    result = pn.integrate_data(X, Y, sphere)
    lower, upper = (end.item() for end in result.interval())
    runs.append(
        (result.mean.item() - truth, Y.mean() - truth, lower <= truth <= upper, upper - lower)
    )

ours, average, covered, width = np.array(runs, float).T
ours, average = np.sqrt(np.mean(ours**2)), np.sqrt(np.mean(average**2))
ratio, half = ours / average, np.median(width) / 2
print(f"RMSE over {len(runs)} draws: {ours:.2f} K, {ratio:.2f} of the average's {average:.2f} K")
print(f"95% intervals cover {covered.mean():.0%}, at a median half-width of {half:.2f} K")
