"""The translation model in Flax NNX."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

DIM, HEADS, HIDDEN = 24, 4, 40


def sinusoids(length):
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, DIM, 2) / DIM)
    table = np.zeros((length, DIM), np.float32)
    table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
    return table


class TokenEmbedding(nnx.Module):
    def __init__(self, vocab_size, rngs):
        self.table = nnx.Embed(vocab_size, DIM, rngs=rngs)

    def __call__(self, tokens):
        x = self.table(tokens) * DIM**0.5
        return x + sinusoids(tokens.shape[1])


class FeedForward(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(DIM, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, DIM, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


class EncoderLayer(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(HEADS, DIM, decode=False, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)
        self.mlp = FeedForward(rngs)
        self.mlp_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)

    def __call__(self, x, mask):
        x = self.attention_norm(x + self.attention(x, mask=mask))
        return self.mlp_norm(x + self.mlp(x))


class DecoderLayer(nnx.Module):
    def __init__(self, rngs):
        self.self_attention = nnx.MultiHeadAttention(HEADS, DIM, decode=False, rngs=rngs)
        self.self_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)
        self.cross_attention = nnx.MultiHeadAttention(HEADS, DIM, decode=False, rngs=rngs)
        self.cross_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)
        self.mlp = FeedForward(rngs)
        self.mlp_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)

    def __call__(self, y, memory, target_mask, source_mask):
        h = self.self_norm(y + self.self_attention(y, mask=target_mask))
        context = self.cross_attention(h, memory, mask=source_mask)
        h = self.cross_norm(h + context)
        return self.mlp_norm(h + self.mlp(h))


class Seq2Seq(nnx.Module):
    def __init__(self, rngs):
        self.source_embedding = TokenEmbedding(37, rngs)
        self.target_embedding = TokenEmbedding(31, rngs)
        self.encoder = nnx.List([EncoderLayer(rngs) for _ in range(2)])
        self.encoder_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)
        self.decoder = nnx.List([DecoderLayer(rngs) for _ in range(2)])
        self.decoder_norm = nnx.LayerNorm(DIM, epsilon=1e-5, rngs=rngs)
        self.logits = nnx.Linear(DIM, 31, rngs=rngs)

    def __call__(self, source, target):
        source_mask = (source != 0)[:, None, None, :]
        causal = jnp.tril(jnp.ones((target.shape[1], target.shape[1]), bool))
        target_mask = causal & (target != 0)[:, None, None, :]

        x = self.source_embedding(source)
        for layer in self.encoder:
            x = layer(x, source_mask)
        memory = self.encoder_norm(x)

        y = self.target_embedding(target)
        for layer in self.decoder:
            y = layer(y, memory, target_mask, source_mask)
        return self.logits(self.decoder_norm(y))


def build():
    return Seq2Seq(nnx.Rngs(0))
