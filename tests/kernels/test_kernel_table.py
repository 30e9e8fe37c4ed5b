"""The manual's table of kernels and measures is what the registry gives."""

from pathlib import Path

from gpytorch import kernels as gk
from scipy import stats

import pn_torch as pn
from pn_torch.embeddings import registered_kernels

MEASURES = {
    "Box": pn.Uniform([0, 0], 1),
    "Gaussian": pn.Gaussian([0, 0], 1),
    "Correlated Gaussian": pn.Gaussian([0, 0], [[1, 0.5], [0.5, 1]]),
    "Densities": pn.Product(stats.beta(2, 3), stats.gamma(4)),
    "Sphere": pn.UniformSphere(3),
}
OPTIONS = {
    gk.CosineKernel: {"active_dims": [0]},
    gk.PolynomialKernel: {"power": 2},
    gk.SpectralMixtureKernel: {"num_mixtures": 2, "ard_num_dims": 2},
}
WRAPPERS = {gk.AdditiveKernel, gk.ProductKernel, gk.ScaleKernel, pn.kernels.StandardizedKernel}


def table():
    rows = [["Kernel", *MEASURES], ["---"] * (1 + len(MEASURES))]
    for kernel in sorted(registered_kernels() - WRAPPERS, key=lambda k: k.__name__):
        if (package := kernel.__module__.split(".")[0]) not in ("gpytorch", "pn_torch"):
            continue
        if kernel.__module__.startswith(("pn_torch.methods", "pn_torch.families")):  # private
            continue
        row = [f"`{'pn.kernels.' * (package == 'pn_torch')}{kernel.__name__}`"]
        for name, measure in MEASURES.items():
            options = OPTIONS.get(kernel, {})
            if "Sphere" in kernel.__name__ and name != "Sphere":
                row.append("")
            else:
                dims = {"ard_num_dims": measure.dim} if "ard_num_dims" in options else {}
                row.append(pn.embedding_method(kernel(**options | dims), measure))
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_the_table_matches_the_registry():
    expected = table()
    assert expected in (Path(__file__).parents[2] / "docs/kernels.md").read_text(), expected
