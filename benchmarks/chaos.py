"""OpenTURNS' sparse polynomial chaos on the published simulators.

``python benchmarks/chaos.py answers.json`` prints the typical error of its mean. The file keeps
its answers by "name/n/seed", and those that are there already are not computed again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from peers import Peer
from peers.chaos import chaos
from problems import simulators
from scipy import stats

#: Smaller errors, in standard deviations of the output, all count as this one.
FLOOR = 1e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    answers = json.loads(args.answers.read_text()) if args.answers.exists() else {}
    with Peer("openturns") as peer:
        for part in (simulators.development, simulators.held_out):
            problems = part()
            for budget in (64, 128):
                errors = []
                for problem in problems:
                    n = budget // 2 if problem.measure.dim == 1 else budget
                    key = f"{problem.name}/{n}/{args.seed}"
                    if key not in answers:
                        X = problem.measure.sample(n, args.seed, "sobol")
                        answers[key] = chaos(peer, problem, X)
                        args.answers.write_text(json.dumps(answers))
                    errors.append(abs(answers[key]["mean"] - problem.integral) / problem.stddev)
                print(f"{part.__name__:12}{budget:4}{stats.gmean(np.maximum(errors, FLOOR)):10.1e}")


if __name__ == "__main__":
    main()
