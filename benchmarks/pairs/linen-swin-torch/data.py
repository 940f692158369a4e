"""Two standardised 24x24 RGB images."""

import numpy as np


def inputs():
    return (np.random.default_rng(24).standard_normal((2, 24, 24, 3), dtype=np.float32),)
