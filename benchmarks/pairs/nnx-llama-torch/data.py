"""Two sequences of nine tokens."""

import numpy as np


def inputs():
    return (np.random.default_rng(7).integers(0, 43, (2, 9)),)
