"""Keras's own EfficientNetV2, narrowed and cut to three stages."""

import keras
import numpy as np
from keras.src.applications.efficientnet_v2 import EfficientNetV2  # the public variants fix their blocks

FIELDS = "conv_type num_repeat kernel_size strides expand_ratio input_filters output_filters se_ratio"
STAGES = [(1, 1, 3, 1, 1, 160, 160, 0), (1, 2, 3, 2, 2, 160, 320, 0), (0, 2, 5, 2, 3, 320, 480, 0.25)]


def build():
    keras.utils.set_random_seed(0)
    model = EfficientNetV2(
        width_coefficient=0.05,
        depth_coefficient=1.0,
        default_size=36,
        blocks_args=[dict(zip(FIELDS.split(), stage, strict=True)) for stage in STAGES],
        name="efficientnetv2-b0",
        weights=None,
        input_shape=(36, 44, 3),
        classes=7,
    )
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name == "kernel":
            fan_in = np.prod(weight.shape[:2] if "dwconv" in weight.path else weight.shape[:-1])
            weight.assign(rng.normal(0.0, np.sqrt(2 / fan_in), weight.shape))
        elif weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.7, 1.3, weight.shape))
        else:
            weight.assign(rng.normal(0.0, 0.15, weight.shape))
    return model
