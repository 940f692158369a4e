"""The generator in linen, with a converter for its PyTorch state dict."""

import jax
import jax.numpy as jnp
import numpy as np
from data import checkpoint
from flax import linen as nn


def double(x):
    """Bilinear upsampling that keeps the corner pixels in place."""
    for axis in (1, 2):
        n = x.shape[axis]
        at = np.linspace(0, n - 1, 2 * n)
        below = np.minimum(at.astype(int), n - 2)
        share = np.expand_dims(at - below, tuple(range(1, 4 - axis)))
        x = x.take(below, axis) * (1 - share) + x.take(below + 1, axis) * share
    return x


def shuffle(x):
    b, h, w, _ = x.shape
    cells = x.reshape(b, h, w, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3)
    return cells.reshape(b, 2 * h, 2 * w, -1)


class Up(nn.Module):
    features: int
    size: int
    pad: tuple

    @nn.compact
    def __call__(self, x):
        window = (self.size, self.size)
        x = nn.ConvTranspose(self.features, window, (2, 2), [self.pad] * 2, use_bias=False, name="deconv")(x)
        x = nn.BatchNorm(use_running_average=True, name="bn")(x)
        return nn.leaky_relu(x, 0.2)


class Refine(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jnp.pad(double(x), ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
        x = nn.Conv(8, (3, 3), padding="VALID", use_bias=False, name="conv")(x)
        x = nn.InstanceNorm(epsilon=1e-5, name="norm")(x)
        return x * jnp.tanh(nn.softplus(x))


class Generator(nn.Module):
    @nn.compact
    def __call__(self, z, y):
        h = jnp.hstack([z, nn.Embed(4, 5, name="embed")(y)])
        h = nn.Dense(96, name="seed")(h)
        h = h.reshape(-1, 16, 2, 3).transpose(0, 2, 3, 1)
        h = nn.relu(nn.BatchNorm(use_running_average=True, name="seed_bn")(h))
        h = Up(12, 4, pad=(2, 2), name="up1")(h)
        h = Up(8, 3, pad=(1, 2), name="up2")(h)
        h = Refine(name="refine")(h)
        h = nn.Conv(12, (3, 3), name="to_rgb")(h)
        return jnp.tanh(shuffle(h))


def from_torch(sd):
    def conv(i):
        return sd[f"main.{i}.weight"].transpose(2, 3, 1, 0)

    def deconv(i):
        return sd[f"main.{i}.weight"].transpose(2, 3, 0, 1)[::-1, ::-1]

    def affine(i):
        return {"scale": sd[f"main.{i}.weight"], "bias": sd[f"main.{i}.bias"]}

    def running(i):
        return {"mean": sd[f"main.{i}.running_mean"], "var": sd[f"main.{i}.running_var"]}

    params = {
        "embed": {"embedding": sd["label.weight"]},
        "seed": {"kernel": sd["main.0.weight"].T, "bias": sd["main.0.bias"]},
        "seed_bn": affine(2),
        "up1": {"deconv": {"kernel": deconv(4)}, "bn": affine(5)},
        "up2": {"deconv": {"kernel": deconv(7)}, "bn": affine(8)},
        "refine": {"conv": {"kernel": conv(12)}, "norm": affine(13)},
        "to_rgb": {"kernel": conv(15), "bias": sd["main.15.bias"]},
    }
    stats = {"seed_bn": running(2), "up1": {"bn": running(5)}, "up2": {"bn": running(8)}}
    return jax.tree.map(jnp.asarray, {"params": params, "batch_stats": stats})


def build():
    return Generator(), from_torch(checkpoint())
