"""A stack of gated, causal, dilated convolutions over audio, with its variables in one dictionary."""

import numpy as np
import tensorflow as tf

HPARAMS = {"residual": 10, "skip": 14, "features": 5, "dilations": (1, 2, 4, 1), "outputs": 6}


def create_variables(hp, rng):
    def conv(width, n_in, n_out):
        return {
            "w": rng.normal(0, (width * n_in) ** -0.5, (width, n_in, n_out)),
            "b": rng.normal(0, 0.1, n_out),
        }

    r, s = hp["residual"], hp["skip"]
    arrays = {
        "input": conv(4, 1, r),
        "layers": [
            {"dilated": conv(3, r, 2 * r), "local": conv(1, hp["features"], 2 * r), "skip": conv(1, r, s)}
            for _ in hp["dilations"]
        ],
        "norm": {"gamma": rng.uniform(0.7, 1.3, s), "beta": rng.normal(0, 0.1, s)},
        "output": conv(1, s, hp["outputs"]),
    }
    for layer in arrays["layers"][:-1]:
        layer["residual"] = conv(1, r, r)
    return tf.nest.map_structure(lambda array: tf.Variable(array, dtype=tf.float32), arrays)


def causal_conv(x, v, dilation=1):
    history = (v["w"].shape[0] - 1) * dilation
    if history:
        x = tf.pad(x, [[0, 0], [history, 0], [0, 0]])
    return tf.nn.convolution(x, v["w"], padding="VALID", dilations=dilation) + v["b"]


def global_layer_norm(x, v):
    mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
    return v["gamma"] * (x - mean) / tf.sqrt(variance + 1e-8) + v["beta"]


class WaveNet(tf.Module):
    def __init__(self, hp):
        super().__init__()
        self.dilations = hp["dilations"]
        self.v = create_variables(hp, np.random.default_rng(0))

    def __call__(self, samples, features):
        audio = tf.expand_dims(samples / 32768.0, -1)
        local = tf.squeeze(tf.image.resize(features[:, :, None], [samples.shape[1], 1]), 2)
        current = causal_conv(audio, self.v["input"])
        skips = []
        for v, dilation in zip(self.v["layers"], self.dilations, strict=True):
            both = causal_conv(current, v["dilated"], dilation) + causal_conv(local, v["local"])
            signal, gate = tf.split(both, 2, axis=2)
            unit = tf.tanh(signal) * tf.sigmoid(gate)
            skips.append(causal_conv(unit, v["skip"]))
            if "residual" in v:
                current = (current + causal_conv(unit, v["residual"])) * 0.5**0.5
        total = tf.nn.leaky_relu(global_layer_norm(tf.add_n(skips), self.v["norm"]))
        frames = causal_conv(tf.nn.avg_pool1d(total, 4, 2, "SAME"), self.v["output"])
        level = tf.stop_gradient(tf.reduce_mean(tf.abs(frames), axis=[1, 2], keepdims=True))
        return frames / level


def build():
    return WaveNet(HPARAMS)
