"""Integrals to infinity and over regions, at the default budget and without a hint of scale.

    python benchmarks/domains.py [--tuning] [--seeds N]

The change of variables was chosen on the ``--tuning`` problems, and is reported on the others.
"""

import argparse
import time

import torch
from problems.domains import OTHERS, TUNING

import pn_torch as pn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    print("| Integrand | Error | Half-width | Covered | Farthest node | CPU s |")
    for name, (f, region, truth) in (TUNING if options.tuning else OTHERS).items():
        start, rows = time.process_time(), []
        for seed in range(options.seeds):
            result = pn.integrate(lambda X, f=f: f(*X.T), region, seed=seed, progress=False)
            error, width = abs(result.mean - truth), result.interval()[1] - result.mean
            rows.append([error.item() / truth, width.item() / truth, result.X.abs().max().item()])
        errors, widths, farthest = torch.tensor(rows).T
        print(
            f"| {name} | {errors.median():.0e} | {widths.median():.0e} | "
            f"{(errors <= widths).sum()}/{options.seeds} | {farthest.max():.0e} | "
            f"{(time.process_time() - start) / options.seeds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
