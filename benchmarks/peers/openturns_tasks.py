"""OpenTURNS' side of the benchmarks: sparse polynomial chaos (Blatman and Sudret, 2011)."""

import math

import numpy as np
import openturns as ot

ot.TBB.Disable()
ot.Log.Show(ot.Log.NONE)

#: The most candidate terms, and the highest degree.
MAX_TERMS, MAX_DEGREE = 3000, 30

#: The search stops after this many degrees that gain nothing. An even function needs two.
PATIENCE = 3

#: SciPy's families at location 0 and scale 1, by their shape parameters.
LAWS = {
    "uniform": lambda: ot.Uniform(0, 1),
    "norm": ot.Normal,
    "lognorm": lambda s: ot.LogNormal(0, s),
    "gumbel_r": lambda: ot.Gumbel(1, 0),
    "beta": lambda a, b: ot.Beta(a, b, 0, 1),
    "triang": lambda mode: ot.Triangular(0, mode, 1),
    "truncnorm": lambda a, b: ot.TruncatedNormal(0, 1, max(a, -10), min(b, 10)),
    "truncgumbel": lambda a, b: ot.TruncatedDistribution(ot.Gumbel(1, 0), ot.Interval(a, b)),
}


def chaos(X, y, inputs, level=0.95):
    """The output's moments, quantile and Sobol indices from values ``y`` at nodes ``X``.

    LARS picks the terms, and the corrected leave-one-out error picks their number and the total
    degree. Each input is a dictionary of a SciPy family's ``name``, ``shapes``, ``loc`` and
    ``scale``, and gets the polynomials that are orthogonal under its own law. A log-normal input
    gets Hermite's in its logarithm, since its own are not complete.
    """
    laws = [LAWS[law["name"]](*law["shapes"]) for law in inputs]
    X = (np.array(X) - [law["loc"] for law in inputs]) / [law["scale"] for law in inputs]
    families = [
        ot.StandardDistributionPolynomialFactory(ot.Normal() if given["name"] == "lognorm" else law)
        for given, law in zip(inputs, laws)
    ]
    basis, dim = ot.OrthogonalProductPolynomialFactory(families), len(laws)
    data = ot.Sample(X), ot.Sample(np.reshape(y, (-1, 1))), ot.JointDistribution(laws)
    selection = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    error, degree, best = math.inf, 0, None
    for trial in range(1, MAX_DEGREE + 1):
        terms = math.comb(dim + trial, dim)
        if terms > MAX_TERMS or trial > degree + PATIENCE:
            break
        algorithm = ot.FunctionalChaosAlgorithm(
            *data, ot.FixedStrategy(basis, terms), ot.LeastSquaresStrategy(selection)
        )
        algorithm.run()
        result = algorithm.getResult()
        if (least := min(result.getErrorHistory())) < error:
            error, degree, best = least, trial, result

    moments, indices = ot.FunctionalChaosRandomVector(best), ot.FunctionalChaosSobolIndices(best)
    points = ot.LowDiscrepancyExperiment(ot.SobolSequence(), basis.getMeasure(), 2**16 - 1)
    return {
        "mean": moments.getMean()[0],
        "stddev": math.sqrt(moments.getCovariance()[0, 0]),
        "quantile": best.getComposedMetaModel()(points.generate()).computeQuantile(level)[0],
        "first_order": [indices.getSobolIndex(i) for i in range(dim)],
        "total": [indices.getSobolTotalIndex(i) for i in range(dim)],
        "degree": degree,
        "leave_one_out": error,
    }
