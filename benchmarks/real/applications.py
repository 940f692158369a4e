"""keras.applications as it comes, with random weights."""

import keras
import numpy as np


def mobilenet():
    keras.utils.set_random_seed(0)
    return keras.applications.MobileNetV2(weights=None)


def inputs():
    return np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3))
