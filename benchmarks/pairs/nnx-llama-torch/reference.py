"""A decoder with grouped-query, sliding-window attention, whose layers are stacked and scanned."""

import jax
import jax.numpy as jnp
from flax import nnx

VOCAB, DIM, HEADS, KV_HEADS, HEAD_DIM, HIDDEN, DEPTH, WINDOW = 43, 32, 6, 2, 8, 56, 3, 5


def rotate(x_BTNH):
    angle_TF = jnp.outer(jnp.arange(x_BTNH.shape[1]), 50_000.0 ** -jnp.linspace(0, 1, HEAD_DIM // 2, False))
    sin, cos = jnp.sin(angle_TF)[:, None], jnp.cos(angle_TF)[:, None]
    a, b = jnp.split(x_BTNH, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def rms_norm(rngs):
    return nnx.RMSNorm(
        DIM,
        epsilon=1e-5,
        scale_init=lambda key, shape, dtype: jax.random.uniform(key, shape, dtype) + 0.5,
        rngs=rngs,
    )


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attn_norm, self.mlp_norm = rms_norm(rngs), rms_norm(rngs)
        self.qkv = nnx.LinearGeneral(DIM, (HEADS + 2 * KV_HEADS, HEAD_DIM), use_bias=False, rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, HEAD_DIM), DIM, axis=(-2, -1), use_bias=False, rngs=rngs)
        self.gate = nnx.Linear(DIM, HIDDEN, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(DIM, HIDDEN, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, DIM, use_bias=False, rngs=rngs)

    def __call__(self, x_BTD):
        B, T, _ = x_BTD.shape
        q, k, v = jnp.split(self.qkv(self.attn_norm(x_BTD)), [HEADS, HEADS + KV_HEADS], axis=2)
        q_BTKGH = (rotate(q) * HEAD_DIM**-0.5).reshape(B, T, KV_HEADS, -1, HEAD_DIM)
        logits = jnp.einsum("BTKGH,BSKH->BKGTS", q_BTKGH, rotate(k))
        age_TS = jnp.arange(T)[:, None] - jnp.arange(T)
        probs = jax.nn.softmax(jnp.where((age_TS >= 0) & (age_TS < WINDOW), logits, -1e30))
        x_BTD += self.out(jnp.einsum("BKGTS,BSKH->BTKGH", probs, v).reshape(q.shape))
        h_BTD = self.mlp_norm(x_BTD)
        return x_BTD + self.down(jax.nn.silu(self.gate(h_BTD)) * self.up(h_BTD))


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embedder = nnx.Embed(VOCAB, DIM, rngs=rngs)
        self.stack = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(jax.random.split(rngs(), DEPTH))
        self.final_norm = rms_norm(rngs)
        self.unembed = nnx.Linear(DIM, VOCAB, use_bias=False, rngs=rngs)

    def __call__(self, tokens_BT):
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        logits_BTV = self.unembed(self.final_norm(run(self.embedder(tokens_BT), self.stack)))
        return 30.0 * jnp.tanh(logits_BTV / 30.0)


def build():
    return Decoder(nnx.Rngs(0))
