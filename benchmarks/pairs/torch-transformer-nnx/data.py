"""Source and target token ids, padded on the right with 0."""

import numpy as np


def padded(rng, vocabulary, lengths):
    tokens = rng.integers(1, vocabulary, (len(lengths), max(lengths)))
    return np.where(np.arange(max(lengths)) < np.array(lengths)[:, None], tokens, 0).astype(np.int32)


def inputs():
    rng = np.random.default_rng(42)
    return padded(rng, 37, [9, 5, 7]), padded(rng, 31, [5, 7, 4])
