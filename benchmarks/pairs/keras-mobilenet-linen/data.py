"""Two 32x24 RGB images with raw pixel values."""

import numpy as np


def inputs():
    return (np.random.default_rng(3).integers(0, 256, (2, 32, 24, 3)).astype(np.float32),)
