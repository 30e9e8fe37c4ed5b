"""Joint against one-at-a-time quadrature of radiance along a camera path.

    python benchmarks/illumination.py [MAP.npy] [--parts scale scale_of_model gain models sun]

MAP is a rows x columns x 3 equirectangular array; the default is the procedural sky.
"""

import argparse
import resource
import time

import numpy as np
import torch
from gpytorch.means import ZeroMean

import pn_torch as pn
from pn_torch.kernels import SphereSobolevKernel
from pn_torch.test_functions import Illumination, camera_path

NODES = 32


def joint(scene, cameras, X, Y, mean=ZeroMean):
    """D x 3 estimates from D x n x 3 nodes and values. The channels share each factorisation."""
    labels = torch.arange(len(cameras)).repeat_interleave(X.shape[1]).unsqueeze(-1)
    model = pn.MultiOutputGP(
        torch.cat([X.flatten(0, 1), labels], -1),
        Y.flatten(0, 1).T.unsqueeze(-1),
        task_covariance=scene.task_covariance(cameras),
        covar_module=SphereSobolevKernel(),
        mean_module=mean(),
    )
    return pn.integrate_model(model, scene.measure).mean.T


def from_data(scene, cameras, X, Y):
    """The default inference on the same values."""
    T = cameras.repeat_interleave(X.shape[1], 0)
    return pn.integrate_related_data(X.flatten(0, 1), T, Y.flatten(0, 1), scene.measure, cameras)


def one_call(scene, cameras, seed):
    budget = NODES * len(cameras)
    return pn.integrate_related(scene, scene.measure, cameras, budget, seed=seed, progress=False)


def one_at_a_time(scene, X, Y):
    model = pn.FunctionalGP(X, Y, covar_module=SphereSobolevKernel(), mean_module=ZeroMean())
    return model.posterior_of(scene.measure).mean


def random_nodes(scene, count, seed):
    return scene.measure.sample(count * NODES, seed).view(count, NODES, 3)


def errors(methods, truth, seeds):
    """Each method's RMSE by channel, over the root mean square of the truth."""
    found = [methods(seed) for seed in range(seeds)]
    return {
        name: (torch.stack([run[name] for run in found]) - truth).square().mean((0, 1)).sqrt()
        / truth.square().mean(0).sqrt()
        for name in found[0]
    }


def show(title, table):
    print(title)
    for name, error in table.items():
        cells = " ".join(f"{e:.4f}" for e in error)
        gains = " ".join(f"{g:5.1f}" for g in table["one at a time"] / error)
        print(f"  {name:32} RGB error {cells}   gain {gains}", flush=True)


def gain(scene):
    """The default against the hand-built model, on the same values and on its own nodes."""
    for count, seeds in ((64, 5), (2000, 1)):
        cameras, covered = camera_path(count), []
        truth = scene.integrals(cameras)

        def methods(seed, cameras=cameras, truth=truth, covered=covered):
            X = random_nodes(scene, len(cameras), seed)
            Y = scene(X, cameras.unsqueeze(1))
            results = from_data(scene, cameras, X, Y), one_call(scene, cameras, seed)
            for lower, upper in (result.interval() for result in results):
                covered.append(((lower <= truth) & (truth <= upper)).double().mean())
            return {
                "one at a time": one_at_a_time(scene, X, Y),
                "hand-built": joint(scene, cameras, X, Y),
                "integrate_related_data": results[0].mean,
                "integrate_related": results[1].mean,
            }

        show(f"{count} cameras, {seeds} seeds", errors(methods, truth, seeds))
        print("  coverage", torch.stack(covered).view(-1, 2).mean(0).tolist())


def models(scene):
    for count, seeds in ((64, 10), (2000, 2)):
        cameras = camera_path(count)

        def methods(seed, cameras=cameras):
            X = random_nodes(scene, len(cameras), seed)
            Y = scene(X, cameras.unsqueeze(1))
            return {
                "Monte Carlo": Y.mean(1),
                "one at a time": one_at_a_time(scene, X, Y),
                "joint, zero mean": joint(scene, cameras, X, Y),
                "joint, default mean": joint(scene, cameras, X, Y, lambda: None),
            }

        show(f"{count} cameras, {seeds} seeds", errors(methods, scene.integrals(cameras), seeds))


def sun(scene):
    """Paths that face the brightest pixel. Cutting its light out of the integrand is what helps."""
    brightness = scene.environment.sum(-1)
    azimuth = 360 * (int(brightness.argmax()) % brightness.shape[1] + 0.5) / brightness.shape[1]
    # The brightest 0.1% of pixels are summed directly, and quadrature takes the rest.
    rest = Illumination(
        scene.environment.minimum(scene.environment.flatten(0, 1).quantile(0.999, 0))
    )
    lamps = Illumination(scene.environment - rest.environment)
    for turn in (-45, 0, 45):
        cameras = camera_path(64, azimuth=azimuth + turn)
        direct = lamps.integrals(cameras)

        def methods(seed, cameras=cameras, direct=direct):
            X, views = random_nodes(scene, 64, seed), cameras.unsqueeze(1)
            even = scene.measure.sample(64 * NODES, seed, "fibonacci").view(NODES, 64, 3)
            even = even.transpose(0, 1)
            return {
                "one at a time": one_at_a_time(scene, X, scene(X, views)),
                "joint": joint(scene, cameras, X, scene(X, views)),
                "joint, Fibonacci nodes": joint(scene, cameras, even, scene(even, views)),
                "one at a time, sun summed apart": direct + one_at_a_time(scene, X, rest(X, views)),
                "joint, sun summed apart": direct + joint(scene, cameras, X, rest(X, views)),
            }

        show(f"64 cameras, {turn}° from the sun", errors(methods, scene.integrals(cameras), 4))


def scale(scene):
    for count in (500, 1000, 2000):
        start = time.process_time()
        one_call(scene, camera_path(count), 0)
        report(count, start)


def scale_of_model(scene):
    for count in (200, 2000, 20000):
        cameras, X = camera_path(count), random_nodes(scene, count, 0)
        Y, start = scene(X, cameras.unsqueeze(1)), time.process_time()
        joint(scene, cameras, X, Y)
        report(count, start)


def report(count, start):
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{count:6} cameras: {seconds:6.1f} s, peak memory so far {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", nargs="?")
    parts = {part.__name__: part for part in (scale, scale_of_model, gain, models, sun)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    with torch.no_grad():
        for name in arguments.parts:
            parts[name](Illumination(arguments.map and np.load(arguments.map)))
