import keras
import numpy as np
import pytest
import torch
from torch import nn

from rule_checks import Net, assert_unexplained, between_convs, compare, only

PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 3, 6, 6)).astype(np.float32)
MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def model(prepare):
    return Net(lambda m, x: m.body(prepare(x)), body=between_convs(torch.tanh))


@pytest.mark.parametrize(
    ("reference", "port", "fix"),
    [
        (lambda x: x / 127.5 - 1, lambda x: x / 255, "x / 127.5 - 1"),
        (lambda x: x / 255, lambda x: x, "x / 255"),
        (lambda x: x, lambda x: x / 255, "remove this scaling"),
        (
            lambda x: (x / 255 - MEAN) / STD,
            lambda x: (x / 255 - MEAN.flip(0)) / STD.flip(0),
            "(x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]",
        ),
    ],
)
def test_scales_and_offsets(reference, port, fix):
    assert only(compare(model(reference), model(port), PIXELS), "input-scaling").fix == fix


def test_whole_numbers_as_pixels():
    report = compare(
        model(lambda x: x.float() / 255), model(lambda x: x.float() / 256), PIXELS.astype(np.uint8)
    )
    assert only(report, "input-scaling").fix == "x / 255"


def test_a_rescaling_that_the_port_lacks():
    layers = keras.layers
    reference = keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(6, 1, activation="tanh"),
            layers.Conv2D(2, 1),
        ]
    )
    report = compare(reference, between_convs(torch.tanh), PIXELS.transpose(0, 2, 3, 1))
    assert only(report, "input-scaling").fix == "x / 255"


def test_a_scale_inside_the_model_is_not_the_inputs():
    assert_unexplained(compare(between_convs(lambda x: x / 2), between_convs(nn.Identity()), PIXELS))
