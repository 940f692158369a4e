"""Inverted residuals with squeeze-excite under a light segmentation head, from a table of blocks."""

import keras
import numpy as np
from keras import layers

BLOCKS = [
    {"kernel": 3, "expanded": 24, "filters": 12, "stride": 2, "squeezed": 0, "activation": "relu6"},
    {"kernel": 5, "expanded": 36, "filters": 16, "stride": 2, "squeezed": 8, "activation": "hard_swish"},
    {"kernel": 3, "expanded": 40, "filters": 16, "stride": 1, "squeezed": 10, "activation": "hard_swish"},
]


def _normed(x, layer, activation=None):
    x = layers.BatchNormalization(name=f"{layer.name}_bn")(layer(x))
    return layers.Activation(activation)(x) if activation else x


def _squeeze_excite(x, squeezed, prefix):
    gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
    gate = layers.Conv2D(squeezed, 1, activation="relu", name=f"{prefix}_squeeze")(gate)
    gate = layers.Conv2D(x.shape[-1], 1, activation="hard_sigmoid", name=f"{prefix}_excite")(gate)
    return layers.Multiply()([x, gate])


def _inverted_residual(shortcut, prefix, kernel, expanded, filters, stride, squeezed, activation):
    x = _normed(shortcut, layers.Conv2D(expanded, 1, use_bias=False, name=f"{prefix}_expand"), activation)
    depthwise = layers.DepthwiseConv2D(kernel, stride, "same", use_bias=False, name=f"{prefix}_depthwise")
    x = _normed(x, depthwise, activation)
    if squeezed:
        x = _squeeze_excite(x, squeezed, prefix)
    x = _normed(x, layers.Conv2D(filters, 1, use_bias=False, name=f"{prefix}_project"))
    return layers.Add()([shortcut, x]) if shortcut.shape == x.shape else x


def build():
    image = keras.Input((32, 24, 3))
    x = layers.Rescaling(1 / 127.5, -1)(image)
    x = _normed(x, layers.Conv2D(8, 3, 2, "same", use_bias=False, name="stem"), "hard_swish")
    features = []
    for index, block in enumerate(BLOCKS):
        x = _inverted_residual(x, f"block{index}", **block)
        features.append(x)

    context = layers.AveragePooling2D(3, strides=1, padding="same")(x)
    context = layers.Conv2D(20, 1, activation="sigmoid", name="context")(context)
    x = _normed(x, layers.Conv2D(20, 1, use_bias=False, name="aspp"), "relu")
    x = layers.UpSampling2D(2, interpolation="bilinear")(layers.Multiply()([x, context]))
    coarse = layers.Conv2D(5, 1, name="coarse_logits")(x)
    fine = layers.Conv2D(5, 1, name="fine_logits")(features[0])
    model = keras.Model(image, layers.Add()([coarse, fine]), name="lraspp")

    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.6, 1.5, weight.shape))
        elif weight.name == "kernel":
            fan_in = np.prod(weight.shape[:2] if "depthwise" in weight.path else weight.shape[:3])
            weight.assign(rng.normal(0, np.sqrt(2.5 / fan_in), weight.shape))
        else:
            weight.assign(rng.normal(0, 0.2, weight.shape))
    # As in a trained network, a few activations reach relu6's cap.
    for name, gain in [("block0_depthwise_bn", 2.5), ("block0_project_bn", 0.3)]:
        gamma = model.get_layer(name).gamma
        gamma.assign(gamma * gain)
    return model
