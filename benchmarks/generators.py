"""Search for the generating vectors that ``pn_torch/measures/lattice.py`` stores.

python benchmarks/generators.py
"""

import itertools
import math

import numpy as np


def by_bits(dim, levels=range(7, 21), width=64):
    """A generating vector for few inputs, by a beam search that adds one bit for each level.

    The score is the sum, over 2^k points, of the log squared worst-case error of the
    shift-invariant kernel of order 3 with weights 1/2. That error is a sum over the dual lattice,
    taken here over its shortest vectors, since the kernel's own sum is lost in rounding.
    """

    def variance(h):
        return np.where(h == 0, 1, 0.5 / np.maximum(abs(h), 1.0) ** 6)

    # All components but the first, in a hyperbolic cross. The lattice then fixes the first.
    reach, cross = 2 ** {2: 19, 3: 14, 4: 11}[dim], np.zeros((1, 0), dtype=np.int64)
    for _ in range(dim - 1):
        limits = reach // np.maximum(abs(cross), 1).prod(1)
        last = np.concatenate([np.arange(-limit, limit + 1) for limit in limits])
        cross = np.column_stack([cross.repeat(2 * limits + 1, axis=0), last])
    cross = cross[len(cross) // 2 + 1 :]  # one of h and -h
    cross = cross[np.argsort(-variance(cross).prod(1), kind="stable")]
    weights = variance(cross).prod(1)

    starts = itertools.product(range(1, 2 ** (levels[0] - 1), 2), repeat=dim - 1)
    beam, bits = [(0.0, z) for z in starts], list(itertools.product((0, 1), repeat=dim - 1))
    for k in levels:
        n = 2**k
        first = variance(np.minimum(np.arange(n), n - np.arange(n)))
        short, own = cross[:n].astype(float), weights[:n]
        children = []
        for score, parent in beam:
            for z in (np.array(bits) * (n // 2) + parent).tolist():
                error = own @ first[(short @ z).astype(np.int64) & (n - 1)] + 0.5 / n**6
                children.append((round(score + math.log(error), 6), tuple(z)))
        # Permuting or reflecting the inputs gives the same score; keep one of each.
        beam = sorted(dict(sorted(children, reverse=True)).items())[:width]
    return [1, *beam[0][1]]


def by_components(dim, levels=range(6, 21)):
    """A generating vector that is good for 2^k points, for every k in ``levels`` at once.

    Each component in turn minimises the largest ratio, over k, of the squared worst-case error
    to the least that any choice gives. The error is that of the shift-invariant kernel of order 1
    with the weights min(0.05, 1.5 / j): equal for the first inputs, whose order means nothing.
    The odd residues modulo 2^k are the powers of 5 and their negatives, so one FFT per level
    scores all candidates.
    """
    top = levels[-1]
    powers = np.ones(1, dtype=np.int64)
    while len(powers) < 2 ** (top - 2):
        powers = np.concatenate([powers, powers * pow(5, len(powers), 2**top) % 2**top])
    # The points that each level adds, up to their sign: 0, 1/2, 1/4, then 5^b / 2^k.
    added = [powers[: max(2**k // 4, 1)] % 2**k / 2**k for k in range(top + 1)]
    kernel = [2 * math.pi**2 * (x * x - x + 1 / 6) for x in added]
    spectra = [np.fft.rfft(values) for values in kernel]
    products = [np.ones_like(x) for x in added]
    generator = []
    for j in range(1, dim + 1):
        weight, sums, worst = min(0.05, 1.5 / j), np.zeros(1), np.zeros(1)
        for k, (product, spectrum) in enumerate(zip(products, spectra)):
            size = len(product)
            scores = np.fft.irfft(np.fft.rfft(product).conj() * spectrum, size)
            own = (1 + (k > 1)) * ((product - 1).sum() + weight * scores)
            sums, worst = np.resize(sums, size) + own, np.resize(worst, size)
            if k in levels:
                worst = np.maximum(worst, sums / sums.min())
        best = int(worst.argmin()) if j > 1 else 0
        generator.append(int(min(powers[best], 2**top - powers[best])))
        products = [p * (1 + weight * np.roll(k, -best)) for p, k in zip(products, kernel)]
    return generator


if __name__ == "__main__":
    for dim in (2, 3, 4):
        print(by_bits(dim), flush=True)
    print(*by_components(128))
