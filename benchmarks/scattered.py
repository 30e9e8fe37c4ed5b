"""The default integrate_data on 10,000 scattered points, beside one Cholesky factorisation."""

import resource
import time

import torch

import pn_torch as pn

problem = pn.test_functions.genz("product peak", 3)
X = problem.measure.sample(10_000, seed=0)
pn.integrate_data(X[:8], problem(X[:8]), problem.measure)  # loads the modules

start = time.process_time()
result = pn.integrate_data(X, problem(X), problem.measure)
ours, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

matrix = torch.cdist(X, X).neg_().exp_()
start = time.process_time()
torch.linalg.cholesky(matrix)
floor = time.process_time() - start
error, width = result.mean - problem.integral, result.interval()[1] - result.mean
print(
    f"{ours:.1f} s and {peak / 1e6:.1f} GB, {ours / floor:.1f} times one Cholesky of {floor:.1f} s"
)
print(f"Relative error {abs(error.item()) / problem.integral:.0e}", end=", ")
print(f"half-width {width.item() / problem.integral:.0e}")
