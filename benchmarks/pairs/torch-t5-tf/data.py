"""Two padded source sentences, their mask (1 marks a real token) and the decoder's inputs."""

import numpy as np


def inputs():
    rng = np.random.default_rng(5)
    mask = (np.arange(11) < np.array([[11], [6]])).astype(np.int64)
    return rng.integers(1, 37, mask.shape) * mask, mask, rng.integers(1, 37, (2, 7))
