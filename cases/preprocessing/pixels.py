"""Two common ways to scale an image for a network."""

import numpy as np


def imagenet(image):
    return (image / 255 - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225])


def symmetric(image):
    return image / 127.5 - 1


def inputs():
    return np.random.default_rng(0).uniform(0, 255, (8, 8, 3))
