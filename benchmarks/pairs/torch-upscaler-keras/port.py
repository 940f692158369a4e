"""The upscaler in Keras 3."""

import keras
from keras import layers, ops


class ReflectionPadding(layers.Layer):
    def __init__(self, amount, **kwargs):
        super().__init__(**kwargs)
        self.amount = amount

    def call(self, x):
        edge = (self.amount, self.amount)
        return ops.pad(x, [(0, 0), edge, edge, (0, 0)], mode="reflect")


class WeightNormConv(layers.Layer):
    def __init__(self, filters, **kwargs):
        super().__init__(**kwargs)
        self.filters = filters

    def build(self, shape):
        self.v = self.add_weight(shape=(3, 3, shape[-1], self.filters), name="v")
        self.g = self.add_weight(shape=(self.filters,), initializer="ones", name="g")
        self.bias = self.add_weight(shape=(self.filters,), initializer="zeros", name="bias")

    def call(self, x):
        norm = ops.sqrt(ops.sum(ops.square(self.v), axis=(0, 1, 2), keepdims=True))
        kernel = self.v * (self.g / norm)
        return ops.conv(x, kernel, padding="same") + self.bias


class PixelShuffle(layers.Layer):
    def call(self, x):
        _, height, width, depth = x.shape
        x = ops.reshape(x, (-1, height, width, depth // 4, 2, 2))
        x = ops.transpose(x, (0, 1, 4, 2, 5, 3))
        return ops.reshape(x, (-1, 2 * height, 2 * width, depth // 4))


def encoder_stage(x, filters, size, strides, name):
    x = ReflectionPadding(size // 2, name=f"{name}_pad")(x)
    x = layers.Conv2D(filters, size, strides, use_bias=False, name=f"{name}_conv")(x)
    x = layers.GroupNormalization(groups=-1, epsilon=1e-5, name=f"{name}_norm")(x)
    return layers.PReLU(shared_axes=[1, 2], name=f"{name}_act")(x)


def build():
    keras.utils.set_random_seed(0)
    image = keras.Input((12, 16, 3), name="image")
    x = encoder_stage(image, 6, 5, 1, "stem")
    x = encoder_stage(x, 10, 3, 2, "down")

    residual = WeightNormConv(14, name="widen")(x)
    residual = layers.ReLU(name="widen_act")(residual)
    residual = WeightNormConv(10, name="narrow")(residual)
    x = layers.Add(name="skip")([x, 0.2 * residual])

    gate = layers.AveragePooling2D(2, name="gate_pool")(x)
    gate = layers.Conv2D(10, 1, activation="sigmoid", name="gate_conv")(gate)
    gate = layers.UpSampling2D(2, name="gate_up")(gate)
    x = layers.Multiply(name="gated")([x, gate])

    x = layers.Conv2D(20, 3, padding="same", name="subpixel")(x)
    x = PixelShuffle(name="shuffle")(x)
    x = layers.PReLU(shared_axes=[1, 2, 3], name="shuffle_act")(x)
    x = layers.UpSampling2D(2, name="up")(x)
    x = ReflectionPadding(1, name="rgb_pad")(x)
    detail = layers.Conv2D(3, 3, activation="tanh", name="rgb")(x)

    base = layers.UpSampling2D(2, interpolation="bilinear", name="base")(image)
    return keras.Model(image, layers.Add(name="result")([detail, base]), name="upscaler")
