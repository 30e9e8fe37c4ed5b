"""PyVBMC's side of the evidence benchmark."""

import numpy as np
from pyvbmc import VBMC


def evidence(log_joint, dim, budget, seed):
    """Its bound on the log evidence, and draws, in the prior's normal scores.

    As its manual advises, it starts at the prior's centre, and the plausible box is one standard
    deviation to either side. It is made to use the whole budget.
    """
    np.random.seed(seed)
    ones = np.ones((1, dim))
    options = {"max_fun_evals": budget, "min_fun_evals": budget, "display": "off"}
    run = VBMC(
        lambda z: log_joint(np.atleast_2d(z))[0],
        0 * ones,
        -np.inf * ones,
        np.inf * ones,
        -ones,
        ones,
        options,
    )
    posterior, results = run.optimize()
    return {"mean": results["elbo"], "stddev": results["elbo_sd"], "Z": posterior.sample(4096)[0]}
