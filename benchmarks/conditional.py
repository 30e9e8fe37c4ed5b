"""Coverage and width of ``integrate_data`` for conditional expectations, contrasts and lists.

python benchmarks/conditional.py [--seeds N]
"""

import argparse
import time

import torch
from problems.conditional import NORMAL, PROBLEMS

import pn_torch as pn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    print("| Target | Error | Half-width | Covered | CPU s |")
    for name, (f, design, target, truth, noise) in PROBLEMS.items():
        start, rows = time.process_time(), []
        for seed in range(seeds):
            X = design.sample(60, seed)
            Y = f(*X.T) + noise * NORMAL.sample(60, 1000 + seed)[:, 0]
            result = pn.integrate_data(X, Y, target, learn_noise=noise > 0)
            rows.append(torch.stack([abs(result.mean - truth), result.interval()[1] - result.mean]))
        errors, widths = torch.cat(rows, -1)
        print(
            f"| {name} | {errors.median():.0e} | {widths.median():.0e} | "
            f"{(errors <= widths).sum()}/{len(errors)} | "
            f"{(time.process_time() - start) / seeds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
