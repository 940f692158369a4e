"""Five impressions: user, candidate item, recent items (0 pads), and three raw counts."""

import numpy as np


def inputs():
    rng = np.random.default_rng(41)
    history = rng.integers(1, 23, (5, 6)) * (np.arange(6) < np.array([[6], [2], [4], [1], [5]]))
    counts = rng.integers(0, 200, (5, 3)).astype(np.float32)
    return rng.integers(0, 11, 5), rng.integers(1, 23, 5), history, counts
