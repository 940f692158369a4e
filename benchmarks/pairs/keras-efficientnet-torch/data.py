"""Three 36x44 RGB images with raw pixel values."""

import numpy as np


def inputs():
    return (np.random.default_rng(41).integers(0, 256, (3, 36, 44, 3)).astype(np.float32),)
