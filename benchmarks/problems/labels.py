"""Random functions of one to three categorical inputs beside one to four continuous ones."""

import itertools
import math

import numpy as np
import torch

import pn_torch as pn

KINDS = ("additive", "material", "ridge", "unrelated", "rare", "kink")

# The order of the reference's Gauss rules, by the number of continuous inputs.
_ORDERS = {1: 40, 2: 24, 3: 14, 4: 10}


class Labelled:
    """The problem of a ``seed``. Each label has hidden properties, in no order.

    The categorical inputs come first, and then one that is uniform.
    """

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng([31, seed])
        self.kind, self.d = KINDS[seed % len(KINDS)], int(random.integers(1, 5))
        self.sizes = random.integers(2, 13, random.integers(1, 4)).tolist()
        self.weights = [random.dirichlet([random.choice([1, 3, 100])] * k) for k in self.sizes]
        self.rare, self.cost = int(random.integers(self.sizes[0])), 10 ** random.uniform(1, 2.5)
        if self.kind == "rare":
            self.weights[0][self.rare] = 10 ** random.uniform(-3.5, -1.7)
        self.weights = [w / w.sum() for w in self.weights]
        scales = [1, *random.uniform(0.1, 1, len(self.sizes) - 1)]
        self.tables = [
            torch.tensor(scale * random.normal(size=(k, 8))) for k, scale in zip(self.sizes, scales)
        ]
        self.normal = [False, *(random.random(self.d - 1) < 0.4)]
        self.slopes = torch.tensor(
            random.uniform(0.3, 1.5, self.d) * random.choice([-1, 1], self.d)
        )
        self.measure = pn.Product(
            *(pn.Categorical({f"l{j}": w for j, w in enumerate(own)}) for own in self.weights),
            *(pn.Gaussian(0.5, 0.09) if flag else pn.Uniform(0, 1) for flag in self.normal),
        )

    def _properties(self, labels: torch.Tensor) -> torch.Tensor:
        return sum(table[labels[:, c]] for c, table in enumerate(self.tables))

    def __call__(self, X: torch.Tensor) -> torch.Tensor:
        labels, x = X[:, : len(self.sizes)].long(), X[:, len(self.sizes) :]
        p, t = self._properties(labels), (x - 0.5) @ self.slopes
        if self.kind == "additive":
            return p[:, 0] + (3 * x * self.slopes).sin().sum(-1) + t**2
        if self.kind == "material":
            return (0.5 * p[:, 0] + t).exp() / (1 + (0.5 * p[:, 1]).exp() * x[:, 0] ** 2)
        if self.kind == "ridge":
            return (1.5 * t + 0.7 * p[:, 0]).tanh() + 0.1 * p[:, 1] * x[:, -1]
        if self.kind == "unrelated":
            own = self.tables[0][labels[:, 0]]
            return p[:, 7] / 2 + (2 * own[:, 5] + 2 * (own[:, : self.d] * x).sum(-1)).cos()
        if self.kind == "rare":
            rare = self.cost * (labels[:, 0] == self.rare) * (1 + x[:, 0] ** 2)
            return 0.3 * p[:, 0] + (t + 0.3 * p[:, 1]).cos() + rare
        return (x[:, 0] - p[:, 2].sigmoid()).relu() * (2 + t.sin()) * (0.3 * p[:, 0]).exp()

    def rules(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Gauss nodes and weights for each continuous input."""
        order = _ORDERS[self.d]
        u, masses = map(torch.tensor, np.polynomial.legendre.leggauss(order))
        z, heights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(order))
        box, bell = ((u + 1) / 2, masses / 2), (0.5 + 0.3 * z, heights / heights.sum())
        return [bell if flag else box for flag in self.normal]

    def integral(self) -> float:
        """A sum over all labels of those rules, which are split at the kink."""
        rules = self.rules()
        x, weights = (torch.cartesian_prod(*own).view(-1, self.d) for own in zip(*rules))
        weights, total = weights.prod(-1), 0.0
        for labels in itertools.product(*map(range, self.sizes)):
            X = torch.cat([x.new_tensor(labels).expand(len(x), -1), x], -1)
            if self.kind == "kink":  # the function is 0 below it
                start = self._properties(X[:1].long())[0, 2].sigmoid()
                X[:, len(labels)] = start + (1 - start) * x[:, 0]
            mass = math.prod(w[j] for w, j in zip(self.weights, labels))
            total += mass * float((1 - start if self.kind == "kink" else 1) * weights @ self(X))
        return total
