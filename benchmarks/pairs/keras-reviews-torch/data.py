"""Token ids padded on the right with 0, and each Keras layer's weights in `get_weights` order."""

import numpy as np

SHAPES = {
    "tokens": [(50, 10)],
    "lower": [(10, 28), (7, 28), (28,)] * 2,
    "upper": [(14, 28), (7, 28), (28,)] * 2,
    "reader": [(14, 36), (12, 36), (2, 36)],
    "attend": [(12, 3, 4), (3, 4)] * 3 + [(3, 4, 12), (12,)],
    "norm": [(12,), (12,)],
    "ngrams": [(4, 10, 6), (6,)],
    "stars": [(18, 5), (5,)],
}


def checkpoint():
    rng = np.random.default_rng(0)
    layers = {
        name: [rng.normal(0.0, 0.4, shape).astype(np.float32) for shape in shapes]
        for name, shapes in SHAPES.items()
    }
    layers["norm"][0] += 1
    return layers


def inputs():
    tokens = np.random.default_rng(43).integers(1, 50, (3, 8), dtype=np.int32)
    tokens[0, 6:] = tokens[2, 4:] = 0
    return (tokens,)
