"""Two clips of 16-bit samples, and five spectral features for every fourth sample."""

import numpy as np


def inputs():
    rng = np.random.default_rng(9)
    samples = rng.integers(-30_000, 30_000, (2, 28)).astype(np.float32)
    return samples, rng.standard_normal((2, 7, 5), dtype=np.float32)
