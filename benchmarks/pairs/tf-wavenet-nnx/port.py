"""The audio model in NNX, with a convolution each for the filter and the gate."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx


class GatedUnit(nnx.Module):
    def __init__(self, channels, skip_channels, cond_channels, dilation, *, is_last, rngs):
        dilated = partial(nnx.Conv, channels, channels, 3, kernel_dilation=dilation, padding="CAUSAL")
        self.filter_conv = dilated(rngs=rngs)
        self.gate_conv = dilated(rngs=rngs)
        self.filter_cond = nnx.Linear(cond_channels, channels, rngs=rngs)
        self.gate_cond = nnx.Linear(cond_channels, channels, rngs=rngs)
        self.to_skip = nnx.Linear(channels, skip_channels, rngs=rngs)
        self.to_residual = None if is_last else nnx.Linear(channels, channels, rngs=rngs)

    def __call__(self, x, cond):
        gate = self.gate_conv(x) + self.gate_cond(cond)
        filtered = self.filter_conv(x) + self.filter_cond(cond)
        z = nnx.sigmoid(gate) * jnp.tanh(filtered)
        if self.to_residual is not None:
            x = (x + self.to_residual(z)) / math.sqrt(2)
        return x, self.to_skip(z)


class GlobalNorm(nnx.Module):
    def __init__(self, channels):
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x):
        axes = (1, 2)
        centred = x - x.mean(axes, keepdims=True)
        spread = jnp.sqrt(x.var(axes, keepdims=True) + 1e-8)
        return centred / spread * self.scale[...] + self.bias[...]


class PostNet(nnx.Module):
    def __init__(self, channels, outputs, *, rngs):
        self.norm = GlobalNorm(channels)
        self.project = nnx.Linear(channels, outputs, rngs=rngs)

    def __call__(self, x):
        x = self.norm(x)
        x = nnx.leaky_relu(x, negative_slope=0.2)
        x = nnx.avg_pool(x, (4,), (2,), "SAME", count_include_pad=False)
        x = self.project(x)
        return x / jax.lax.stop_gradient(jnp.abs(x).mean((1, 2), keepdims=True))


class AudioNet(nnx.Module):
    def __init__(self, *, rngs):
        self.front = nnx.Conv(1, 10, 4, padding=[(3, 0)], rngs=rngs)
        rates = [2 ** (i % 3) for i in range(4)]
        self.units = nnx.List(GatedUnit(10, 14, 5, d, is_last=i == 3, rngs=rngs) for i, d in enumerate(rates))
        self.post = PostNet(14, 6, rngs=rngs)

    def __call__(self, pcm, mel):
        cond = jax.image.resize(mel, (*pcm.shape, mel.shape[-1]), "linear")
        wave = pcm[..., None] / 2**15
        x = self.front(wave)
        total = 0.0
        for unit in self.units:
            x, skip = unit(x, cond)
            total = total + skip
        return self.post(total)


def build():
    return AudioNet(rngs=nnx.Rngs(0))
