"""The mobile segmenter in linen. Pointwise convolutions are dense layers."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp


def norm(name):
    return nn.BatchNorm(use_running_average=True, epsilon=1e-3, name=name)


class SE(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x):
        s = x.mean((1, 2))
        s = nn.relu(nn.Dense(self.hidden, name="reduce")(s))
        s = nn.Dense(x.shape[-1], name="restore")(s)
        gate = nn.hard_sigmoid(s)
        return x * gate[:, None, None]


class MBConv(nn.Module):
    mid: int
    out: int
    k: int = 3
    stride: int = 1
    se: int = 0
    act: Callable = nn.hard_swish

    @nn.compact
    def __call__(self, x):
        y = nn.Dense(self.mid, use_bias=False, name="pw")(x)
        y = self.act(norm("bn1")(y))
        window, c = (self.k, self.k), self.mid
        dw = nn.Conv(c, window, self.stride, "SAME", feature_group_count=c, use_bias=False, name="dw")
        y = dw(y)
        y = self.act(norm("bn2")(y))
        if self.se:
            y = SE(self.se, name="se")(y)
        y = nn.Dense(self.out, use_bias=False, name="pwl")(y)
        y = norm("bn3")(y)
        if self.stride == 1 and x.shape[-1] == self.out:
            y += x
        return y


class Head(nn.Module):
    classes: int
    width: int = 20

    @nn.compact
    def __call__(self, low, high):
        a = nn.Dense(self.width, use_bias=False, name="proj")(high)
        a = nn.relu(norm("bn")(a))
        pooled = nn.avg_pool(high, (3, 3), padding="SAME", count_include_pad=False)
        a = a * nn.sigmoid(nn.Dense(self.width, name="gate")(pooled))
        a = jax.image.resize(a, (*low.shape[:3], a.shape[-1]), "bilinear")
        return nn.Dense(self.classes, name="low_cls")(low) + nn.Dense(self.classes, name="high_cls")(a)


class Segmenter(nn.Module):
    @nn.compact
    def __call__(self, pixels):
        x = pixels / 127.5 - 1
        x = nn.Conv(8, (3, 3), 2, use_bias=False, name="conv0")(x)
        x = nn.hard_swish(norm("bn0")(x))
        low = MBConv(24, 12, stride=2, act=nn.relu6, name="mb1")(x)
        x = MBConv(36, 16, k=5, stride=2, se=8, name="mb2")(low)
        x = MBConv(40, 16, se=10, name="mb3")(x)
        return Head(5, name="head")(low, x)


def build():
    model = Segmenter()
    return model, model.init(jax.random.key(0), jnp.zeros((2, 32, 24, 3)))
