"""A small image classifier, as a TensorFlow paper might publish it."""

import keras
import numpy as np
from keras import layers


def build():
    keras.utils.set_random_seed(0)
    image = keras.Input((16, 16, 3))
    x = layers.Conv2D(8, 3, strides=2, padding="same", name="conv")(image)
    x = layers.BatchNormalization(name="norm")(x)
    x = layers.Activation("relu")(x)
    x = layers.Flatten()(x)
    return keras.Model(image, layers.Dense(10, name="logits")(x))


def inputs():
    return np.random.default_rng(0).standard_normal((4, 16, 16, 3))
