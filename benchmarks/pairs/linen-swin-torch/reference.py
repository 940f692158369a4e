"""A ConvNeXt block, a merge of patches, then attention in plain and in shifted windows."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

WINDOW = 3


def gelu(x):
    return 0.5 * x * (1 + jax.lax.erf(x / np.sqrt(2)))


def to_windows(x):
    n, h, w, c = x.shape
    x = x.reshape(n, h // WINDOW, WINDOW, w // WINDOW, WINDOW, c)
    return x.swapaxes(2, 3).reshape(n, -1, WINDOW * WINDOW, c)


def from_windows(x, shape):
    n, h, w, _ = shape
    return x.reshape(n, h // WINDOW, w // WINDOW, WINDOW, WINDOW, -1).swapaxes(2, 3).reshape(shape)


class ConvNeXtBlock(nn.Module):
    dim: int

    def setup(self):
        self.spatial = nn.Conv(self.dim, (5, 5), feature_group_count=self.dim)
        self.ln = nn.LayerNorm()
        self.widen = nn.Dense(3 * self.dim)
        self.narrow = nn.Dense(self.dim)
        self.layer_scale = self.param("layer_scale", nn.initializers.constant(0.5), (self.dim,))

    def __call__(self, x):
        return x + self.layer_scale * self.narrow(gelu(self.widen(self.ln(self.spatial(x)))))


class WindowBlock(nn.Module):
    dim: int
    heads: int
    shift: int

    def setup(self):
        self.ln_attn, self.ln_mlp = nn.LayerNorm(1e-5), nn.LayerNorm(1e-5)
        self.query, self.key, self.value = (
            nn.DenseGeneral((self.heads, self.dim // self.heads)) for _ in "qkv"
        )
        self.out = nn.DenseGeneral(self.dim, axis=(-2, -1))
        self.offsets = self.param("offsets", nn.initializers.normal(0.5), ((2 * WINDOW - 1) ** 2, self.heads))
        self.mlp_in, self.mlp_out = nn.Dense(2 * self.dim), nn.Dense(self.dim)

    def __call__(self, x):
        cells = list(itertools.product(range(WINDOW), repeat=2))
        index = [
            [(i - k + WINDOW - 1) * (2 * WINDOW - 1) + j - m + WINDOW - 1 for k, m in cells] for i, j in cells
        ]
        bias = jnp.moveaxis(self.offsets[np.array(index)], -1, 0)[None, None]

        rows, columns = np.indices(x.shape[1:3])
        wrapped = 2 * (rows >= x.shape[1] - self.shift) + (columns >= x.shape[2] - self.shift)
        region = to_windows(wrapped[None, ..., None])
        mask = (region == region.swapaxes(-1, -2))[:, :, None]

        y = to_windows(jnp.roll(self.ln_attn(x), (-self.shift, -self.shift), (1, 2)))
        y = self.out(nn.dot_product_attention(self.query(y), self.key(y), self.value(y), bias, mask))
        x = x + jnp.roll(from_windows(y, x.shape), (self.shift, self.shift), (1, 2))
        return x + self.mlp_out(gelu(self.mlp_in(self.ln_mlp(x))))


class Hybrid(nn.Module):
    def setup(self):
        self.patches, self.patches_ln = nn.Conv(10, (2, 2), 2, "VALID"), nn.LayerNorm()
        self.local = ConvNeXtBlock(10)
        self.merge_ln, self.merge = nn.LayerNorm(1e-5), nn.Dense(16, use_bias=False)
        self.windows = [WindowBlock(16, 2, shift) for shift in (0, 1)]
        self.final_ln, self.classifier = nn.LayerNorm(1e-5), nn.Dense(7)

    def __call__(self, images):
        x = self.local(self.patches_ln(self.patches(images)))
        n, h, w, c = x.shape
        x = (
            x.reshape(n, h // 2, 2, w // 2, 2, c)
            .transpose(0, 1, 3, 4, 2, 5)
            .reshape(n, h // 2, w // 2, 4 * c)
        )
        x = self.merge(self.merge_ln(x))
        for block in self.windows:
            x = block(x)
        return self.classifier(self.final_ln(x).mean(axis=(1, 2)))


def build():
    model, rng = Hybrid(), np.random.default_rng(0)
    variables = model.init(jax.random.key(0), jnp.zeros((2, 24, 24, 3)))
    return model, jax.tree.map(lambda p: jnp.asarray(p + rng.normal(0, 0.1, p.shape).astype("f")), variables)
