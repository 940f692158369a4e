"""Two 12x16 RGB images in [0, 1]."""

import numpy as np


def inputs():
    return (np.random.default_rng(44).random((2, 3, 12, 16), dtype=np.float32),)
